//! A reporter, the hub and kube-apiserver each go away.

use futures::StreamExt;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::reflector::store::{Store, Writer};
use kube::runtime::{WatchStreamExt, watcher};
use tokio_util::task::AbortOnDropHandle;

use super::*;

struct Reflector {
    api: Api<DynamicObject>,
    store: Store<DynamicObject>,
    _task: AbortOnDropHandle<()>,
}

impl Reflector {
    fn start(bed: &Bed, kind: &str, plural: &str) -> Self {
        let kind = GroupVersionKind::gvk(&bed.api_group, "v1alpha1", kind);
        let kind = ApiResource::from_gvk_with_plural(&kind, plural);
        let (api, writer) = (Api::all_with(bed.client.clone(), &kind), Writer::new(kind));
        let store = writer.as_reader();
        let events =
            watcher(api.clone(), watcher::Config::default()).default_backoff().reflect(writer);
        Self {
            api,
            store,
            _task: AbortOnDropHandle::new(tokio::spawn(events.for_each(async |_| ()))),
        }
    }

    async fn equals_a_fresh_list(&self, count: usize) -> Result<()> {
        eventually("a reflector to equal a fresh list", async || {
            let fresh = self.api.list(&Default::default()).await?.items;
            let mut rows: Vec<_> = self.store.state().iter().map(|row| (**row).clone()).collect();
            rows.sort_by_key(|row| row.metadata.name.clone());
            ensure!(fresh.len() == count && rows == fresh, "{rows:?} against {fresh:?}");
            Ok(())
        })
        .await
    }
}

#[test]
fn a_reflector_stays_true_while_a_reporter_the_hub_and_kube_apiserver_are_killed() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        let hub = serving(bed, bed.hub()).await?;
        let reflectors = [
            Reflector::start(bed, "Provision", "provisions"),
            Reflector::start(bed, "CSIStorageCapacity", "csistoragecapacities"),
            Reflector::start(bed, "StorageController", "storagecontrollers"),
        ];
        let are_true = async |counts: [usize; 3]| {
            for (reflector, count) in reflectors.iter().zip(counts) {
                reflector.equals_a_fresh_list(count).await?;
            }
            anyhow::Ok(())
        };
        let reporting = |row: &Value| row["status"]["state"] == "Reporting";
        let _central = bed.driver().await?;
        let _reporter = bed.chandler().reporting().start().await?;
        let local = Local::start(bed, &[("a", 10), ("b", 10)]).await?;
        for node in ["a", "b"] {
            add_node(bed, node, &[&bed.driver_name, &local.driver.config.name]).await?;
        }
        bed.create(bed.late_class("central")).await?;
        local.driver.inject(refusing_creates("no")).await?;
        bed.create(placed(bed, "stuck", "local", "a")).await?;
        pending(bed, "stuck", Phase::Backoff, Reason::DriverError).await?;
        are_true([1, 4, 4]).await?;

        local.instances[0].kill();
        says(
            &pending(bed, "stuck", Phase::Blocked, Reason::ControllerSilent).await?,
            "DriverError",
        )?;
        counted(bed, "csistoragecapacities", 1, |row| row["status"]["state"] == "Stale").await?;
        counted(bed, "storagecontrollers", 1, |row| row["status"]["state"] == "Silent").await?;
        warned(bed, "provisions", &format!("on node {}", bed.name("a"))).await?;
        wait("the metric", async || {
            Ok(hub.metrics().await?.sum("chandler_api_reporters", &[("state", "Silent")]) == 1.0)
        })
        .await?;
        are_true([1, 4, 4]).await?;
        local.instances[0].restart().await?;
        pending(bed, "stuck", Phase::Backoff, Reason::DriverError).await?;
        counted(bed, "storagecontrollers", 4, reporting).await?;
        are_true([1, 4, 4]).await?;

        hub.kill();
        bed.create(placed(bed, "meanwhile", "central", "a")).await?;
        bed.bound("meanwhile").await?;
        bed.delete(CLAIM, "stuck").await?;
        for name in ["x", "y"] {
            bed.create(placed(bed, name, "local", "b")).await?;
        }
        hub.restart().await?;
        pending(bed, "y", Phase::Backoff, Reason::DriverError).await?;
        are_true([2, 4, 4]).await?;

        bed.cluster.restart_api_server().await?;
        bed.create(bed.claim("after", "central", "1Gi")).await?;
        let is_reported = |row: &Value| row.name() == "after" && source(row) == "controller";
        counted(bed, "provisions", 1, is_reported).await?;
        counted(bed, "storagecontrollers", 4, reporting).await?;
        are_true([3, 4, 4]).await?;

        // A silent instance's rows go with its Node, as does the central driver's segment there.
        local.instances[0].kill();
        bed.delete(NODE, &bed.name("a")).await?;
        counted(bed, "storagecontrollers", 3, |_| true).await?;
        are_true([3, 2, 3]).await
    })
}

#[test]
fn volumes_are_made_while_the_server_is_absent_refuses_or_hangs() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        let _driver = bed.driver().await?;
        let reporter = bed.chandler().reporting().start().await?;
        let is_connected = async || {
            anyhow::Ok(reporter.metrics().await?.sum("chandler_report_connected", &[]) == 1.0)
        };
        bed.add_node("n", "a").await?;
        bed.create(bed.class("fast")).await?;
        let provision = async |round: &str| {
            let names = Vec::from_iter((0..30).map(|index| format!("{round}-{index}")));
            bed.create_all(names.iter().map(|name| bed.claim(name, "fast", "1Mi"))).await?;
            for name in &names {
                bed.bound(name).await?;
            }
            anyhow::Ok(())
        };
        reporter.logged("neither chandler hub nor --cluster-wide serves this group").await?;
        provision("absent").await?;

        // One driver's API takes no reports.
        let other = central_driver(bed, "other").await?;
        let refuser = serving(bed, bed.chandler().socket(other.config.socket("csi")).api()).await?;
        provision("refused").await?;
        assert!(!is_connected().await?);
        drop(refuser);

        let hub = serving(bed, bed.hub()).await?;
        wait("the reporter to connect", is_connected).await?;
        hub.signal(Signal::STOP)?;
        provision("hung").await?;
        hub.signal(Signal::CONT)?;
        bed.create(bed.claim("last", "absent", "1Mi")).await?;
        counted(bed, "provisions", 1, |row| row.name() == "last").await?;
        counted(bed, "provisions", 0, |row| row.name() != "last").await.map(drop)
    })
}
