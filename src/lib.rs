//! The `chandler` binary: its flags, and the wiring between the controller and the API server.

mod api;
pub mod check;
pub mod cluster;
pub mod diagnostics;
mod driver_health;
mod extender;
pub mod flags;
pub mod listen;
pub mod logging;
pub mod process_metrics;
pub mod run;
mod unregister;

/// The CustomResourceDefinitions, as YAML documents.
pub fn crds() -> anyhow::Result<String> {
    let definitions = chandler_crds::journal::definitions();
    definitions.iter().map(|crd| Ok(format!("---\n{}", serde_saphyr::to_string(crd)?))).collect()
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
