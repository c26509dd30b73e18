//! The simulated driver: the [`Backend`](super::backend::Backend) over gRPC, with faults.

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
use crate::base::part::Part;
use crate::clients::driver::Link;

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
            let reply = describe(&process.world.lock(), method, request);
            return latency().map(|()| Ok(reply.into())).boxed();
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
        _ if method.ends_with("Snapshot") => Some(Part::Snapshotter),
        _ => None,
    }
}

async fn serve(
    process: Arc<Process>,
    method: &'static str,
    request: Bytes,
    timeout: Duration,
) -> Result<Vec<u8>, Status> {
    let (world, busy) = (&process.world, process.world.busy());
    // Every request starts with its volume's name or id, and a decoder skips the other fields.
    let volume = String::decode(request.clone()).unwrap();
    let key = (method, volume.clone());
    let weather = world.lock().weather;
    if !world.lock().backend.running.insert(key.clone()) {
        return Err(Status::aborted("such a call is already running for this volume"));
    }
    if method == "ControllerUnpublishVolume" {
        let request: csi::ControllerUnpublishVolumeRequest = decode(request.clone());
        world.lock().check_unpublish(&request.volume_id, &request.node_id);
    }
    let doubtful = happens(weather.driver_doubt);
    // A create may outlive its deadline, since the driver holds off repeats of it. Nothing holds
    // off an unpublish while a publish runs, so the other calls keep to theirs.
    let longest = if method.starts_with("Create") { timeout * 3 } else { timeout };
    let delay = up_to(if doubtful && fastrand::bool() { longest } else { timeout / 50 });
    if doubtful {
        world.lock().disturb(delay + timeout);
    }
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
    if reply.as_ref().is_err_and(|status| status.code() == Code::DeadlineExceeded) {
        // Nothing more comes of a call that hangs, and there may always be one.
        drop(busy);
        sleep(timeout).await;
    } else if doubtful {
        // A cloud may throttle the driver while that waits for the snapshot it has started.
        let is_throttled = method.ends_with("Snapshot") && fastrand::bool();
        let code = if is_throttled { Code::ResourceExhausted } else { Code::Unavailable };
        reply = Err(Status::new(code, "injected, after the effect"));
        sleep(pick(&[Duration::ZERO, timeout])).await;
    }
    if reply.is_err() {
        world.lock().snapshots.note_failure(&volume);
    }
    latency().await;
    reply
}

pub fn decode<T: Message + Default>(request: Bytes) -> T {
    T::decode(request).unwrap()
}

fn perform(world: &mut World, method: &str, request: Bytes) -> Result<Vec<u8>, Status> {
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
            world.backend.find_machine(&request.node_id)?;
            world.backend.by_id(&request.volume_id)?.nodes.insert(request.node_id);
        }
        "ControllerUnpublishVolume" => {
            let request: csi::ControllerUnpublishVolumeRequest = decode(request);
            assert!(!request.node_id.is_empty(), "an empty node ID means all nodes");
            world.backend.find_machine(&request.node_id)?;
            if let Ok(volume) = world.backend.by_id(&request.volume_id) {
                volume.nodes.remove(&request.node_id);
            }
        }
        _ if method.ends_with("Snapshot") => return world.serve_snapshot_call(method, request),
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

fn describe(world: &World, method: &str, request: Bytes) -> Vec<u8> {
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
            let services =
                services.into_iter().map(i32::from).chain([csi::GROUP_CONTROLLER_SERVICE]);
            let capabilities = services.map(|r#type| csi::PluginCapability {
                r#type: Some(Type::Service(Service { r#type })),
            });
            csi::GetPluginCapabilitiesResponse { capabilities: capabilities.collect() }
                .encode_to_vec()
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
            let capacity = world.backend.disks.map(|_| ControllerRpc::GetCapacity);
            let list = world.snapshots.can_list.then_some(csi::LIST_SNAPSHOTS);
            let calls = calls.into_iter().chain(capacity).map(i32::from).chain(list);
            let capabilities = calls.map(|r#type| csi::ControllerServiceCapability {
                r#type: Some(Type::Rpc(Rpc { r#type })),
            });
            csi::ControllerGetCapabilitiesResponse { capabilities: capabilities.collect() }
                .encode_to_vec()
        }
        "GetCapacity" => {
            let request: csi::GetCapacityRequest = decode(request);
            let zone = &request.accessible_topology.unwrap().segments[ZONE_KEY];
            let available_capacity = world.backend.room(zone);
            csi::GetCapacityResponse { available_capacity, ..Default::default() }.encode_to_vec()
        }
        "ListSnapshots" => world.snapshots.list(request),
        "ListVolumes" => world.backend.list().encode_to_vec(),
        _ => panic!("the driver does not offer {method}"),
    }
}
