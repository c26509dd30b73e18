//! The Go sidecars or Chandler, started with the same flags so that they can be compared.

use std::path::Path;

use anyhow::Result;

use super::{Bed, Launch, Replica};
use crate::kind::JOURNAL;
use crate::rights::{Rights, Sidecar};

/// Without these the Go sidecars would take minutes.
const COMMON_FLAGS: [&str; 3] =
    ["--kube-api-qps=1000", "--kube-api-burst=1000", "--retry-interval-start=200ms"];

/// Who does the sidecars' work.
#[derive(Clone, Copy)]
pub enum Cast<'a> {
    /// The Go sidecars in this folder.
    Go(&'a Path),
    /// One Chandler.
    Chandler,
}

impl Cast<'_> {
    /// Starts all three parts, under the stock sidecars' rights.
    pub async fn start(
        self,
        bed: &Bed,
        common: &[&str],
        flags: &[(Sidecar, &str)],
    ) -> Result<Vec<Replica>> {
        let mut replicas = Vec::new();
        for launch in self.launches(bed, common, flags) {
            replicas.push(launch.start().await?);
        }
        Ok(replicas)
    }

    /// The snapshotter as a process of its own, under the stock sidecar's rights.
    pub fn snapshotter(self, bed: &Bed) -> Launch<'_> {
        let launch = match self {
            Self::Go(folder) => bed.go_sidecar(folder, Sidecar::Snapshotter),
            Self::Chandler => bed.sidecar(Sidecar::Snapshotter),
        };
        launch.args(COMMON_FLAGS)
    }

    /// The processes that make up all three parts. Each gets `common`, and its own part's `flags`.
    pub fn launches<'a>(
        self,
        bed: &'a Bed,
        common: &[&str],
        flags: &[(Sidecar, &str)],
    ) -> Vec<Launch<'a>> {
        let flags_of = |sidecars: &[Sidecar]| -> Vec<&str> {
            let own = flags.iter().filter(|(sidecar, _)| sidecars.contains(sidecar));
            COMMON_FLAGS.iter().chain(common).copied().chain(own.map(|&(_, flag)| flag)).collect()
        };
        match self {
            Self::Go(folder) => Sidecar::ALL
                .map(|sidecar| bed.go_sidecar(folder, sidecar).args(flags_of(&[sidecar])))
                .into(),
            Self::Chandler => {
                let journal = "get list watch create update patch delete";
                let rights = Rights::stock(&Sidecar::ALL).with_opt_ins();
                let rights = rights.with_local("chandler.dev", JOURNAL.plural, journal);
                vec![bed.chandler().rights(rights).args(flags_of(&Sidecar::ALL))]
            }
        }
    }
}
