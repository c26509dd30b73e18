//! Where a pod's claims fit, the room that is held for them, and the steering of the scheduler.

pub mod demand;
pub mod holds;
pub mod steering;
