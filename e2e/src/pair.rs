//! Two replicas under leader election, as a highly available driver runs them.

use anyhow::{Context, Result, ensure};

use crate::bed::{Bed, Launch, Replica, RunningDriver};
use crate::driver::{Call, Endpoint, Method};
use crate::kind::{JOURNAL, LEASE};
use crate::object::Object;
use crate::proxy::Proxy;
use crate::rights::Sidecar;
use crate::wait::eventually;

/// Flags for a lease that runs out soon, yet survives a busy machine.
pub const SHORT_LEASE: [&str; 4] = [
    "--leader-election",
    "--leader-election-lease-duration=6s",
    "--leader-election-renew-deadline=4s",
    "--leader-election-retry-period=1s",
];

/// The hostnames of the replicas, and the names of their driver endpoints.
const NAMES: [&str; 2] = ["left", "right"];

/// Two replicas, each with its own socket to one backend and its own way to kube-apiserver.
pub struct Pair {
    /// Both replicas.
    pub members: [Member; 2],
    /// The driver. A call's `endpoint` is the hostname of the replica that made it.
    pub driver: RunningDriver,
}

/// One of the two. It derefs to its [`Replica`].
pub struct Member {
    replica: Replica,
    /// Between the replica and kube-apiserver.
    pub proxy: Proxy,
}

impl std::ops::Deref for Member {
    type Target = Replica;

    fn deref(&self) -> &Replica {
        &self.replica
    }
}

impl Pair {
    /// Starts the driver and two replicas as `launch` describes, and waits until both are ready.
    pub async fn start(bed: &Bed, launch: Launch<'_>) -> Result<Self> {
        let driver = bed.driver_with(|config| config.endpoints = NAMES.map(Endpoint::new).into());
        let driver = driver.await?;
        let start = async |name| {
            let proxy = bed.proxy().await?;
            let launch = launch.clone().hostname(name).socket(driver.config.socket(name));
            let replica = launch.through(&proxy).start().await?;
            replica.ready().await?;
            anyhow::Ok(Member { replica, proxy })
        };
        let members = [start(NAMES[0]).await?, start(NAMES[1]).await?];
        Ok(Self { members, driver })
    }

    /// Waits until one replica holds every Lease. Returns it, then the standby.
    pub async fn roles(&self, bed: &Bed) -> Result<(&Member, &Member)> {
        let [left, right] = &self.members;
        let leader = eventually("a leader", async || bed.leader().await).await?;
        Ok(if leader == left.hostname { (left, right) } else { (right, left) })
    }
}

impl Bed {
    /// The name of a sidecar's Lease.
    pub fn lease_name(&self, sidecar: Sidecar) -> String {
        let driver = self.driver_name.replace('.', "-");
        match sidecar {
            Sidecar::Provisioner => driver,
            Sidecar::Attacher => format!("external-attacher-leader-{driver}"),
            Sidecar::Resizer => format!("external-resizer-{driver}"),
            Sidecar::Snapshotter => format!("external-snapshotter-leader-{driver}"),
        }
    }

    /// The holder of all three Leases, if they have the same one.
    pub async fn leader(&self) -> Result<String> {
        let leases = self.list(LEASE).await?;
        let holders = Sidecar::ALL.map(|sidecar| {
            let lease = leases.iter().find(|lease| lease.name() == self.lease_name(sidecar));
            lease.map_or("", |lease| lease.text("/spec/holderIdentity"))
        });
        ensure!(holders.iter().all(|holder| *holder == holders[0]), "the holders are {holders:?}");
        Some(holders[0].to_owned()).filter(|holder| !holder.is_empty()).context("nobody leads")
    }

    /// Waits until `replica` holds all three Leases.
    pub async fn led_by(&self, replica: &Replica) -> Result<()> {
        let leads = async || {
            let leader = self.leader().await?;
            ensure!(leader == replica.hostname, "{leader} leads");
            Ok(())
        };
        replica.until("to lead", leads).await
    }

    /// The volume names that have an open journal entry.
    pub async fn journaled(&self) -> Result<Vec<String>> {
        let journals = self.list(JOURNAL).await?;
        let entries = journals.iter().flat_map(|journal| journal.items("/spec/entries"));
        Ok(entries.map(|entry| entry.text("/volumeName").to_owned()).collect())
    }
}

/// The sidecar whose Lease a call needs; `None` for one that changes nothing.
pub fn caller_of(call: &Call) -> Option<Sidecar> {
    match call.method {
        Method::CreateVolume | Method::DeleteVolume => Some(Sidecar::Provisioner),
        Method::ControllerPublishVolume | Method::ControllerUnpublishVolume => {
            Some(Sidecar::Attacher)
        }
        Method::ControllerExpandVolume | Method::ControllerModifyVolume => Some(Sidecar::Resizer),
        _ => None,
    }
}
