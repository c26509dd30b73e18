//! `chandler`, the library behind the binary.

use std::collections::BTreeMap;
use std::error::Error as StdError;
use std::fmt::{Debug, Display};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use chandler::check::{self, Options, Outcome};
use chandler::flags::{
    self, ApiSettings, Certificate, ClusterSettings, Endpoint, Environment, Error, LogFormat, Note,
    Program, Request, Settings,
};
use chandler::{cluster, diagnostics, listen, logging, process_metrics, run};
use chandler_controller::Handle;
use chandler_controller::config::{Config, Part};
use prometheus_client::registry::Registry;
use tracing_subscriber::util::TryInitError;

all_fields! { Outcome { text: String, passed: bool } }
all_variants! { Program { Chandler, Sidecar(Part) } }
all_variants! { Request { Run(Box<Settings>), Help, Version } }
all_variants! {
    Error {
        Unknown { name: String, hint: String },
        NoValue(String),
        Invalid { flag: String, value: String, expected: String },
        Stray(String),
        Conflict(String),
    }
}
all_fields! {
    Settings {
        controller: Config,
        namespace: Option<String>,
        cluster: ClusterSettings,
        api: Option<ApiSettings>,
        http_endpoints: Vec<Endpoint>,
        metrics_path: String,
        log_format: LogFormat,
        verbosity: i32,
        notes: Vec<Note>,
    }
}
all_variants! { Note { Info(String), Warning(String) } }
all_fields! {
    ClusterSettings {
        kubeconfigs: Vec<PathBuf>,
        context: Option<String>,
        master: Option<String>,
    }
}
all_fields! {
    ApiSettings {
        bind_address: Option<IpAddr>,
        port: u16,
        group: String,
        service: String,
        certificate: Certificate,
        unregister_with_namespace: bool,
    }
}
all_variants! { Certificate { Managed { secret: String }, Files { cert: PathBuf, key: PathBuf } } }
all_fields! { Endpoint { host: Option<String>, port: u16 } }
all_variants! { LogFormat { Text, Json } }
all_fields! {
    Environment {
        variables: BTreeMap<String, String>,
        account_namespace: Option<String>,
        hostname: String,
    }
}

implements! { Options: Debug + clap::Parser }
implements! { Outcome: Debug }
implements! { Program: Copy + Debug + Eq }
implements! { Request, Settings: Clone + Debug + PartialEq }
implements! { Error: Clone + Eq + StdError }
implements! { Note, ApiSettings, Certificate: Clone + Debug + Eq }
implements! { ClusterSettings: Clone + Debug + Default + Eq }
implements! { Endpoint: Clone + Debug + Ord }
implements! { LogFormat: Copy + Debug + Default + Eq }
implements! { Environment: Clone + Debug + Default }
implements! { Program, Endpoint: Display }

const _: fn() -> Result<String> = chandler::crds;
const _: fn(&Options, &Environment) -> Result<Outcome> = check::run;
const _: fn(&ClusterSettings, &Environment) -> Result<kube::Config> = cluster::configure;
const _: fn(&kube::Config) -> Result<kube::Client> = cluster::client;
const _: fn(&Endpoint, &str) -> Result<TcpListener> = listen::bind;
const _: fn(Option<IpAddr>, u16) -> SocketAddr = listen::address;
const _: fn(LogFormat, i32) -> Result<(), TryInitError> = logging::init;
const _: fn(&mut Registry) = process_metrics::register;
const _: fn(Settings, &Environment) -> Result<()> = run::run;

const _: fn(diagnostics::Checks) -> Vec<(&'static str, Result<(), String>)> = |checks| checks;
const _: fn(String, Arc<Registry>, Handle) -> axum::Router = diagnostics::router;
const _: fn(&Handle) -> diagnostics::Checks = diagnostics::liveness;
const _: fn(&Registry) -> axum::response::Response = diagnostics::metrics;

const _: fn(Program, &[String], &Environment) -> Result<Request, Error> = flags::parse;
const _: fn(Program) -> String = flags::help;
const _: fn() -> String = flags::reference;
const _: fn(&str) -> Program = Program::from_path;
const _: fn(&ApiSettings) -> String = ApiSettings::registration;
const _: fn() -> Environment = Environment::current;
const _: for<'a> fn(&'a Environment, &str) -> Option<&'a str> = Environment::get;
const _: fn(&Environment) -> Vec<PathBuf> = Environment::kubeconfigs;
