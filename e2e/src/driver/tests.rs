//! The other tests prove little unless the driver is as strict as it claims to be.

use std::{io::Write, time::Duration};

use anyhow::Result;
use chandler_csi::{
    AccessMode, CapacityRange, ControllerExpandVolumeRequest, ControllerPublishVolumeRequest,
    CreateVolumeRequest, DeleteVolumeRequest, GetCapacityRequest, ListVolumesRequest, Topology,
    TopologyRequirement, VolumeCapability, VolumeContentSource,
    controller_client::ControllerClient, volume_capability, volume_content_source,
};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Status, transport::Channel};

use super::*;

/// A driver with 10 GiB in each of the zones `a` and `b`.
struct Running {
    driver: Driver,
    csi: ControllerClient<Channel>,
    _server: AbortOnDropHandle<Result<()>>,
}

impl Running {
    async fn start(mut config: Config) -> Result<Self> {
        config.pools = ["a", "b"].map(|name| Pool::new(zone(name), 10 * GIB)).into();
        let driver = Driver::new(&config);
        let address = format!("unix://{}", config.socket(&config.endpoints[0].name).display());
        let _server = AbortOnDropHandle::new(tokio::spawn(serve(config)));
        driver.ready().await?;
        let csi = ControllerClient::new(tonic::transport::Endpoint::new(address)?.connect().await?);
        Ok(Self { driver, csi, _server })
    }

    async fn create(&self, request: CreateVolumeRequest) -> Result<chandler_csi::Volume, Status> {
        Ok(self.csi.clone().create_volume(request).await?.into_inner().volume.unwrap())
    }

    async fn publish(&self, id: &str, node: &str) -> Code {
        let request = ControllerPublishVolumeRequest {
            volume_id: id.into(),
            node_id: node.into(),
            volume_capability: Some(single_writer()),
            ..Default::default()
        };
        code(self.csi.clone().controller_publish_volume(request).await)
    }

    async fn expand(&self, id: &str, gib: i64) -> Code {
        let request = ControllerExpandVolumeRequest {
            volume_id: id.into(),
            capacity_range: range(gib),
            ..Default::default()
        };
        code(self.csi.clone().controller_expand_volume(request).await)
    }

    async fn delete(&self, id: &str) -> Code {
        let request = DeleteVolumeRequest { volume_id: id.into(), ..Default::default() };
        code(self.csi.clone().delete_volume(request).await)
    }

    async fn free_gib(&self, name: &str) -> Result<i64> {
        let accessible_topology = Some(Topology { segments: zone(name) });
        let request = GetCapacityRequest { accessible_topology, ..Default::default() };
        Ok(self.csi.clone().get_capacity(request).await?.get_ref().available_capacity / GIB)
    }
}

fn code<T>(result: Result<T, Status>) -> Code {
    result.map_or_else(|status| status.code(), |_| Code::Ok)
}

fn range(gib: i64) -> Option<CapacityRange> {
    Some(CapacityRange { required_bytes: gib * GIB, limit_bytes: 0 })
}

fn single_writer() -> VolumeCapability {
    let mode = AccessMode::SingleNodeWriter.into();
    VolumeCapability {
        access_type: Some(volume_capability::AccessType::Mount(Default::default())),
        access_mode: Some(volume_capability::AccessMode { mode }),
    }
}

fn request(name: &str, gib: i64, in_zone: &str) -> CreateVolumeRequest {
    let requisite = vec![Topology { segments: zone(in_zone) }];
    CreateVolumeRequest {
        name: name.into(),
        capacity_range: range(gib),
        volume_capabilities: vec![single_writer()],
        accessibility_requirements: Some(TopologyRequirement { requisite, preferred: Vec::new() }),
        ..Default::default()
    }
}

#[tokio::test]
async fn creates_are_idempotent_and_pools_are_finite() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let it = Running::start(Config::new(dir.path())).await?;
    let volume = it.create(request("one", 6, "a")).await?;
    assert_eq!(it.create(request("one", 6, "a")).await?, volume);
    assert_eq!(code(it.create(request("one", 7, "a")).await), Code::AlreadyExists);
    assert_eq!(code(it.create(request("one", 6, "b")).await), Code::AlreadyExists);
    assert_eq!(code(it.create(request("two", 6, "a")).await), Code::ResourceExhausted);
    assert_eq!(it.expand(&volume.volume_id, 11).await, Code::OutOfRange);
    assert_eq!(it.expand(&volume.volume_id, 7).await, Code::Ok);
    assert_eq!((it.free_gib("a").await?, it.free_gib("b").await?), (3, 10));
    for _ in 0..2 {
        assert_eq!(it.delete(&volume.volume_id).await, Code::Ok);
    }
    assert_eq!(it.free_gib("a").await?, 10);
    assert_ne!(it.create(request("one", 6, "a")).await?.volume_id, volume.volume_id);
    Ok(())
}

#[tokio::test]
async fn an_attached_volume_is_not_deleted_shared_or_grown_offline() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let it = Running::start(Config { offline_expansion: true, ..Config::new(dir.path()) }).await?;
    let id = it.create(request("one", 1, "a")).await?.volume_id;
    assert_eq!(it.publish(&id, "first").await, Code::Ok);
    assert_eq!(it.publish(&id, "second").await, Code::FailedPrecondition);
    assert_eq!(it.expand(&id, 2).await, Code::FailedPrecondition);
    assert_eq!(it.delete(&id).await, Code::FailedPrecondition);
    it.driver.drop_attachment(&id, "first").await?;
    assert_eq!(it.delete(&id).await, Code::Ok);
    Ok(())
}

#[tokio::test]
async fn a_missing_source_hides_the_volume_made_from_it() -> Result<()> {
    use volume_content_source::{SnapshotSource, Type};
    let dir = tempfile::tempdir()?;
    let it = Running::start(Config::new(dir.path())).await?;
    let source = Type::Snapshot(SnapshotSource { snapshot_id: "snap".into() });
    let volume_content_source = Some(VolumeContentSource { r#type: Some(source) });
    let restore = CreateVolumeRequest { volume_content_source, ..request("one", 1, "a") };
    it.driver.add_snapshot("snap", GIB).await?;
    assert_eq!(it.create(restore.clone()).await?.content_source, restore.volume_content_source);
    it.driver.remove_snapshot("snap").await?;
    assert_eq!(code(it.create(restore.clone()).await), Code::NotFound);
    assert_eq!(it.driver.volumes().await?.len(), 1);
    assert_eq!(it.driver.calls().await?[0].decode::<CreateVolumeRequest>()?, restore);
    Ok(())
}

#[tokio::test]
async fn a_hung_call_outlives_its_caller_and_shuts_out_a_second() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let it = Running::start(Config::new(dir.path())).await?;
    let hang = it.driver.inject(Fault::on(Method::CreateVolume).volume("one").hang()).await?;
    let pause = Duration::from_millis(20);
    while it.driver.calls().await?.is_empty() {
        tokio::time::timeout(pause, it.create(request("one", 1, "a"))).await.ok();
    }
    assert_eq!(code(it.create(request("one", 1, "a")).await), Code::Aborted);
    it.create(request("two", 1, "a")).await?;
    assert_eq!(it.driver.volume("one").await?, None);

    it.driver.clear(hang).await?;
    let outcome = it.driver.calls().await?.remove(0).outcome.unwrap();
    assert_eq!((outcome.code, outcome.abandoned), (Code::Ok, true));
    assert!(it.driver.volume("one").await?.is_some());
    Ok(())
}

#[tokio::test]
async fn faults_play_in_order_on_the_calls_that_they_match() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let config = Config { report_lag: Duration::from_secs(3600), ..Config::new(dir.path()) };
    let it = Running::start(config).await?;
    let in_a = || Fault::on(Method::CreateVolume).segment(zone("a"));
    it.driver.inject(in_a().times(2).fail(Code::Internal, "try {n}")).await?;
    it.driver.inject(in_a().times(1).lose_reply(Code::Unavailable)).await?;
    it.driver.inject(in_a().times(1).wrong_size(5)).await?;
    let create = || it.create(request("one", 1, "a"));

    it.create(request("other", 1, "b")).await?;
    assert_eq!(create().await.unwrap_err().message(), "try 1");
    assert_eq!(create().await.unwrap_err().message(), "try 2");
    assert_eq!(it.driver.volume("one").await?, None);
    assert_eq!(code(create().await), Code::Unavailable);
    assert!(it.driver.volume("one").await?.is_some());
    assert_eq!(create().await?.capacity_bytes, 5);
    assert_eq!(create().await?.capacity_bytes, GIB);
    assert_eq!(it.free_gib("a").await?, 10, "the report lags");
    Ok(())
}

#[tokio::test]
async fn drivers_share_a_backend_that_survives_a_torn_write() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let first = Running::start(Config::new(dir.path())).await?;
    let id = first.create(request("one", 1, "a")).await?.volume_id;
    let mut log = std::fs::File::options().append(true).open(dir.path().join("backend.jsonl"))?;
    log.write_all(b"\n[{\"secs_since")?;

    let (control, endpoints) = ("control-2".into(), vec![Endpoint::new("second")]);
    let mut second =
        Running::start(Config { control, endpoints, ..Config::new(dir.path()) }).await?;
    assert_eq!(second.publish(&id, "node").await, Code::Ok);
    first.create(request("two", 1, "a")).await?;
    first.driver.stop_serving("csi").await?;
    assert!(first.free_gib("a").await.is_err());

    let mut list = ListVolumesRequest { max_entries: 1, starting_token: String::new() };
    for nodes in [vec!["node"], vec![]] {
        let page = second.csi.list_volumes(list.clone()).await?.into_inner();
        assert_eq!(page.entries[0].status.as_ref().unwrap().published_node_ids, nodes);
        list.starting_token = page.next_token;
    }
    assert_eq!(list.starting_token, "");
    assert_eq!(first.driver.calls_of(Method::ListVolumes).await?[0].endpoint, "second");
    Ok(())
}
