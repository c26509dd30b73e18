//! Who does the work, and what their processes cost.

use std::{fmt, fs};

use chandler_e2e::prelude::*;
use serde::{Deserialize, Serialize};

use super::Bench;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Contender {
    Chandler,
    /// Chandler, with the scheduler calling its extender.
    WithExtender,
    GoDefaults,
    /// The Go sidecars, on the flags that the AWS EBS chart ships.
    GoEbs,
    GoUnthrottled,
    /// The peer of Chandler's own API.
    KubeApiserver,
    /// Chandler, with one instance on each node.
    PerNode,
}

impl Contender {
    pub fn is_go(self) -> bool {
        matches!(self, Self::GoDefaults | Self::GoEbs | Self::GoUnthrottled)
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Chandler => "Chandler",
            Self::WithExtender => "Chandler, extender",
            Self::PerNode => "Chandler, per node",
            Self::GoDefaults => "Go sidecars, defaults",
            Self::GoEbs => "Go sidecars, EBS chart",
            Self::GoUnthrottled => "Go sidecars, unthrottled",
            Self::KubeApiserver => "kube-apiserver",
        })
    }
}

/// A contender at work. Dropping it stops it.
pub struct Running {
    pub replicas: Vec<Replica>,
}

/// The memory of all of a contender's processes, in MiB.
pub struct Memory {
    pub resident: f64,
    pub anonymous: f64,
    pub peak: f64,
}

impl Memory {
    pub fn of(pids: impl IntoIterator<Item = u32>) -> Result<Self> {
        let statuses =
            pids.into_iter().map(|pid| fs::read_to_string(format!("/proc/{pid}/status")));
        let statuses = statuses.collect::<Result<Vec<_>, _>>()?;
        let total = |field: &str| -> Result<f64> {
            let kib = |status: &String| {
                status.lines().find_map(|line| {
                    line.strip_prefix(field)?.trim_end_matches("kB").trim().parse::<f64>().ok()
                })
            };
            Ok(statuses
                .iter()
                .map(kib)
                .sum::<Option<f64>>()
                .with_context(|| format!("a process's status has no {field}"))?
                / 1024.0)
        };
        Ok(Self {
            resident: total("VmRSS:")?,
            anonymous: total("RssAnon:")?,
            peak: total("VmHWM:")?,
        })
    }
}

impl Bench {
    /// Starts a contender, with `flags` for its provisioner. Chandler serves its API throughout.
    pub async fn start(&self, bed: &Bed, contender: Contender, flags: &[&str]) -> Result<Running> {
        self.start_parts(bed, contender, &Sidecar::ALL, flags).await
    }

    /// Starts all four Go sidecars, or Chandler with all four parts.
    pub async fn start_with_snapshotter(&self, bed: &Bed, contender: Contender) -> Result<Running> {
        self.start_parts(bed, contender, &Sidecar::WITH_SNAPSHOTTER, &[]).await
    }

    async fn start_parts(
        &self,
        bed: &Bed,
        contender: Contender,
        parts: &[Sidecar],
        flags: &[&str],
    ) -> Result<Running> {
        let mut running = Running { replicas: Vec::new() };
        match (contender, &self.programs) {
            (Contender::GoDefaults | Contender::GoUnthrottled, Some(folder)) => {
                for &sidecar in parts {
                    let unthrottled = if contender == Contender::GoUnthrottled {
                        unthrottled(sidecar)
                    } else {
                        Vec::new()
                    };
                    let own = flags.iter().copied().filter(|_| sidecar == Sidecar::Provisioner);
                    running.replicas.push(
                        bed.go_sidecar(folder, sidecar).args(unthrottled).args(own).start().await?,
                    );
                }
            }
            _ => {
                let mut launch = bed.chandler().binary(&self.chandler).api();
                if parts.contains(&Sidecar::Snapshotter) {
                    launch = launch
                        .rights(Rights::documented().snapshotter())
                        .args(["--controllers=provisioner,attacher,resizer,snapshotter"]);
                }
                running.replicas.push(launch.args(flags.iter().copied()).start().await?);
            }
        }
        Ok(running)
    }
}

pub fn unthrottled(sidecar: Sidecar) -> Vec<&'static str> {
    let own: &[_] = match sidecar {
        Sidecar::Provisioner => &[
            "--kube-api-capacity-qps=5000",
            "--kube-api-capacity-burst=5000",
            "--capacity-threads=100",
        ],
        Sidecar::Attacher | Sidecar::Snapshotter => &["--worker-threads=100"],
        Sidecar::Resizer => &["--workers=100"],
    };
    [&["--kube-api-qps=5000", "--kube-api-burst=5000"], own].concat()
}

impl Running {
    /// CPU time so far, user and system.
    pub fn cpu(&self) -> Result<Duration> {
        let mut ticks = 0;
        for replica in &self.replicas {
            let stat = fs::read_to_string(format!("/proc/{}/stat", replica.pid()))?;
            let (_, after_name) = stat.rsplit_once(") ").context("a process's stat has no name")?;
            // utime and stime are the 14th and 15th fields, and the name is the second.
            for field in after_name.split(' ').skip(11).take(2) {
                ticks += field.parse::<u32>()?;
            }
        }
        Ok(Duration::from_secs(ticks.into())
            / u32::try_from(rustix::param::clock_ticks_per_second())?)
    }

    pub fn memory(&self) -> Result<Memory> {
        Memory::of(self.replicas.iter().map(|replica| replica.pid()))
    }

    /// Waits until the processes have been all but idle for a second, so that deferred work counts.
    pub async fn rest(&self) -> Result<()> {
        wait("the contender to come to rest", async || {
            let before = self.cpu()?;
            tokio::time::sleep(Duration::from_secs(1)).await;
            Ok(self.cpu()? - before <= Duration::from_millis(10))
        })
        .await
    }
}
