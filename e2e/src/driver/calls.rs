//! The record of the calls that a driver has received.

use std::{collections::HashMap, io, path::Path, time::SystemTime};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tonic::Code;

use super::log::Log;

/// A CSI call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs, reason = "named as in the CSI specification")]
pub enum Method {
    GetPluginInfo,
    GetPluginCapabilities,
    Probe,
    ControllerGetCapabilities,
    CreateVolume,
    DeleteVolume,
    ControllerPublishVolume,
    ControllerUnpublishVolume,
    ControllerExpandVolume,
    ControllerModifyVolume,
    ListVolumes,
    GetCapacity,
    CreateSnapshot,
    DeleteSnapshot,
    ListSnapshots,
    GroupControllerGetCapabilities,
    CreateVolumeGroupSnapshot,
    DeleteVolumeGroupSnapshot,
    GetVolumeGroupSnapshot,
    NodeGetCapabilities,
    NodeGetInfo,
    NodePublishVolume,
    NodeUnpublishVolume,
    NodeExpandVolume,
}

/// One call, as the driver saw it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    /// What was called.
    pub method: Method,
    /// The endpoint that took it.
    pub endpoint: String,
    /// The name of the volume or snapshot that it concerns; its ID if there is no such thing; else empty.
    pub volume: String,
    /// When it arrived.
    pub started: SystemTime,
    /// The request, secrets included, under the field names of the `.proto` file.
    pub request: serde_json::Value,
    /// `None` while it runs, and for good if the driver died first.
    pub outcome: Option<Outcome>,
}

/// How a call ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// The status of the reply.
    #[serde(with = "code_number")]
    pub code: Code,
    /// The error's text.
    pub message: String,
    /// When the reply was ready.
    pub ended: SystemTime,
    /// Whether the caller had given up by then.
    pub abandoned: bool,
}

impl Call {
    /// The status of the reply, once there is one.
    pub fn code(&self) -> Option<Code> {
        self.outcome.as_ref().map(|outcome| outcome.code)
    }

    /// The request as its `chandler_csi` type.
    pub fn decode<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        Ok(T::deserialize(&self.request)?)
    }
}

/// The two halves of a call share a random number, since several processes may write the log.
#[derive(Serialize, Deserialize)]
pub(super) enum Entry {
    Started(u64, Call),
    Ended(u64, Outcome),
}

pub(super) fn log(dir: &Path) -> Log<Entry> {
    Log::new(dir.join("calls.jsonl"))
}

/// Follows the log and joins the halves.
pub(super) struct History {
    log: Log<Entry>,
    calls: Vec<Call>,
    /// Where each unfinished call is in `calls`.
    running: HashMap<u64, usize>,
}

impl History {
    pub fn new(dir: &Path) -> Self {
        Self { log: log(dir), calls: Vec::new(), running: HashMap::new() }
    }

    pub fn refresh(&mut self) -> io::Result<&[Call]> {
        for entry in self.log.read_new()? {
            match entry {
                Entry::Started(id, call) => {
                    self.running.insert(id, self.calls.len());
                    self.calls.push(call);
                }
                Entry::Ended(id, outcome) => {
                    if let Some(index) = self.running.remove(&id) {
                        self.calls[index].outcome = Some(outcome);
                    }
                }
            }
        }
        Ok(&self.calls)
    }
}

pub(super) mod code_number {
    use serde::{Deserialize, Deserializer, Serializer};
    use tonic::Code;

    pub fn serialize<S: Serializer>(code: &Code, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_i32(*code as i32)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Code, D::Error> {
        i32::deserialize(deserializer).map(Code::from_i32)
    }
}
