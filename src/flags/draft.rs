//! Collects flag values, then checks them against each other and the environment.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use chandler_controller::config::{
    self, Config, ElectionConfig, NodeDeployment, OwnerChain, PartConfig, PublishConfig, RateLimit,
    Retry, SnapshotterConfig,
};
use chandler_controller::{DEFAULT_EVENT_REFRESH, Part};

use super::settings::{
    ApiSettings, Certificate, ClusterSettings, DEFAULT_PROBE_TIMEOUT, Endpoint, Environment,
    LogFormat, Note, Settings, Sharing, Tuning,
};
use super::{Error, ProgramName, gates, value};

/// The flags read so far. Those that depend on no other flag go straight into `config`.
#[derive(Default)]
pub(crate) struct Draft {
    pub(super) config: Config,
    pub(super) snapshotter: SnapshotterConfig,
    pub(super) parts: Option<Vec<Part>>,
    pub(super) gates: BTreeMap<String, bool>,
    pub(super) kubeconfig: Option<PathBuf>,
    pub(super) master: Option<String>,
    pub(super) resizer_workers: Option<NonZeroUsize>,
    pub(super) resize_timeout: Option<Duration>,
    pub(super) modify_timeout: Option<Duration>,
    pub(super) event_refresh: Option<Duration>,
    pub(super) pool_metrics: u16,
    pub(super) publish: PublishDraft,
    pub(super) per_node: PerNodeDraft,
    pub(super) api: ApiDraft,
    pub(super) health_port: Option<u16>,
    pub(super) health_endpoint: Option<Endpoint>,
    pub(super) probe_timeout: Option<Duration>,
    pub(super) metrics_path: Option<String>,
    pub(super) log_format: LogFormat,
    pub(super) version: bool,
    pub(super) notes: Vec<Note>,
    each: BTreeMap<Part, PartDraft>,
}

#[derive(Clone, Default)]
pub(super) struct PartDraft {
    /// Whether `--timeout` was given, even if with its default.
    pub has_timeout: bool,
    pub rate: RateDraft,
    pub default_fstype: String,
    pub extra_create_metadata: bool,
    pub elects: bool,
    pub lease_namespace: Option<String>,
    pub election: ElectionConfig,
    pub http_endpoint: Option<Endpoint>,
    pub metrics_address: Option<Endpoint>,
    pub verbosity: i32,
}

#[derive(Clone, Default)]
pub(super) struct RateDraft {
    pub qps: Option<f64>,
    /// 0 stands for the default, as in client-go.
    pub burst: u32,
}

#[derive(Default)]
pub(super) struct PublishDraft {
    pub enabled: bool,
    pub immediate_binding: bool,
    pub owner_level: Option<i32>,
    pub rate: RateDraft,
}

pub(super) struct PerNodeDraft {
    pub enabled: bool,
    pub immediate_binding: bool,
    pub delay: Retry,
}

#[derive(Default)]
pub(super) struct ApiDraft {
    pub port: u16,
    pub bind_address: Option<IpAddr>,
    pub advertise_address: Option<IpAddr>,
    pub group: Option<String>,
    pub service: Option<String>,
    pub secret: Option<String>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub unregister: bool,
    pub reports: bool,
    pub is_cluster_wide: bool,
}

fn refuse<T>(why: impl Into<String>) -> Result<T, Error> {
    Err(Error::Conflict(why.into()))
}

impl Draft {
    pub(super) fn part(&mut self, part: Part) -> &mut PartDraft {
        self.each.entry(part).or_default()
    }

    /// The settings that `part` has in common with the others.
    pub(super) fn common(&mut self, part: Part) -> &mut PartConfig {
        match part.in_config() {
            Some(part) => self.config.part_mut(part),
            None => &mut self.snapshotter.common,
        }
    }

    pub(super) fn finish(
        mut self,
        program: ProgramName,
        env: &Environment,
    ) -> Result<(Settings, Tuning), Error> {
        let parts = self.choose_parts(program)?;
        self.config.parts = parts.iter().filter_map(|part| part.in_config()).collect();
        self.config.hostname = env.get("HOSTNAME").unwrap_or(&env.hostname).to_owned();
        let gated = gates::resolve(&self.gates, &mut self.notes);
        self.config.gates = gated.gates;
        self.snapshotter.groups = gated.group_snapshots.unwrap_or(self.snapshotter.groups);
        self.each.retain(|part, _| parts.contains(part));
        for &part in &parts {
            self.finish_part(part, gated.release_on_exit, env)?;
        }
        if parts.contains(&Part::Provisioner) {
            self.config.capacity.publish = self.publish.finish(env)?;
        }
        self.config.node_deployment = self.per_node.finish(env)?;
        let sharing = self.api.sharing()?;
        let api = self.finish_api(env)?;
        if self.health_port.is_some() && self.health_endpoint.is_some() {
            return refuse("only one of --health-port and --health-endpoint can be set");
        }
        let tuning = self.finish_tuning(sharing);
        let lease_namespace = self.each.values().find_map(|part| part.lease_namespace.as_deref());
        let namespace = (env.get("POD_NAMESPACE").or(env.get("NAMESPACE")))
            .or(env.account_namespace.as_deref())
            .or(lease_namespace);
        let settings = Settings {
            namespace: namespace.map(str::to_owned),
            cluster: self.cluster(program, env),
            api,
            http_endpoints: self.http_endpoints()?,
            metrics_path: self.metrics_path.unwrap_or_else(|| "/metrics".to_owned()),
            log_format: self.log_format,
            verbosity: self.each.values().map(|part| part.verbosity).max().unwrap_or(0),
            notes: self.notes,
            controller: self.config,
        };
        Ok((settings, tuning))
    }

    fn choose_parts(&mut self, program: ProgramName) -> Result<Vec<Part>, Error> {
        let works_per_node = |part: &Part| matches!(part, Part::Provisioner | Part::Snapshotter);
        match (program, self.parts.take()) {
            (ProgramName::Sidecar(part), Some(parts)) if parts != [part] => {
                refuse(format!("{program} runs the {part} alone; --controllers is for chandler"))
            }
            (_, Some(parts)) if self.per_node.enabled && !parts.iter().any(works_per_node) => {
                refuse(
                    "--node-deployment needs the provisioner or the snapshotter among --controllers",
                )
            }
            (_, Some(parts)) => Ok(parts),
            (ProgramName::Sidecar(part), None) => Ok(vec![part]),
            // The attacher and the resizer have no per-node mode: each instance would take every
            // volume.
            (_, None) if self.per_node.enabled => Ok(vec![Part::Provisioner]),
            (_, None) => Ok(config::Part::ALL.map(Part::from).into()),
        }
    }

    fn finish_part(&mut self, part: Part, release: bool, env: &Environment) -> Result<(), Error> {
        let draft = self.part(part).clone();
        match (part, self.resizer_workers) {
            (Part::Provisioner, _) => {
                self.config.provisioner.default_fstype = draft.default_fstype;
                self.config.provisioner.extra_create_metadata = draft.extra_create_metadata;
            }
            (Part::Attacher, _) => self.config.attacher.default_fstype = draft.default_fstype,
            (Part::Resizer, Some(workers)) => self.config.resizer.common.workers = workers,
            (Part::Snapshotter, _) => {
                self.snapshotter.extra_create_metadata = draft.extra_create_metadata;
            }
            _ => {}
        }
        self.common(part).rate_limit = draft.rate.finish(10);
        if !draft.elects {
            return Ok(());
        }
        if self.per_node.enabled && part == Part::Snapshotter {
            return refuse("the snapshotter cannot have --leader-election with --node-deployment");
        }
        check_timings(&draft.election)?;
        // `NAMESPACE` is ignored here, because the Go sidecar must find the same Lease.
        let namespace = (draft.lease_namespace.as_deref().or(env.get("POD_NAMESPACE")))
            .or(env.account_namespace.as_deref())
            .unwrap_or("default");
        self.common(part).election = Some(ElectionConfig {
            namespace: namespace.to_owned(),
            release_on_exit: release,
            ..draft.election.clone()
        });
        if self.per_node.enabled && part == Part::Provisioner {
            let note = "--leader-election lets only one node work under --node-deployment";
            self.notes.push(Note::Warning(note.to_owned()));
        }
        Ok(())
    }

    /// As in the Go resizer, a `--timeout` that is given wins over the two narrower flags.
    fn finish_tuning(&mut self, sharing: Sharing) -> Tuning {
        let has_timeout = self.each.get(&Part::Resizer).is_some_and(|part| part.has_timeout);
        let timeout = self.config.resizer.common.timeout;
        let mut choose = |flag: &str, given: Option<Duration>| {
            if has_timeout && given.is_some() {
                self.notes.push(Note::Warning(format!("--timeout overrides {flag}")));
                return timeout;
            }
            given.unwrap_or(timeout)
        };
        let on_every_address = self.health_port.map(|port| Endpoint { host: None, port });
        Tuning {
            snapshotter: self
                .each
                .contains_key(&Part::Snapshotter)
                .then(|| self.snapshotter.clone()),
            event_refresh: self.event_refresh.unwrap_or(DEFAULT_EVENT_REFRESH),
            resize_timeout: choose("--resize-timeout", self.resize_timeout),
            modify_timeout: choose("--modify-timeout", self.modify_timeout),
            pool_metrics: self.pool_metrics,
            sharing,
            health_endpoint: on_every_address.or(self.health_endpoint.take()),
            probe_timeout: self.probe_timeout.unwrap_or(DEFAULT_PROBE_TIMEOUT),
        }
    }

    fn finish_api(&mut self, env: &Environment) -> Result<Option<ApiSettings>, Error> {
        let api = std::mem::take(&mut self.api);
        let group = api.group();
        let service = api.service.unwrap_or_else(|| "chandler".to_owned());
        let certificate = match (api.cert_file, api.key_file, api.secret) {
            (Some(cert), Some(key), None) => Certificate::Files { cert, key },
            (None, None, secret) => {
                Certificate::Managed { secret: secret.unwrap_or_else(|| format!("{service}-tls")) }
            }
            (Some(_), Some(_), Some(_)) => {
                return refuse("--tls-secret and --tls-cert-file exclude each other");
            }
            _ => return refuse("--tls-cert-file and --tls-private-key-file go together"),
        };
        if api.port == 0 {
            return Ok(None);
        }
        if self.per_node.enabled {
            return refuse(
                "--secure-port cannot be used with --node-deployment: no instance sees every row; use --report",
            );
        }
        let pod_ip = || {
            let ip = value::optional(env.get("POD_IP").unwrap_or_default(), value::ip);
            ip.or_else(|expected| refuse(format!("invalid POD_IP: {expected}")))
        };
        let advertised = api.advertise_address.map_or_else(pod_ip, |ip| Ok(Some(ip)))?;
        let advertised = advertised.or(api.bind_address).filter(|ip| !ip.is_unspecified());
        self.config.api_address = advertised.map(|ip| SocketAddr::new(ip, api.port).to_string());
        if advertised.is_none() && self.each.values().any(|part| part.elects) {
            let note =
                "standbys cannot serve this replica's rows: set POD_IP or --advertise-address";
            self.notes.push(Note::Warning(note.to_owned()));
        }
        Ok(Some(ApiSettings {
            bind_address: api.bind_address,
            port: api.port,
            group,
            service,
            certificate,
            unregister_with_namespace: api.unregister,
        }))
    }

    /// `KUBECONFIG` overrides `--kubeconfig` only under the name `csi-provisioner`, because only
    /// that Go sidecar lets it.
    fn cluster(&self, program: ProgramName, env: &Environment) -> ClusterSettings {
        let listed = env.kubeconfigs();
        let variable_wins =
            program == ProgramName::Sidecar(Part::Provisioner) && !listed.is_empty();
        let kubeconfigs = match &self.kubeconfig {
            Some(path) if !variable_wins => vec![path.clone()],
            _ => listed,
        };
        ClusterSettings { kubeconfigs, context: None, master: self.master.clone() }
    }

    fn http_endpoints(&self) -> Result<Vec<Endpoint>, Error> {
        let mut endpoints = BTreeSet::new();
        for part in self.each.values() {
            if part.http_endpoint.is_some() && part.metrics_address.is_some() {
                return refuse("only one of --metrics-address and --http-endpoint can be set");
            }
            endpoints.extend(part.http_endpoint.iter().chain(&part.metrics_address).cloned());
        }
        Ok(endpoints.into_iter().collect())
    }
}

fn check_timings(election: &ElectionConfig) -> Result<(), Error> {
    let ElectionConfig { lease_duration, renew_deadline, retry_period, .. } = *election;
    // A Lease stores its duration in whole seconds, so a standby waits for the rounded-down time.
    let recorded = Duration::from_secs(lease_duration.as_secs());
    if recorded <= renew_deadline {
        return refuse(format!(
            "--leader-election-lease-duration ({recorded:?}, in whole seconds) must be above \
             --leader-election-renew-deadline ({renew_deadline:?})"
        ));
    }
    if renew_deadline * 5 <= retry_period * 6 {
        return refuse(format!(
            "--leader-election-renew-deadline ({renew_deadline:?}) must be above 1.2 times \
             --leader-election-retry-period ({retry_period:?})"
        ));
    }
    Ok(())
}

impl ApiDraft {
    fn group(&self) -> String {
        self.group.as_deref().unwrap_or(chandler_crds::DEFAULT_GROUP).to_owned()
    }

    fn sharing(&self) -> Result<Sharing, Error> {
        if self.reports && self.port != 0 {
            refuse(
                "--report and --secure-port exclude each other: an instance that serves has its rows already",
            )
        } else if self.is_cluster_wide && self.port == 0 {
            refuse("--cluster-wide needs --secure-port")
        } else if self.reports {
            Ok(Sharing::Report { group: self.group() })
        } else if self.is_cluster_wide {
            Ok(Sharing::ClusterWide)
        } else {
            Ok(Sharing::Alone)
        }
    }
}

impl RateDraft {
    /// A rate that is not above zero sets no limit.
    fn finish(&self, default_burst: u32) -> Option<RateLimit> {
        let burst = if self.burst == 0 { default_burst } else { self.burst };
        self.qps.filter(|qps| *qps > 0.0).map(|qps| RateLimit { qps, burst })
    }
}

impl PublishDraft {
    fn finish(&self, env: &Environment) -> Result<Option<PublishConfig>, Error> {
        if !self.enabled {
            return Ok(None);
        }
        let namespace = env.get("NAMESPACE").or(env.get("POD_NAMESPACE"));
        let Some(namespace) = namespace.or(env.account_namespace.as_deref()) else {
            return refuse("--enable-capacity needs the NAMESPACE variable");
        };
        let owner = match (u32::try_from(self.owner_level.unwrap_or(1)), env.get("POD_NAME")) {
            (Err(_), _) => None,
            (Ok(level), Some(pod)) => Some(OwnerChain { pod_name: pod.to_owned(), level }),
            (Ok(_), None) => {
                return refuse(
                    "--enable-capacity needs the POD_NAME variable, or --capacity-ownerref-level=-1",
                );
            }
        };
        Ok(Some(PublishConfig {
            namespace: namespace.to_owned(),
            owner,
            immediate_binding: self.immediate_binding,
            rate_limit: self.rate.finish(5),
        }))
    }
}

impl Default for PerNodeDraft {
    fn default() -> Self {
        let delay = Retry { start: Duration::from_secs(20), max: Duration::from_mins(1) };
        Self { enabled: false, immediate_binding: true, delay }
    }
}

impl PerNodeDraft {
    fn finish(&self, env: &Environment) -> Result<Option<NodeDeployment>, Error> {
        match (self.enabled, env.get("NODE_NAME")) {
            (false, _) => Ok(None),
            (true, None) => refuse("--node-deployment needs the NODE_NAME variable"),
            (true, Some(node)) => Ok(Some(NodeDeployment {
                node_name: node.to_owned(),
                immediate_binding: self.immediate_binding,
                delay: self.delay,
            })),
        }
    }
}
