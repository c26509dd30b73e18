//! What the three sidecars do for a volume, done by Chandler with no more than their rights.

mod attach;
mod bad_input;
mod expand;
mod load;
mod modify;
mod per_node;
mod probes;
mod provision;
mod resize_waits;
mod rig;
mod sources;
mod topology;
mod wait_events;
mod wake_ups;
