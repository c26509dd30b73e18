//! The simulated driver: as strict as real ones, with one backend behind every replica's socket.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use chandler_csi::{self as csi, ControllerRpc, PluginService};
use futures::FutureExt;
use futures::future::BoxFuture;
use prost::Message;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use super::replica::Process;
use super::weather::{happens, latency, pick, up_to};
use super::world::{DRIVER, World, ZONE_KEY};
use crate::config::Part;
use crate::driver::Link;

/// A class parameter: the volume must be in the first preferred zone.
pub const LOCAL: &str = "local";

pub struct Volume {
    pub id: String,
    pub bytes: i64,
    zone: String,
    source: Option<csi::VolumeContentSource>,
    pub nodes: BTreeSet<String>,
}

#[derive(Default)]
pub struct Backend {
    /// By name.
    pub volumes: BTreeMap<String, Volume>,
    pub snapshots: BTreeSet<String>,
    pub full_zone: Option<&'static str>,
    /// Whether it makes no new volumes for now.
    pub is_refusing: bool,
    pub created: u32,
    /// The method and the volume of each call that is running.
    running: BTreeSet<(&'static str, String)>,
}

impl Backend {
    fn by_id(&mut self, id: &str) -> Result<&mut Volume, Status> {
        let volume = self.volumes.values_mut().find(|volume| volume.id == id);
        volume.ok_or_else(|| Status::not_found("no such volume"))
    }

    /// Checks the source before it looks for the volume, as Ceph and TopoLVM do.
    fn create(&mut self, request: csi::CreateVolumeRequest) -> Result<csi::Volume, Status> {
        use csi::volume_content_source::Type;
        let source = request.volume_content_source;
        match source.as_ref().and_then(|source| source.r#type.as_ref()) {
            Some(Type::Volume(source)) => drop(self.by_id(&source.volume_id)?),
            Some(Type::Snapshot(source)) if !self.snapshots.contains(&source.snapshot_id) => {
                return Err(Status::not_found("no such snapshot"));
            }
            _ => {}
        }
        let preferred = request.accessibility_requirements.unwrap().preferred;
        let choices = if request.parameters.contains_key(LOCAL) { 1 } else { preferred.len() };
        let mut zones = preferred[..choices].iter().map(|term| term.segments[ZONE_KEY].as_str());
        if let Some(existing) = self.volumes.get(&request.name) {
            if !zones.any(|zone| zone == existing.zone) || existing.source != source {
                return Err(Status::already_exists("the volume differs from the request"));
            }
        } else if self.is_refusing {
            return Err(Status::internal("not now"));
        } else {
            let zone = zones.find(|zone| Some(*zone) != self.full_zone);
            let zone = zone.ok_or_else(|| Status::resource_exhausted("no room"))?.to_owned();
            self.created += 1;
            let id = format!("vol-{}", self.created);
            let bytes = request.capacity_range.unwrap().required_bytes;
            let volume = Volume { id, bytes, zone, source, nodes: BTreeSet::new() };
            self.volumes.insert(request.name.clone(), volume);
        }
        Ok(self.volumes[&request.name].describe())
    }

    fn delete(&mut self, id: &str) -> Result<(), Status> {
        if self.by_id(id).is_ok_and(|volume| !volume.nodes.is_empty()) {
            return Err(Status::failed_precondition("the volume is attached"));
        }
        self.volumes.retain(|_, volume| volume.id != id);
        Ok(())
    }

    fn list(&self) -> csi::ListVolumesResponse {
        use csi::list_volumes_response::{Entry, VolumeStatus};
        let entries = self.volumes.values().map(|volume| Entry {
            volume: Some(volume.describe()),
            status: Some(VolumeStatus { published_node_ids: Vec::from_iter(volume.nodes.clone()) }),
        });
        csi::ListVolumesResponse { entries: entries.collect(), next_token: String::new() }
    }
}

impl Volume {
    fn describe(&self) -> csi::Volume {
        let segments = [(ZONE_KEY.to_owned(), self.zone.clone())].into();
        csi::Volume {
            capacity_bytes: self.bytes,
            volume_id: self.id.clone(),
            content_source: self.source.clone(),
            accessible_topology: vec![csi::Topology { segments }],
            ..Default::default()
        }
    }
}

/// One replica's connection to its driver.
pub struct Connection {
    pub process: Arc<Process>,
    pub lost: CancellationToken,
}

impl Link for Connection {
    fn call(
        &self,
        method: &'static str,
        request: Bytes,
        timeout: Duration,
    ) -> BoxFuture<'static, Result<Bytes, Status>> {
        let method = method.rsplit('/').next().unwrap();
        let (process, lost) = (self.process.clone(), self.lost.clone());
        if process.is_dead() {
            return std::future::pending().boxed();
        }
        let Some(part) = part_that_calls(method) else {
            return std::future::ready(Ok(describe(&process.world.lock(), method).into())).boxed();
        };
        process.world.lock().check_lease(&process, part, method);
        if std::mem::take(&mut process.world.lock().plants_panic) {
            process.world.lock().planted_panics += 1;
            panic!("planted");
        }
        let call =
            (!lost.is_cancelled()).then(|| tokio::spawn(serve(process, method, request, timeout)));
        let reply = async move {
            let reply = lost.run_until_cancelled(futures::future::OptionFuture::from(call)).await;
            let reply = reply.flatten().ok_or_else(|| Status::unavailable("connection lost"))?;
            reply.unwrap().map(Bytes::from)
        };
        reply.boxed()
    }
}

/// `None` for the calls that change nothing.
fn part_that_calls(method: &str) -> Option<Part> {
    match method {
        "CreateVolume" | "DeleteVolume" => Some(Part::Provisioner),
        "ControllerPublishVolume" | "ControllerUnpublishVolume" => Some(Part::Attacher),
        "ControllerExpandVolume" => Some(Part::Resizer),
        _ => None,
    }
}

async fn serve(
    process: Arc<Process>,
    method: &'static str,
    request: Bytes,
    timeout: Duration,
) -> Result<Vec<u8>, Status> {
    let (world, _busy) = (&process.world, process.world.busy());
    // Every request starts with its volume's name or id, and a decoder skips the other fields.
    let volume = String::decode(request.clone()).unwrap();
    let key = (method, volume.clone());
    let weather = world.lock().weather;
    if !world.lock().backend.running.insert(key.clone()) {
        return Err(Status::aborted("such a call is already running for this volume"));
    }
    let doubtful = happens(weather.driver_doubt);
    // A create may outlive its deadline, since the driver holds off repeats of it. Nothing holds
    // off an unpublish while a publish runs, so the other calls keep to theirs.
    let longest = if method == "CreateVolume" { timeout * 3 } else { timeout };
    let delay = up_to(if doubtful && fastrand::bool() { longest } else { timeout / 50 });
    sleep(delay).await;
    let mut reply = if happens(weather.driver_error) {
        Err(Status::new(pick(&[Code::Internal, Code::Unavailable]), "injected, with no effect"))
    } else {
        let effect = || perform(&mut world.lock(), method, request);
        let reply = process.may_crash_at(longest - delay, effect).await;
        reply.unwrap_or_else(|| Err(Status::cancelled("the caller is gone")))
    };
    {
        let mut world = world.lock();
        world.backend.running.remove(&key);
        let code = reply.as_ref().map_or_else(Status::code, |_| Code::Ok);
        world.log(format!("{process}: {method} {volume}: {code:?}"));
        world.check_safety();
    }
    if doubtful {
        reply = Err(Status::unavailable("injected, after the effect"));
        sleep(pick(&[Duration::ZERO, timeout])).await;
    }
    latency().await;
    reply
}

fn perform(world: &mut World, method: &str, request: Bytes) -> Result<Vec<u8>, Status> {
    fn decode<T: Message + Default>(request: Bytes) -> T {
        T::decode(request).unwrap()
    }
    match method {
        "CreateVolume" => {
            let volume = Some(world.backend.create(decode(request))?);
            return Ok(csi::CreateVolumeResponse { volume }.encode_to_vec());
        }
        "DeleteVolume" => {
            let request: csi::DeleteVolumeRequest = decode(request);
            world.check_deletion(&request.volume_id);
            world.backend.delete(&request.volume_id)?;
        }
        "ControllerPublishVolume" => {
            let request: csi::ControllerPublishVolumeRequest = decode(request);
            world.backend.by_id(&request.volume_id)?.nodes.insert(request.node_id);
        }
        "ControllerUnpublishVolume" => {
            let request: csi::ControllerUnpublishVolumeRequest = decode(request);
            assert!(!request.node_id.is_empty(), "an empty node ID means all nodes");
            if let Ok(volume) = world.backend.by_id(&request.volume_id) {
                volume.nodes.remove(&request.node_id);
            }
        }
        _ => {
            let request: csi::ControllerExpandVolumeRequest = decode(request);
            let volume = world.backend.by_id(&request.volume_id)?;
            volume.bytes = volume.bytes.max(request.capacity_range.unwrap().required_bytes);
            let reply = csi::ControllerExpandVolumeResponse {
                capacity_bytes: volume.bytes,
                node_expansion_required: false,
            };
            return Ok(reply.encode_to_vec());
        }
    }
    Ok(Vec::new())
}

fn describe(world: &World, method: &str) -> Vec<u8> {
    match method {
        "Probe" => Vec::new(),
        "GetPluginInfo" => {
            csi::GetPluginInfoResponse { name: DRIVER.to_owned(), ..Default::default() }
                .encode_to_vec()
        }
        "GetPluginCapabilities" => {
            use csi::plugin_capability::{Service, Type};
            let services =
                [PluginService::ControllerService, PluginService::VolumeAccessibilityConstraints];
            let capabilities = services.map(|service| csi::PluginCapability {
                r#type: Some(Type::Service(Service { r#type: service.into() })),
            });
            csi::GetPluginCapabilitiesResponse { capabilities: capabilities.into() }.encode_to_vec()
        }
        "ControllerGetCapabilities" => {
            use csi::controller_service_capability::{Rpc, Type};
            let calls = [
                ControllerRpc::CreateDeleteVolume,
                ControllerRpc::PublishUnpublishVolume,
                ControllerRpc::ListVolumes,
                ControllerRpc::ListVolumesPublishedNodes,
                ControllerRpc::CloneVolume,
                ControllerRpc::CreateDeleteSnapshot,
                ControllerRpc::ExpandVolume,
            ];
            let capabilities = calls.map(|call| csi::ControllerServiceCapability {
                r#type: Some(Type::Rpc(Rpc { r#type: call.into() })),
            });
            csi::ControllerGetCapabilitiesResponse { capabilities: capabilities.into() }
                .encode_to_vec()
        }
        "ListVolumes" => world.backend.list().encode_to_vec(),
        _ => panic!("the driver does not offer {method}"),
    }
}
