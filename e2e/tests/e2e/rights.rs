//! A swap changes no role: Chandler works under the sample roles, and under narrower ones.

use chandler_e2e::prelude::*;

use crate::life_cycle::{provision_and_attach, whole_life};

fn stock() -> Rights {
    Rights::stock(&Sidecar::ALL)
}

/// Runs a whole life, a restore, a clone and a handover under `rights`.
fn everything_works_under(rights: Rights, flags: &[&str]) -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let launch = bed.chandler().rights(rights).args(["--leader-election"]).args(flags.to_vec());
        let first = launch.clone().start().await?;
        first.ready().await?;
        whole_life(bed, &driver).await?;
        assert!(first.stop().await?.success());
        let complaints = |log: String| log.lines().filter(|l| l.contains("ERROR")).count();
        assert_eq!(complaints(first.log()), 0);

        let _second = launch.start().await?;
        bed.create(bed.class("now")).await?;
        driver.add_snapshot("snap", GIB).await?;
        bed.add_snapshot("nightly", "snap", "1Gi").await?;
        let group = "snapshot.storage.k8s.io";
        let sources = [
            ("restored", json!({"apiGroup": group, "kind": SNAPSHOT.kind, "name": "nightly"})),
            ("clone", json!({"kind": CLAIM.kind, "name": "restored"})),
        ];
        for (name, source) in sources {
            let source = json!({"spec": {"dataSource": source}});
            bed.create(bed.claim(name, "now", "1Gi").with(source)).await?;
            let made = driver.volume(bed.bound(name).await?.name()).await?;
            assert!(made.is_some_and(|volume| volume.source.is_some()), "{name} has no source");
        }
        for (kind, name) in [(SNAPSHOT, "nightly"), (CLAIM, "restored"), (CLAIM, "clone")] {
            bed.delete(kind, name).await?;
            bed.gone(kind, name).await?;
        }
        wait("the backend to empty", async || Ok(driver.volumes().await?.is_empty())).await
    })
}

#[test]
fn the_sample_roles_are_enough() -> Result<()> {
    everything_works_under(stock(), &["--enable-capacity", "--capacity-ownerref-level=-1"])
}

#[test]
fn a_role_like_cephs_with_no_pods_and_no_capacity_is_enough() -> Result<()> {
    let rights = stock().with("", "secrets", "get list watch").without("pods");
    let rights = rights.without("csistoragecapacities").without("replicasets");
    everything_works_under(rights, &["--handle-volume-inuse-error=false"])
}

#[test]
fn a_role_like_ebss_that_only_gets_and_lists_snapshots_is_enough() -> Result<()> {
    let rights = stock().without("csistoragecapacities").without("replicasets");
    let rights = rights.without_verb("volumesnapshots", "watch");
    everything_works_under(rights.without_verb("volumesnapshots", "update"), &[])
}

#[test]
fn a_role_like_azure_disks_that_only_gets_attributes_classes_is_enough() -> Result<()> {
    let rights = stock().with("", "secrets", "get").without("csistoragecapacities");
    let rights = rights.without("volumeattributesclasses").without_verb("volumesnapshots", "watch");
    everything_works_under(rights.with("storage.k8s.io", "volumeattributesclasses", "get"), &[])
}

#[test]
fn the_in_use_guard_does_not_block_start_up_when_pods_are_forbidden() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let rights = stock().without("pods").without("volumeattributesclasses").without("events");
        let chandler = bed.chandler().rights(rights).start().await?;
        chandler.ready().await?;
        whole_life(bed, &driver).await
    })
}

#[test]
fn a_driver_with_no_attach_and_no_topology_needs_no_right_on_attachments_or_nodes() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed
            .driver_with(|config| {
                config.disabled.extend([Capability::Publish, Capability::Topology]);
                config.pools = vec![Pool::new([].into(), GIB)];
            })
            .await?;
        let rights = Rights::stock(&[Sidecar::Provisioner]).without("volumeattachments");
        let rights = rights.without("nodes").without("csinodes");
        let provisioner = bed.sidecar(Sidecar::Provisioner).rights(rights).start().await?;
        provisioner.ready().await?;
        bed.create(bed.class("now")).await?;
        bed.create(bed.claim("data", "now", "1Gi")).await?;
        let volume = bed.bound("data").await?;
        bed.delete(CLAIM, "data").await?;
        bed.gone(VOLUME, volume.name()).await?;
        assert!(driver.volumes().await?.is_empty());
        Ok(())
    })
}

#[test]
fn a_forbidden_optional_watch_is_logged_once() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let rights = Rights::documented().without("volumesnapshots");
        let chandler = bed.chandler().rights(rights).start().await?;
        provision_and_attach(bed).await?;
        wait("a second try", async || {
            let requests = bed.cluster.requests(&chandler.user)?;
            Ok(requests.iter().filter(|request| request.resource == SNAPSHOT.plural).count() > 1)
        })
        .await?;
        assert_eq!(chandler.log().lines().filter(|line| line.contains(SNAPSHOT.plural)).count(), 1);
        Ok(())
    })
}
