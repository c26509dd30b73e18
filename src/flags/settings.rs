//! The settings that result from a command line and its environment.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt, fs};

use chandler_controller::DEFAULT_EVENT_REFRESH;
use chandler_controller::config::{Config, SnapshotterConfig};

const NAMESPACE_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

/// What most drivers give the livenessprobe sidecar, whose own default is 1 s.
pub(super) const DEFAULT_PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// The settings of a running process.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The controller's settings, but for the namespace.
    pub controller: Config,
    /// The pod's namespace. `None` leaves it to the kubeconfig.
    pub namespace: Option<String>,
    /// How to reach kube-apiserver.
    pub cluster: ClusterSettings,
    /// Set when the API is on.
    pub api: Option<ApiSettings>,
    /// Where metrics and health are served.
    pub http_endpoints: Vec<Endpoint>,
    /// The path of the metrics.
    pub metrics_path: String,
    /// The form of log lines.
    pub log_format: LogFormat,
    /// The log's detail, on klog's scale.
    pub verbosity: i32,
    /// What to log once the log is open.
    pub notes: Vec<Note>,
}

/// The settings that [`Settings`] has no field for.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tuning {
    /// Set if the snapshotter is to run.
    pub(crate) snapshotter: Option<SnapshotterConfig>,
    pub(crate) event_refresh: Duration,
    pub(crate) resize_timeout: Duration,
    pub(crate) modify_timeout: Duration,
    pub(crate) pool_metrics: u16,
    pub(crate) sharing: Sharing,
    /// Where the driver's `/healthz` is served, if it is.
    pub(crate) health_endpoint: Option<Endpoint>,
    pub(crate) probe_timeout: Duration,
}

/// This process's place in a cluster-wide API.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    /// It has none. Its API, if it has one, is for its own driver.
    Alone,
    /// It sends its rows to whoever serves this group.
    Report { group: String },
    /// It serves the API beside its own driver.
    ClusterWide,
    /// It serves the API and has no driver.
    Hub,
}

impl Tuning {
    /// The values that the controller uses if those methods are not called.
    pub(crate) fn default_for(config: &Config) -> Self {
        let timeout = config.resizer.common.timeout;
        Self {
            snapshotter: None,
            event_refresh: DEFAULT_EVENT_REFRESH,
            resize_timeout: timeout,
            modify_timeout: timeout,
            pool_metrics: 0,
            sharing: Sharing::Alone,
            health_endpoint: None,
            probe_timeout: DEFAULT_PROBE_TIMEOUT,
        }
    }
}

/// Something about the command line that is worth a log line, but is no error.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Note {
    /// Harmless.
    Info(String),
    /// Probably a mistake.
    Warning(String),
}

/// How to reach kube-apiserver.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterSettings {
    /// The kubeconfigs to merge. With none, the pod's service account is used.
    pub kubeconfigs: Vec<PathBuf>,
    /// Replaces the kubeconfig's current context.
    pub context: Option<String>,
    /// Replaces the address of kube-apiserver.
    pub master: Option<String>,
}

impl ClusterSettings {
    /// The settings of a command that a user runs, which finds its kubeconfig as kubectl does.
    pub fn of_user(
        kubeconfig: Option<PathBuf>,
        context: Option<String>,
        env: &Environment,
    ) -> Self {
        let mut kubeconfigs = kubeconfig.map_or_else(|| env.kubeconfigs(), |path| vec![path]);
        if kubeconfigs.is_empty() {
            let usual = env.get("HOME").map(|home| PathBuf::from(home).join(".kube/config"));
            kubeconfigs.extend(usual.filter(|path| path.exists()));
        }
        Self { kubeconfigs, context, master: None }
    }
}

/// How the API is served.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiSettings {
    /// The address to listen on; `None` means every one.
    pub bind_address: Option<IpAddr>,
    /// The port to listen on.
    pub port: u16,
    /// The group of the served kinds.
    pub group: String,
    /// The Service that the APIService points to.
    pub service: String,
    /// Where the serving certificate comes from.
    pub certificate: Certificate,
    /// Whether the APIService is deleted once the pod's namespace is.
    pub unregister_with_namespace: bool,
}

impl ApiSettings {
    /// The name of the APIService.
    pub fn registration(&self) -> String {
        format!("{}.{}", chandler_crds::VERSION, self.group)
    }
}

/// Where the serving certificate comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Certificate {
    /// Chandler issues it, and keeps it in this Secret.
    Managed {
        /// The Secret's name.
        secret: String,
    },
    /// Someone else issues it.
    Files {
        /// The chain, in PEM.
        cert: PathBuf,
        /// The private key, in PEM.
        key: PathBuf,
    },
}

/// An address to listen on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    /// A name or an IP address; `None` means every address.
    pub host: Option<String>,
    /// The TCP port.
    pub port: u16,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.as_deref().unwrap_or_default() {
            host if host.contains(':') => write!(f, "[{host}]:{}", self.port),
            host => write!(f, "{host}:{}", self.port),
        }
    }
}

/// The form of log lines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogFormat {
    /// A message and `key=value` fields.
    #[default]
    Text,
    /// One flat JSON object.
    Json,
}

/// What the process knows besides its arguments.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    /// The environment variables.
    pub variables: BTreeMap<String, String>,
    /// The namespace of the pod's service account.
    pub account_namespace: Option<String>,
    /// The kernel's hostname.
    pub hostname: String,
}

impl Environment {
    /// The environment of this process.
    pub fn current() -> Self {
        let variables = env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let namespace = fs::read_to_string(NAMESPACE_FILE).ok();
        Self {
            variables: variables.collect(),
            account_namespace: namespace
                .map(|namespace| namespace.trim().to_owned())
                .filter(|namespace| !namespace.is_empty()),
            hostname: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        }
    }

    /// A variable's value. An empty one counts as unset.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// The files that `KUBECONFIG` lists.
    pub fn kubeconfigs(&self) -> Vec<PathBuf> {
        let paths = self.get("KUBECONFIG").into_iter().flat_map(env::split_paths);
        paths.filter(|path| !path.as_os_str().is_empty()).collect()
    }
}
