//! The end-to-end tests. They are one binary so that they link once and share one control plane.

mod api;
mod capacity;
mod connection;
mod driver_health;
mod driver_replies;
mod drop_in;
mod fault_histories;
mod guards;
mod high_availability;
mod http_proxy;
mod hub;
mod in_tree;
mod inspect;
mod install;
mod lasting_faults;
mod leaks;
mod life_cycle;
mod lost_data;
mod monitoring;
mod release;
mod rights;
mod snapshots;
mod start_up;
mod telemetry;
mod test_bed;
mod volumes;
