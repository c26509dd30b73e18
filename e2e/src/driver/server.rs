//! The driver process: its sockets and the commands that it obeys.

use std::{collections::HashMap, fs, path::Path, sync::Arc};

use anyhow::{Context, Result};
use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use tokio::{
    net::UnixListener,
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;
use tonic::service::Routes;

use super::{
    Config, FaultId,
    backend::Change,
    control::{self, Command},
    dispatch::{Process, Service},
    grpc,
};

/// Runs the driver until SIGTERM.
pub async fn serve(config: Config) -> Result<()> {
    // The first process of a container gets no default action for it.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut server = Server { process: Arc::new(Process::new(config)), serving: HashMap::new() };
    let process = server.process.clone();
    let config = &process.config;

    prepare(&process).with_context(|| format!("prepare {}", config.dir.display()))?;
    for endpoint in &config.endpoints {
        server.open(&endpoint.name)?;
    }
    let _registration = match &config.registration {
        Some(kubelet) => {
            let listener = listen(&kubelet.socket(&config.name))?;
            Some(serve_grpc(listener, kubelet.routes(&config.name)))
        }
        None => None,
    };
    // Last, so that an answer on it shows that all the others are open.
    let control = listen(&config.socket(&config.control))?;
    loop {
        let (stream, _) = tokio::select! {
            accepted = control.accept() => accepted?,
            _ = terminate.recv() => return Ok(()),
        };
        if let Err(error) =
            control::answer(stream, async |command| server.obey(command).await).await
        {
            eprintln!("control socket: {error:#}");
        }
    }
}

fn prepare(process: &Process) -> Result<()> {
    fs::create_dir_all(process.config.volume_path(""))?;
    process.backend.lock().transact(|backend| {
        for pool in &process.config.pools {
            if backend.pool(&pool.name, &pool.segment).is_none() {
                backend.commit(Change::PutPool(pool.clone()))?;
            }
        }
        Ok(())
    })
}

struct Server {
    process: Arc<Process>,
    /// By endpoint name.
    serving: HashMap<String, AbortOnDropHandle<()>>,
}

impl Server {
    async fn obey(&mut self, command: Command) -> Result<Option<FaultId>> {
        match command {
            Command::Ping => {}
            Command::Inject(fault) => return Ok(Some(self.process.script.lock().inject(*fault))),
            Command::Clear(which) => self.process.script.lock().clear(which),
            Command::Resume(name) => self.open(&name)?,
            Command::Stop(name) => {
                let task = self.serving.remove(&name);
                let task = task.with_context(|| format!("endpoint {name} is not being served"))?;
                task.abort();
                task.await.ok();
            }
        }
        Ok(None)
    }

    fn open(&mut self, name: &str) -> Result<()> {
        let config = &self.process.config;
        let endpoint = config.endpoints.iter().find(|endpoint| endpoint.name == name);
        let endpoint = Arc::new(endpoint.with_context(|| format!("no endpoint {name}"))?.clone());
        let routes = grpc::routes(Service { process: self.process.clone(), endpoint });
        self.serving.insert(name.to_owned(), serve_grpc(listen(&config.socket(name))?, routes));
        Ok(())
    }
}

/// Replaces the socket that an earlier run left behind.
fn listen(path: &Path) -> Result<UnixListener> {
    fs::remove_file(path).ok();
    UnixListener::bind(path).with_context(|| format!("listen on {}", path.display()))
}

/// Uses hyper directly: unlike with tonic's server, ending the task cuts the connections too, and
/// a deadline is left to the caller, as Go drivers leave it.
fn serve_grpc(listener: UnixListener, routes: Routes) -> AbortOnDropHandle<()> {
    let mut http = http2::Builder::new(TokioExecutor::new());
    // A burst of calls, or of timeouts, must not look like an attack.
    http.max_concurrent_streams(None).max_pending_accept_reset_streams(usize::MAX);
    AbortOnDropHandle::new(tokio::spawn(async move {
        let mut connections = JoinSet::new();
        loop {
            let stream = match listener.accept().await {
                Ok((stream, _)) => TokioIo::new(stream),
                Err(error) => return eprintln!("accept a connection: {error}"),
            };
            let service = TowerToHyperService::new(routes.clone());
            connections.spawn(http.serve_connection(stream, service));
            while connections.try_join_next().is_some() {}
        }
    }))
}
