//! What every call goes through: the record, the checks for capability and overlap, and faults.

use std::{collections::HashSet, io, sync::Arc, time::SystemTime};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::oneshot;
use tonic::{Code, Request, Response, Status};

use super::{
    Call, Capability, Config, Endpoint, Method, Outcome, Volume,
    backend::Backend,
    calls::{self, Entry},
    fault::{Lie, Script, Subject},
    log::Log,
};

/// A CSI request, and how the driver answers it.
pub(super) trait Rpc: Serialize + Send + Sync + 'static {
    const METHOD: Method;
    /// The Controller capability without which the call is `Unimplemented`.
    const NEEDS: Option<Capability> = None;
    type Reply: Send;

    fn subject(&self, _backend: &Backend) -> Subject {
        Subject::default()
    }

    fn serve(&self, context: Context<'_>) -> Result<Self::Reply, Status>;
}

/// What a call works with. It has the backend to itself.
pub(super) struct Context<'a> {
    pub config: &'a Config,
    pub endpoint: &'a Endpoint,
    pub backend: &'a mut Backend,
    pub lie: Option<Lie>,
}

impl Context<'_> {
    pub fn volume(&self, id: &str) -> Result<Volume, Status> {
        required("volume_id", id)?;
        let volume = self.backend.volumes().get(id_in(id)).cloned();
        volume.ok_or_else(|| Status::not_found(format!("no volume {id}")))
    }

    /// Refuses a request that uses a capability which the driver does not report.
    pub fn may_use(&self, capability: Capability, used: bool) -> Result<(), Status> {
        if used && !self.config.has(capability) {
            return Err(Status::invalid_argument(format!("{capability:?} is not supported")));
        }
        Ok(())
    }

    /// The wire numbers of those capabilities that are switched on.
    pub fn enabled(
        &self,
        table: impl IntoIterator<Item = (Capability, impl Into<i32>)>,
    ) -> impl Iterator<Item = i32> {
        let enabled = table.into_iter().filter(|(capability, _)| self.config.has(*capability));
        enabled.map(|(_, number)| number.into())
    }

    pub fn reported_size(&self, true_size: i64) -> i64 {
        match self.lie {
            Some(Lie::Size(bytes)) => bytes,
            _ => true_size,
        }
    }
}

pub(super) fn required(field: &str, value: &str) -> Result<(), Status> {
    if value.is_empty() {
        return Err(Status::invalid_argument(format!("{field} is required")));
    }
    Ok(())
}

/// The numbered ID among a handle's parts, or else the whole handle.
fn id_in(handle: &str) -> &str {
    handle.split(['/', '#', ' ', '.']).find(|part| part.starts_with("vol-")).unwrap_or(handle)
}

/// The subject of a call that names its volume by ID.
pub(super) fn about_volume(backend: &Backend, id: &str) -> Subject {
    let id = id_in(id);
    match backend.volumes().get(id) {
        Some(volume) => Subject {
            volume: volume.name.clone(),
            parameters: volume.parameters.clone(),
            segment: volume.segment.clone(),
            ..Subject::default()
        },
        None => Subject { volume: id.to_owned(), ..Subject::default() },
    }
}

/// What the endpoints of one process have in common.
pub(super) struct Process {
    pub config: Config,
    pub backend: Mutex<Backend>,
    pub script: Mutex<Script>,
    calls: Log<Entry>,
    /// Method, volume and node of the calls under way. A shared volume may be attached to several
    /// nodes at once, as with the drivers that offer such volumes.
    busy: Mutex<HashSet<(Method, String, String)>>,
    turn: tokio::sync::Mutex<()>,
}

impl Process {
    pub fn new(config: Config) -> Self {
        Self {
            backend: Mutex::new(Backend::new(&config.dir)),
            calls: calls::log(&config.dir),
            script: Mutex::default(),
            busy: Mutex::default(),
            turn: tokio::sync::Mutex::default(),
            config,
        }
    }

    fn record(&self, entry: impl FnOnce() -> io::Result<Entry>) -> io::Result<()> {
        if self.config.record { self.calls.append(&entry()?) } else { Ok(()) }
    }
}

/// The gRPC services of one endpoint.
#[derive(Clone)]
pub(super) struct Service {
    pub process: Arc<Process>,
    pub endpoint: Arc<Endpoint>,
}

impl Service {
    /// Runs the call in a task of its own, so that it goes on if the caller hangs up.
    pub async fn call<R: Rpc>(&self, request: Request<R>) -> Result<Response<R::Reply>, Status> {
        let (caller, reply) = oneshot::channel();
        let service = self.clone();
        tokio::spawn(async move {
            let result = service.recorded(request.get_ref(), || caller.is_closed()).await;
            caller.send(result).ok();
        });
        reply.await.map_err(|_| Status::internal("the call panicked"))?.map(Response::new)
    }

    async fn recorded<R: Rpc>(
        &self,
        request: &R,
        abandoned: impl FnOnce() -> bool,
    ) -> Result<R::Reply, Status> {
        let subject = Subject {
            endpoint: self.endpoint.name.clone(),
            ..request.subject(self.process.backend.lock().refresh()?)
        };
        let id = fastrand::u64(..);
        self.process.record(|| {
            let call = Call {
                method: R::METHOD,
                endpoint: subject.endpoint.clone(),
                volume: subject.volume.clone(),
                started: SystemTime::now(),
                request: serde_json::to_value(request)?,
                outcome: None,
            };
            Ok(Entry::Started(id, call))
        })?;
        let result = self.exclusive(request, &subject).await;
        self.process.record(|| {
            let (code, message) = match &result {
                Ok(_) => (Code::Ok, String::new()),
                Err(status) => (status.code(), status.message().to_owned()),
            };
            let ended = SystemTime::now();
            Ok(Entry::Ended(id, Outcome { code, message, ended, abandoned: abandoned() }))
        })?;
        result
    }

    async fn exclusive<R: Rpc>(&self, request: &R, subject: &Subject) -> Result<R::Reply, Status> {
        let key = (R::METHOD, subject.volume.clone(), subject.node.clone());
        if !subject.volume.is_empty() && !self.process.busy.lock().insert(key.clone()) {
            return Err(Status::aborted(format!(
                "an operation on {} is under way",
                subject.volume
            )));
        }
        let result = self.run(request, subject).await;
        self.process.busy.lock().remove(&key);
        result
    }

    async fn run<R: Rpc>(&self, request: &R, subject: &Subject) -> Result<R::Reply, Status> {
        let Process { config, backend, script, turn, .. } = &*self.process;
        if R::NEEDS.is_some_and(|needed| !config.has(needed) || !config.has(Capability::Controller))
        {
            return Err(Status::unimplemented(format!("{:?} is not supported", R::METHOD)));
        }
        let _turn =
            if config.serial && R::NEEDS.is_some() { Some(turn.lock().await) } else { None };
        let hit = script.lock().hit(R::METHOD, subject);
        hit.around(|lie| {
            backend.lock().transact(|backend| {
                request.serve(Context { config, endpoint: &self.endpoint, backend, lie })
            })
        })
        .await
    }
}
