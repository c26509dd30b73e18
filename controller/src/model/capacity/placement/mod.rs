//! Where a pod's claims fit, the room that is held for them, the trials that settle what the
//! figures cannot, and the steering of the scheduler.

pub mod demand;
pub mod holds;
pub mod refusals;
pub mod steering;
pub mod trials;
