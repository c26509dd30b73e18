//! Puts a server together, runs it and shuts it down.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use bytes::Bytes;
use chandler_crds::report::ReportCall;
use chandler_crds::{Portable, RowStore, Served, StoreSource, VERSION};
use futures::stream::BoxStream;
use kube::core::Status;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::auth::{Authenticator, Authorizer};
use crate::connection;
use crate::documents::Documents;
use crate::forward::Forwarder;
use crate::handler::{Handler, Mount, REPORTERS, ReportTaker};
use crate::health::{Check, Checks};
use crate::limiter::FairLimiter;
use crate::limits::Limits;
use crate::metrics::{Limit, Metrics};
use crate::request::selector::label::is_subdomain;
use crate::store::{MergedStore, Store, UntypedStore};
use crate::tls::{
    self, CertificateError, CertificateFiles, CertificateSource, Keyring, ManagedCertificate,
    Manager,
};
use crate::upload::Uploads;

/// Time for an endpoint's removal to reach the kube-apiservers.
pub const DEFAULT_SHUTDOWN_DELAY: Duration = Duration::from_secs(1);
const SWEEP_PERIOD: Duration = Duration::from_secs(5);

/// A server's settings.
#[derive(Clone, Debug)]
pub struct Config {
    /// The API group of the served kinds.
    pub group: String,
    /// Where to listen.
    pub listen: SocketAddr,
    /// Where the serving certificate comes from.
    pub certificate: CertificateSource,
    /// What clients may take.
    pub limits: Limits,
    /// How long to go on serving after turning unready.
    pub shutdown_delay: Duration,
}

/// Why a server cannot run. Each displays as one line that includes its cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The group cannot be registered.
    #[error("the API group {0:?} is not a lower-case DNS name with a dot in it")]
    Group(String),
    /// The certificate files cannot be used.
    #[error(transparent)]
    Certificate(#[from] CertificateError),
    /// The port cannot be opened.
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
    /// The TLS library refuses our settings.
    #[error("cannot set up TLS: {0}")]
    Tls(rustls::Error),
    /// A loop that should run for ever has ended.
    #[error("the API server stopped following {0}")]
    Stopped(&'static str),
}

/// Configures a [`Server`].
pub struct Builder {
    config: Config,
    metrics: Metrics,
    stores: Vec<Arc<UntypedStore>>,
    mounts: Vec<Mount>,
    reports: Option<ReportTaker>,
    liveness: Checks,
    readiness: Checks,
    leader: watch::Receiver<Option<String>>,
}

impl StoreSource for Builder {
    fn store<T: Portable>(&mut self) -> Arc<dyn RowStore<T>> {
        let store = MergedStore::new(&self.config.group);
        self.stores.push(store.untyped.clone());
        Arc::new(store)
    }
}

impl Builder {
    /// Serves the kind `T` from the returned store, which starts closed.
    pub fn serve<T: Served>(&mut self) -> Arc<Store<T>> {
        let store = Store::new(&self.config.group);
        self.stores.push(store.untyped.clone());
        Arc::new(store)
    }

    /// Adds named checks to `/readyz`. They never gate discovery or any other request.
    pub fn readiness(self, checks: impl Fn() -> Vec<Check> + Send + Sync + 'static) -> Self {
        Self { readiness: Box::new(checks), ..self }
    }

    /// Adds named checks to `/livez` and `/healthz`.
    pub fn liveness(self, checks: impl Fn() -> Vec<Check> + Send + Sync + 'static) -> Self {
        Self { liveness: Box::new(checks), ..self }
    }

    /// Follows the `host:port` of the leader, which is `Some` while another replica leads.
    pub fn leader(self, leader: watch::Receiver<Option<String>>) -> Self {
        Self { leader, ..self }
    }

    /// Gives the paths under `prefix` to `router`, which sees them whole. Callers are authorized
    /// for the path as a non-resource URL, and a standby sends them on to the leader.
    pub fn routes(self, prefix: &'static str, router: Router) -> Self {
        self.mount(prefix, router, true)
    }

    /// Like [`Self::routes`], but each replica answers for itself.
    pub fn local_routes(self, prefix: &'static str, router: Router) -> Self {
        self.mount(prefix, router, false)
    }

    /// Gives the requests of reporting instances to `take`, which returns the lines of its reply.
    /// Callers are authorized for the subresource, and a standby sends them on to the leader.
    pub fn reports(
        self,
        take: impl Fn(ReportCall) -> Result<BoxStream<'static, Bytes>, Box<Status>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self { reports: Some(Box::new(take)), ..self }
    }

    fn mount(mut self, prefix: &'static str, router: Router, forwarded: bool) -> Self {
        // The body has passed our own limit by the time the router sees it.
        let router = router.layer(DefaultBodyLimit::disable());
        self.mounts.push(Mount { prefix, router, forwarded });
        self
    }

    /// Checks the settings, reads the certificate files and opens the port. It needs no runtime.
    /// It also raises the process's soft limit on open files.
    pub fn bind(self) -> Result<Server, Error> {
        let Config { group, listen, certificate, .. } = &self.config;
        if !is_subdomain(group) || !group.contains('.') {
            return Err(Error::Group(group.clone()));
        }
        let keyring = Arc::new(Keyring::new(self.metrics.certificate_expiry.clone()));
        let renewal = match certificate.clone() {
            CertificateSource::Managed(settings) => Renewal::Managed(settings),
            CertificateSource::Files { certificate, key } => {
                let mut files = CertificateFiles::new(certificate, key);
                files.load(&keyring)?;
                Renewal::Files(files)
            }
        };
        connection::raise_file_limit(&self.config.limits);
        let open = || {
            let listener = TcpListener::bind(listen)?;
            listener.set_nonblocking(true)?;
            Ok((listener.local_addr()?, listener))
        };
        let (address, listener) = open().map_err(|cause| Error::Listen(*listen, cause))?;
        // Building these takes a megabyte for a moment. The allocator keeps that for the thread that
        // used it, and the caller's has more use for it than one of the server's.
        let kinds: Vec<_> = self.stores.iter().map(|store| &store.kind).collect();
        let documents = Documents::new(group, &kinds);
        Ok(Server { parts: self, address, listener, keyring, renewal, documents })
    }

    fn into_handler(
        self,
        client: &kube::Client,
        keyring: Arc<Keyring>,
        documents: Documents,
        draining: CancellationToken,
    ) -> Handler {
        let Self { config: Config { group, limits, .. }, metrics, stores, .. } = self;
        Handler {
            api_version: format!("{group}/{VERSION}"),
            documents,
            authenticator: Authenticator::new(client.clone()),
            authorizer: Authorizer::new(client.clone()),
            forwarder: Forwarder::new(self.leader, keyring.clone()),
            requests: FairLimiter::new(
                Limit::Requests,
                limits.requests,
                Default::default(),
                &metrics,
            ),
            watchers: FairLimiter::new(
                Limit::Watchers,
                limits.watchers,
                metrics.watchers.clone(),
                &metrics,
            ),
            uploads: Uploads::new(&limits, &metrics),
            mounts: self.mounts,
            reports: self.reports,
            reporters: FairLimiter::unmetered("reporters", REPORTERS),
            liveness: self.liveness,
            readiness: self.readiness,
            stop: CancellationToken::new(),
            websockets: TaskTracker::new(),
            group,
            limits,
            metrics,
            stores,
            keyring,
            draining,
        }
    }
}

enum Renewal {
    Files(CertificateFiles),
    Managed(ManagedCertificate),
}

/// A server whose port is open.
pub struct Server {
    parts: Builder,
    address: SocketAddr,
    listener: TcpListener,
    keyring: Arc<Keyring>,
    renewal: Renewal,
    documents: Documents,
}

impl Server {
    /// Returns a builder, and registers the server's metrics.
    pub fn builder(config: Config, registry: &mut Registry) -> Builder {
        Builder {
            config,
            metrics: Metrics::register(registry),
            stores: Vec::new(),
            mounts: Vec::new(),
            reports: None,
            liveness: Box::new(Vec::new),
            readiness: Box::new(Vec::new),
            leader: watch::channel(None).1,
        }
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `shutdown`. It then turns unready, serves on for the configured delay, ends
    /// the watches and lets the connections finish.
    ///
    /// A kube-apiserver that is down, or a missing right, is logged and waited out: the API must
    /// not take the rest of the process with it.
    pub async fn run(self, client: kube::Client, shutdown: CancellationToken) -> Result<(), Error> {
        let Self { parts, address, listener, keyring, renewal, documents } = self;
        let listener = listener.try_into().map_err(|cause| Error::Listen(address, cause))?;
        let acceptor = Arc::new(tls::server_config(keyring.clone()).map_err(Error::Tls)?).into();
        let delay = parts.config.shutdown_delay;
        let handler = Arc::new(parts.into_handler(&client, keyring, documents, shutdown));
        let _stop_with_this_future = handler.stop.clone().drop_guard();
        tracing::info!(%address, "serving {}", handler.api_version);

        let renew = async {
            match renewal {
                Renewal::Files(files) => files.follow(&handler.keyring).await,
                Renewal::Managed(settings) => {
                    Manager::new(settings, &handler.group, client).run(&handler.keyring).await;
                }
            }
        };
        let drain = async {
            handler.draining.cancelled().await;
            sleep(delay).await;
            handler.stop.cancel();
        };
        let serve =
            futures::future::join(connection::accept(listener, acceptor, handler.clone()), drain);
        tokio::select! {
            _ = serve => Ok(()),
            () = handler.authenticator.follow_cluster() => Err(Error::Stopped("the cluster's CAs")),
            () = renew => Err(Error::Stopped("its certificate")),
            never = sweep(&handler) => match never {},
        }
    }
}

/// Drops old changes and cached reviews, so that memory is freed after a burst.
async fn sweep(handler: &Handler) -> std::convert::Infallible {
    loop {
        sleep(SWEEP_PERIOD).await;
        handler.stores.iter().for_each(|store| store.age_out());
        handler.authenticator.age_out();
        handler.authorizer.age_out();
    }
}
