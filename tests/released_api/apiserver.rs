//! `chandler-apiserver`.

use std::error::Error as StdError;
use std::fmt::Debug;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use chandler_apiserver::{
    Builder, CertificateError, CertificateSource, Check, Config, Error, Limits, ManagedCertificate,
    Server, Store,
};
use chandler_crds::{RowSink, Served};
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

all_fields! {
    Limits {
        connections: usize,
        requests: usize,
        watchers: usize,
        header_bytes: usize,
        selector_bytes: usize,
        body_bytes: usize,
        handshake_time: Duration,
        request_time: Duration,
        stall_time: Duration,
        idle_time: Duration,
    }
}
all_fields! {
    Config {
        group: String,
        listen: SocketAddr,
        certificate: CertificateSource,
        limits: Limits,
        shutdown_delay: Duration,
    }
}
all_variants! {
    Error {
        Group(String),
        Certificate(CertificateError),
        Listen(SocketAddr, io::Error),
        Tls(rustls::Error),
        Stopped(&'static str),
    }
}
all_variants! {
    CertificateSource {
        Files { certificate: PathBuf, key: PathBuf },
        Managed(ManagedCertificate),
    }
}
all_variants! {
    CertificateError {
        Read { path: PathBuf, cause: io::Error },
        Unusable { certificate: PathBuf, key: PathBuf, fault: String },
    }
}
all_fields! { ManagedCertificate { namespace: String, secret: String, service: String } }

implements! { Limits, Config, CertificateSource, ManagedCertificate: Clone + Debug }
implements! { Error, CertificateError: StdError }
implements! { Limits: Default }
implements! { Error: From<CertificateError> + Send + Sync }
implements! { Builder, Server: Send }

const _: fn(Check) -> (&'static str, Result<(), String>) = |check| check;
const _: fn(Config, &mut Registry) -> Builder = Server::builder;
const _: fn(&Server) -> SocketAddr = Server::address;
const _: fn(Builder, watch::Receiver<Option<String>>) -> Builder = Builder::leader;
const _: fn(Builder, &'static str, Router) -> Builder = Builder::routes;
const _: fn(Builder, &'static str, Router) -> Builder = Builder::local_routes;
const _: fn(Builder) -> Result<Server, Error> = Builder::bind;

fn serve<T: Served>(builder: &mut Builder) -> Arc<dyn RowSink<T>> {
    let store: Arc<Store<T>> = builder.serve::<T>();
    store
}

fn add_checks(
    builder: Builder,
    checks: impl Fn() -> Vec<Check> + Clone + Send + Sync + 'static,
) -> Builder {
    builder.readiness(checks.clone()).liveness(checks)
}

async fn run(
    server: Server,
    client: kube::Client,
    shutdown: CancellationToken,
) -> Result<(), Error> {
    server.run(client, shutdown).await
}
