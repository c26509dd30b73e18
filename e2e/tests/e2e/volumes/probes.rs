//! The probes tell whether an instance can serve its driver.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use chandler_e2e::pair::SHORT_LEASE;
use chandler_e2e::prelude::*;
use rustix::fs::{CWD, Mode, OFlags, mkfifoat};

use crate::api::direct::{Credential, Direct};

async fn fails_saying(replica: &Replica, path: &str, cause: &str) -> Result<()> {
    eventually(&format!("{path} to say {cause:?}"), async || {
        let (status, why) = replica.get(path).await?;
        ensure!(status == 500 && why.contains(cause), "{status} {why}");
        Ok(())
    })
    .await
}

#[test]
fn a_replica_that_may_not_read_or_write_its_lease_is_unready() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let mut replicas = Vec::new();
        for (verb, part) in [("get", "provisioner"), ("create", "attacher"), ("update", "resizer")]
        {
            let launch = bed.chandler().rights(Rights::documented().without_verb("leases", verb));
            let launch = launch.args(SHORT_LEASE).args([format!("--controllers={part}")]);
            replicas.push((verb, launch.start().await?));
        }
        for (verb, replica) in &replicas {
            fails_saying(replica, "/readyz", &format!("cannot {verb} leases")).await?;
            assert_eq!(replica.get("/livez").await?.0, 200);
            bed.account(&replica.hostname, &Rights::documented()).await?;
            replica.ready().await?;
        }
        Ok(())
    })
}

#[test]
fn a_required_watch_that_has_lost_its_right_makes_the_replica_unready() -> Result<()> {
    Bed::test(async |bed| {
        let (_driver, proxy) = (bed.driver().await?, bed.proxy().await?);
        let chandler = bed.chandler().through(&proxy).start().await?;
        chandler.ready().await?;
        let rights = Rights::documented().without("pods").without("persistentvolumeclaims");
        bed.account(&chandler.hostname, &rights).await?;
        // A watch that is open outlives its right.
        wait("the watch to be refused", async || {
            proxy.cut();
            tokio::time::sleep(Duration::from_secs(1)).await;
            Ok(chandler.log().contains("waiting for a missing right"))
        })
        .await?;
        fails_saying(&chandler, "/readyz", "persistentvolumeclaims: kube-apiserver answers 403")
            .await?;
        let why = chandler.get("/readyz").await?.1;
        assert!(!why.contains("pods"), "an optional watch counts: {why}");

        bed.account(&chandler.hostname, &Rights::documented()).await?;
        chandler.ready().await
    })
}

/// A log that nobody reads blocks the engine at its next line, as a hung container runtime would.
#[test]
fn a_blocked_engine_fails_liveness_on_both_ports_and_a_stopped_process_does_not() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        bed.add_node("n1", "a").await?;
        bed.create(bed.class("fast")).await?;
        let launch =
            |part: &str| bed.chandler().args(SHORT_LEASE).args([format!("--controllers={part}")]);
        let stopped = launch("attacher").start().await?;
        stopped.logged("became leader").await?;

        let log = bed.dir.join("blocked.log");
        mkfifoat(CWD, &log, Mode::RUSR | Mode::WUSR)?;
        let non_blocking = OFlags::NONBLOCK.bits().cast_signed();
        let mut pipe =
            File::options().read(true).write(true).custom_flags(non_blocking).open(&log)?;
        let blocked = launch("provisioner").hostname("blocked").api().start().await;
        fs::remove_file(&log)?;
        let blocked = blocked?;
        let lease = bed.lease_name(Sidecar::Provisioner);
        bed.until(LEASE, &lease, |lease| lease["spec"]["holderIdentity"] == "blocked").await?;
        let secure = Direct::new(bed, blocked.secure_port, Credential::None).await?;
        wait("the API to be ready", async || Ok(secure.code("/readyz").await? == 200)).await?;
        let _standby = launch("provisioner").start().await?;

        stopped.signal(Signal::STOP)?;
        while pipe.write(b"\n").is_ok() {}
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        fails_saying(&blocked, "/livez", "[-]engine").await?;
        fails_saying(&blocked, "/readyz", "[-]engine").await?;
        for path in ["/livez", "/readyz"] {
            assert!(secure.get(path).await?.text.contains("[-]engine failed"), "{path}");
        }
        bed.bound("data").await?;

        stopped.signal(Signal::CONT)?;
        let is_live = async || Ok(stopped.get("/livez").await?.0 == 200);
        stays(Duration::from_secs(2), "the continued process is live", is_live).await
    })
}

#[test]
fn a_part_whose_watch_is_denied_keeps_no_other_part_from_its_lease() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        bed.add_node("n1", "a").await?;
        let rights = Rights::documented().without("storageclasses");
        let chandler = bed.chandler().rights(rights).args(SHORT_LEASE).start().await?;
        let existing = driver.add_volume(&bed.name("disk"), GIB, bed.zone("a")).await?;
        let volume = bed.create(bed.volume("disk", &existing.id, "1Gi")).await?;
        bed.create(bed.attachment("disk", volume.name(), "n1")).await?;
        bed.attached(volume.name()).await?;
        assert_eq!(bed.find(LEASE, &bed.lease_name(Sidecar::Provisioner)).await?, None);
        fails_saying(&chandler, "/readyz", "waiting to read storageclasses").await?;

        bed.account(&chandler.hostname, &Rights::documented()).await?;
        bed.create(bed.class("fast")).await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        let second = bed.bound("data").await?;
        bed.create(bed.attachment("data", second.name(), "n1")).await?;
        bed.attached(second.name()).await.map(drop)
    })
}
