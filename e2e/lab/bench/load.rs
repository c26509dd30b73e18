//! Sets the stage, and makes and times the load.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use chandler_e2e::driver::Endpoint;
use chandler_e2e::prelude::*;
use chandler_e2e::rest::Rest;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future, stream};
use kube::api::{Api, ApiResource, DynamicObject};
use kube::runtime::{WatchStreamExt, watcher};

use super::population;

/// How many requests the load has in flight.
const IN_FLIGHT: usize = 24;
pub const CLASS_NAME: &str = "fast";
/// A node that has a driver socket of its own, and none of the volumes.
pub const OWN_NODE: &str = "own";
/// The slowest piece of work takes the Go sidecars three minutes.
const DEADLINE: Duration = Duration::from_mins(10);

/// A cluster of its own, with the binder on its default period.
pub async fn cluster(audit: bool) -> Result<Arc<Cluster>> {
    let controller_manager_args = vec!["--pvclaimbinder-sync-period=15s".to_owned()];
    Cluster::start(ClusterOptions { audit, controller_manager_args, ..ClusterOptions::default() })
        .await
}

/// An instant driver with room for anything, and `nodes` nodes that are each a segment.
pub async fn stage(bed: &Bed, nodes: usize) -> Result<RunningDriver> {
    each(0..nodes, async |n| population::add_node(bed, n).await).await?;
    bed.create(bed.class(CLASS_NAME)).await?;
    bed.driver_with(|config| {
        config.pools = vec![Pool::new(Default::default(), 1 << 60)];
        config.endpoints.push(Endpoint::on_node(OWN_NODE, bed.zone(OWN_NODE)));
        (config.files, config.record) = (false, false);
        // Volumes that are preloaded are unknown to the driver, and would be attached again.
        config.disabled.insert(Capability::ListVolumes);
    })
    .await
}

pub fn node_name(n: usize) -> String {
    format!("node-{n}")
}

pub fn zone_name(n: usize) -> String {
    format!("zone-{n}")
}

pub async fn each<T>(
    items: impl IntoIterator<Item = T>,
    action: impl AsyncFn(T) -> Result<()>,
) -> Result<()> {
    stream::iter(items).map(|item| action(item)).buffer_unordered(IN_FLIGHT).try_collect().await
}

/// Creates claims at once. Returns the seconds until all have a PV, and the PVs' names.
pub async fn provision(bed: &Bed, prefix: &str, count: usize) -> Result<(f64, BTreeSet<String>)> {
    let mut volumes = Watch::open(bed, VOLUME).await?;
    let start = Instant::now();
    let create = each(0..count, async |n| {
        bed.create(bed.claim(&format!("{prefix}-{n}"), CLASS_NAME, "1Gi")).await.map(drop)
    });
    let ((), names) = future::try_join(
        create,
        volumes.collect(count, |volume| volume.text("/spec/claimRef/name").starts_with(prefix)),
    )
    .await?;
    Ok((start.elapsed().as_secs_f64(), names))
}

/// Attaches volumes at once, to the first three nodes. Returns the seconds until all are attached.
pub async fn attach(bed: &Bed, volumes: &BTreeSet<String>) -> Result<f64> {
    let mut attachments = Watch::open(bed, ATTACHMENT).await?;
    let start = Instant::now();
    let create = each(volumes.iter().enumerate(), async |(n, volume)| {
        bed.create(bed.attachment(volume, volume, &node_name(n % 3))).await.map(drop)
    });
    let is_attached = |attachment: &Value| {
        attachment["status"]["attached"] == true
            && volumes.contains(attachment.text("/spec/source/persistentVolumeName"))
    };
    future::try_join(create, attachments.collect(volumes.len(), is_attached)).await?;
    Ok(start.elapsed().as_secs_f64())
}

/// Deletes objects at once. Returns the seconds until as many of the kind `awaited` are gone.
pub async fn delete(bed: &Bed, kind: Kind, names: &BTreeSet<String>, awaited: Kind) -> Result<f64> {
    let mut gone = Watch::deletions(bed, awaited).await?;
    let start = Instant::now();
    let delete = each(names, async |name| bed.delete(kind, name).await);
    future::try_join(delete, gone.collect(names.len(), |_| true)).await?;
    Ok(start.elapsed().as_secs_f64())
}

/// Waits for the binder, whose writes would otherwise slow the next step.
pub async fn bound(bed: &Bed, count: usize) -> Result<()> {
    eventually_within(DEADLINE, "the binder", async || {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let claims = bed.list(CLAIM).await?;
        ensure!(
            claims.iter().filter(|claim| claim["status"]["phase"] == "Bound").count() >= count,
            "claims are still unbound"
        );
        Ok(())
    })
    .await
}

/// Takes a few claims through, so that the binder has started and connections are open.
pub async fn warm_up(bed: &Bed) -> Result<usize> {
    const CLAIMS: usize = 3;
    let (_, volumes) = provision(bed, "warm", CLAIMS).await?;
    bound(bed, CLAIMS).await?;
    attach(bed, &volumes).await?;
    Ok(CLAIMS)
}

/// The objects of a kind that change from now on. It resumes by itself.
pub struct Watch(BoxStream<'static, Result<Value>>);

impl Watch {
    pub async fn open(rest: &Rest, kind: Kind) -> Result<Self> {
        Self::picking(rest, kind, |event| match event {
            watcher::Event::Apply(object) | watcher::Event::InitApply(object) => Some(object),
            _ => None,
        })
        .await
    }

    /// The objects that go from now on. It misses those that go while it lists again.
    pub async fn deletions(rest: &Rest, kind: Kind) -> Result<Self> {
        Self::picking(rest, kind, |event| match event {
            watcher::Event::Delete(object) => Some(object),
            _ => None,
        })
        .await
    }

    async fn picking(
        rest: &Rest,
        kind: Kind,
        pick: fn(watcher::Event<DynamicObject>) -> Option<DynamicObject>,
    ) -> Result<Self> {
        let (group, version) = kind.api_version.split_once('/').unwrap_or(("", kind.api_version));
        let resource = ApiResource::from_gvk_with_plural(
            &kube::api::GroupVersionKind::gvk(group, version, kind.kind),
            kind.plural,
        );
        let api = Api::<DynamicObject>::all_with(rest.client.clone(), &resource);
        let mut events = watcher(api, watcher::Config::default())
            .default_backoff()
            .filter_map(|event| future::ready(event.ok()))
            .boxed();
        while !matches!(events.next().await.context("the watch ended")?, watcher::Event::InitDone) {
        }
        let changed = events
            .filter_map(move |event| future::ready(pick(event)))
            .map(|object| Ok(serde_json::to_value(object)?));
        Ok(Self(changed.boxed()))
    }

    /// The names of the next `count` objects that match.
    pub async fn collect(
        &mut self,
        count: usize,
        matches: impl Fn(&Value) -> bool,
    ) -> Result<BTreeSet<String>> {
        let (mut names, deadline) = (BTreeSet::new(), tokio::time::Instant::now() + DEADLINE);
        while names.len() < count {
            let next = tokio::time::timeout_at(deadline, self.0.try_next()).await;
            let object = next
                .with_context(|| format!("only {} of {count} objects came", names.len()))??
                .context("the watch ended")?;
            names.extend(matches(&object).then(|| object.name().to_owned()));
        }
        Ok(names)
    }
}
