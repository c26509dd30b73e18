//! Chandler's provisioner, attacher, resizer and capacity tracker.

pub mod clock;
pub mod config;
pub mod driver;
pub mod election;

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
