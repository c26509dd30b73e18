//! The end-to-end tests. They are one binary so that they link once and share one control plane.

mod api;
mod install;
mod monitoring;
mod test_bed;
