//! The `chandler` binary: its flags, and the wiring between the controller and the API server.

pub mod cluster;
pub mod flags;
pub mod listen;
pub mod logging;
pub mod process_metrics;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
