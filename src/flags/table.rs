//! Every flag. Parsing, `--help`, `chandler check` and `docs/flags.md` all read this table.

use chandler_controller::Part;

use super::flag::Kind::{Duration, Integer, List, Switch, Text};
use super::flag::{Flag, Section};
use super::value::{self, boolean, count, duration, integer, optional, period};

pub(crate) static SECTIONS: [Section; 14] = [
    Section { title: "Process", parts: &Part::ALL, flags: PROCESS },
    Section { title: "Every part", parts: &Part::ALL, flags: SHARED },
    Section { title: "Leader election", parts: &Part::ALL, flags: ELECTION },
    Section {
        title: "Provisioner and snapshotter",
        parts: &[Part::Provisioner, Part::Snapshotter],
        flags: CREATING,
    },
    Section { title: "Provisioner", parts: &[Part::Provisioner], flags: PROVISIONER },
    Section { title: "Provisioner: capacity", parts: &[Part::Provisioner], flags: CAPACITY },
    Section { title: "Provisioner: per-node mode", parts: &[Part::Provisioner], flags: PER_NODE },
    Section { title: "Attacher", parts: &[Part::Attacher], flags: ATTACHER },
    Section { title: "Resizer", parts: &[Part::Resizer], flags: RESIZER },
    Section { title: "Snapshotter", parts: &[Part::Snapshotter], flags: SNAPSHOTTER },
    Section { title: "Live API", parts: &Part::ALL, flags: API },
    Section { title: "The driver's liveness probe", parts: &Part::ALL, flags: DRIVER_HEALTH },
    Section { title: "Logs, metrics and health", parts: &Part::ALL, flags: DIAGNOSTICS },
    Section { title: "Accepted, with no effect", parts: &Part::ALL, flags: IGNORED },
];

const PROCESS: &[Flag] = &[
    Flag::process("controllers", Text("PARTS"), |d, v| value::parts(v).map(|x| d.parts = Some(x)))
        .default("provisioner,attacher,resizer")
        .help("The parts to run; the snapshotter runs only if it is named. In per-node mode the default is the provisioner alone."),
    Flag::process("csi-address", Text("SOCKET"), |d, v| {
        value::socket(v).map(|x| d.config.csi_socket = x)
    })
    .default("/run/csi/socket")
    .help("The driver's socket: an absolute path or a unix:// address."),
    Flag::process("kubeconfig", Text("FILE"), |d, v| {
        optional(v, value::path).map(|x| d.kubeconfig = x)
    })
    .help("A kubeconfig to use in place of the pod's service account."),
    Flag::process("master", Text("URL"), |d, v| optional(v, value::text).map(|x| d.master = x))
        .help("The address of kube-apiserver, in place of the kubeconfig's."),
    Flag::process("feature-gates", List("GATE=BOOL,..."), |d, v| {
        value::gates(v).map(|x| d.gates.extend(x))
    })
    .help("Turns feature gates on or off. Repeats merge; an unknown gate is a warning."),
    Flag::process("ignore-in-tree-volumes", Switch, |d, v| {
        boolean(v).map(|x| d.config.ignore_in_tree_volumes = x)
    })
    .help("Leaves in-tree classes and PVs alone: their volumes are not created, attached, expanded or deleted."),
    Flag::process("event-refresh", Duration, |d, v| period(v).map(|x| d.event_refresh = Some(x)))
        .default("30m")
        .help("How often an event is renewed while its reason holds. Keep it below kube-apiserver's --event-ttl (1h), after which events are dropped."),
    Flag::process("version", Switch, |d, v| boolean(v).map(|x| d.version = x))
        .help("Prints the version and exits."),
];

const SHARED: &[Flag] = &[
    Flag::each("timeout", Duration, |d, p, v| {
        d.part(p).has_timeout = true;
        period(v).map(|x| d.common(p).timeout = x)
    })
    .default("10s; attacher 15s; snapshotter 1m")
    .help("The deadline of one call to the driver."),
    Flag::each("worker-threads", Integer, |d, p, v| count(v).map(|x| d.common(p).workers = x))
        .default("10; provisioner 100")
        .help("How many operations of one type may call the driver at once."),
    Flag::each("retry-interval-start", Duration, |d, p, v| {
        period(v).map(|x| d.common(p).retry.start = x)
    })
    .default("1s")
    .help("The wait after a first failure. It doubles with each further one."),
    Flag::each("retry-interval-max", Duration, |d, p, v| {
        period(v).map(|x| d.common(p).retry.max = x)
    })
    .default("5m")
    .help("The longest wait between attempts."),
    Flag::each("kube-api-qps", Text("RATE"), |d, p, v| {
        value::number(v).map(|x| d.part(p).rate.qps = Some(x))
    })
    .help(
        "Limits a part's requests a second, Leases aside. Unset, only those in flight are bounded.",
    ),
    Flag::each("kube-api-burst", Integer, |d, p, v| integer(v).map(|x| d.part(p).rate.burst = x))
        .default("10")
        .help("How many requests may go at once under --kube-api-qps."),
    Flag::each("default-fstype", Text("TYPE"), |d, p, v| {
        value::text(v).map(|x| d.part(p).default_fstype = x)
    })
    .help("The file system of a class (provisioner) or a PV (attacher) that names none."),
];

const ELECTION: &[Flag] = &[
    Flag::each("leader-election", Switch, |d, p, v| boolean(v).map(|x| d.part(p).elects = x))
        .help("Runs a part only while it holds the Lease that its Go sidecar uses."),
    Flag::each("leader-election-namespace", Text("NAME"), |d, p, v| {
        optional(v, value::name).map(|x| d.part(p).lease_namespace = x)
    })
    .help("Where the Lease lives, if not in the pod's namespace."),
    Flag::each("leader-election-lease-duration", Duration, |d, p, v| {
        period(v).map(|x| d.part(p).election.lease_duration = x)
    })
    .default("15s")
    .help("How long a standby waits after the last renewal that it saw."),
    Flag::each("leader-election-renew-deadline", Duration, |d, p, v| {
        period(v).map(|x| d.part(p).election.renew_deadline = x)
    })
    .default("10s")
    .help("How long the leader goes on without a renewal."),
    Flag::each("leader-election-retry-period", Duration, |d, p, v| {
        period(v).map(|x| d.part(p).election.retry_period = x)
    })
    .default("5s")
    .help("The gap between renewals."),
    Flag::each("leader-election-labels", List("KEY:VALUE,..."), |d, p, v| {
        value::labels(v).map(|x| d.part(p).election.labels.extend(x))
    })
    .help("Labels that the leader puts on the Lease."),
];

const CREATING: &[Flag] = &[
    Flag::each("extra-create-metadata", Switch, |d, p, v| {
        boolean(v).map(|x| d.part(p).extra_create_metadata = x)
    })
    .help("Tells the driver the names of the claim, its namespace and the PV, or of the snapshot, its namespace and its content."),
    Flag::process("node-deployment", Switch, |d, v| boolean(v).map(|x| d.per_node.enabled = x))
        .help("Serves only the volumes and snapshots of the node that NODE_NAME names."),
];

const PROVISIONER: &[Flag] = &[
    Flag::process("volume-name-prefix", Text("PREFIX"), |d, v| {
        value::volume_name_prefix(v).map(|x| d.config.provisioner.volume_name_prefix = x)
    })
    .default("pvc")
    .help("What the names of volumes and PVs start with."),
    Flag::process("volume-name-uuid-length", Integer, |d, v| {
        value::uuid_length(v).map(|x| d.config.provisioner.volume_name_uuid_length = x)
    })
    .default("-1")
    .help("How many hex digits of the claim's UID a name takes; -1 takes the UID whole."),
    Flag::process("strict-topology", Switch, |d, v| {
        boolean(v).map(|x| d.config.provisioner.strict_topology = x)
    })
    .help("Offers the driver only the selected node's topology."),
    Flag::process("immediate-topology", Switch, |d, v| {
        boolean(v).map(|x| d.config.provisioner.immediate_topology = x)
    })
    .default("true")
    .help("Offers the whole cluster's topology when neither a node nor the class narrows it."),
    Flag::process("controller-publish-readonly", Switch, |d, v| {
        boolean(v).map(|x| d.config.provisioner.controller_publish_readonly = x)
    })
    .help("Marks a PV read-only when ReadOnlyMany is its only access mode."),
    Flag::process("prevent-volume-mode-conversion", Switch, |d, v| {
        boolean(v).map(|x| d.config.provisioner.prevent_volume_mode_conversion = x)
    })
    .default("true")
    .help("Refuses a restore into another volume mode unless the snapshot's content allows it."),
    Flag::process("cloning-protection-threads", Integer, |d, v| {
        count(v).map(|x| d.config.provisioner.cloning_protection_threads = x)
    })
    .default("1")
    .help("How many finalizers may be taken off clone sources at once."),
    Flag::process("snapshot-orphan-sweep-interval", Duration, |d, v| {
        let interval = &mut d.config.provisioner.snapshot_sweep_interval;
        duration(v).map(|x| *interval = (!x.is_zero()).then_some(x))
    })
    .default("5m")
    .help("The gap between sweeps for stale finalizers on snapshots; 0 turns them off."),
];

const CAPACITY: &[Flag] = &[
    Flag::process("enable-capacity", Switch, |d, v| boolean(v).map(|x| d.publish.enabled = x))
        .help("Publishes storage.k8s.io CSIStorageCapacity objects, which the scheduler reads."),
    Flag::process("capacity-for-immediate-binding", Switch, |d, v| {
        boolean(v).map(|x| d.publish.immediate_binding = x)
    })
    .help("Publishes objects for classes with Immediate binding too."),
    Flag::process("capacity-ownerref-level", Integer, |d, v| {
        integer(v).map(|x| d.publish.owner_level = Some(x))
    })
    .default("1")
    .help("Who owns the objects: 0 the pod, 1 its controller, 2 that one's, -1 nobody."),
    Flag::process("capacity-poll-interval", Duration, |d, v| {
        period(v).map(|x| d.config.capacity.poll_interval = x)
    })
    .default("1m")
    .help("The gap between GetCapacity calls for one class and segment."),
    Flag::process("capacity-threads", Integer, |d, v| {
        count(v).map(|x| d.config.capacity.threads = Some(x))
    })
    .help("How many GetCapacity calls may run at once. Unset, it is 16."),
    Flag::process("kube-api-capacity-qps", Text("RATE"), |d, v| {
        value::number(v).map(|x| d.publish.rate.qps = Some(x))
    })
    .help("Limits the writes a second of capacity objects."),
    Flag::process("kube-api-capacity-burst", Integer, |d, v| {
        integer(v).map(|x| d.publish.rate.burst = x)
    })
    .default("5")
    .help("How many writes may go at once under --kube-api-capacity-qps."),
    Flag::process("capacity-admission", Switch, |d, v| {
        boolean(v).map(|x| d.config.capacity.admission = x)
    })
    .default("true")
    .help("Starts a pod's claims only if all of them fit. It needs to read pods and CSIDrivers."),
    Flag::process("extender-scoring", Text("POLICY"), |d, v| {
        value::scoring(v).map(|x| d.config.capacity.scoring = x)
    })
    .default("spread")
    .help("Whether the scheduler extender prefers the most room (spread) or the least (pack)."),
    Flag::process("pool-metrics", Integer, |d, v| value::pool_count(v).map(|x| d.pool_metrics = x))
        .default("0")
        .help("Exports metrics for each of the N fullest pools, 5000 at most. Those of each class are always exported."),
];

const PER_NODE: &[Flag] = &[
    Flag::process("node-deployment-immediate-binding", Switch, |d, v| {
        boolean(v).map(|x| d.per_node.immediate_binding = x)
    })
    .default("true")
    .help("Lets the nodes compete for claims with Immediate binding."),
    Flag::process("node-deployment-base-delay", Duration, |d, v| {
        duration(v).map(|x| d.per_node.delay.start = x)
    })
    .default("20s")
    .help("The longest first wait before a node tries to take such a claim."),
    Flag::process("node-deployment-max-delay", Duration, |d, v| {
        duration(v).map(|x| d.per_node.delay.max = x)
    })
    .default("1m")
    .help("The longest wait after a node has lost such contests."),
];

const ATTACHER: &[Flag] = &[
    Flag::process("reconcile-sync", Duration, |d, v| {
        period(v).map(|x| d.config.attacher.reconcile_interval = x)
    })
    .default("1m")
    .help("The gap between comparisons of the attachments with ListVolumes."),
    Flag::process("max-entries", Integer, |d, v| {
        value::page_size(v).map(|x| d.config.attacher.max_entries = x)
    })
    .default("0")
    .help("The page size of ListVolumes; 0 leaves it to the driver."),
];

const RESIZER: &[Flag] = &[
    Flag::process("workers", Integer, |d, v| count(v).map(|x| d.resizer_workers = Some(x)))
        .default("10")
        .help("The resizer's own name for --worker-threads, over which it wins."),
    Flag::process("resize-timeout", Duration, |d, v| period(v).map(|x| d.resize_timeout = Some(x)))
        .default("10s")
        .help("The deadline of ControllerExpandVolume, unless the resizer is given --timeout."),
    Flag::process("modify-timeout", Duration, |d, v| period(v).map(|x| d.modify_timeout = Some(x)))
        .default("10s")
        .help("The deadline of ControllerModifyVolume, unless the resizer is given --timeout."),
    Flag::process("handle-volume-inuse-error", Switch, |d, v| {
        boolean(v).map(|x| d.config.resizer.handle_volume_inuse_error = x)
    })
    .default("true")
    .help("Holds back an expansion that was refused as in use until the claim's pods end."),
    Flag::process("extra-modify-metadata", Switch, |d, v| {
        boolean(v).map(|x| d.config.resizer.extra_modify_metadata = x)
    })
    .help("Tells ControllerModifyVolume the names of the claim, its namespace and the PV."),
];

const SNAPSHOTTER: &[Flag] = &[
    Flag::process("snapshot-name-prefix", Text("PREFIX"), |d, v| {
        value::non_empty(v).map(|x| d.snapshotter.name_prefix = x)
    })
    .default("snapshot")
    .help("What the names of snapshots in the backend start with."),
    Flag::process("snapshot-name-uuid-length", Integer, |d, v| {
        value::uuid_length(v).map(|x| d.snapshotter.name_uuid_length = x)
    })
    .default("-1")
    .help("How many hex digits of the VolumeSnapshot's UID a name takes; -1 takes the UID whole."),
    Flag::process("groupsnapshot-name-prefix", Text("PREFIX"), |d, v| {
        value::text(v).map(|x| d.snapshotter.group_name_prefix = x)
    })
    .default("groupsnapshot")
    .help("What the names of group snapshots in the backend start with."),
    Flag::process("groupsnapshot-name-uuid-length", Integer, |d, v| {
        value::uuid_length(v).map(|x| d.snapshotter.group_name_uuid_length = x)
    })
    .default("-1")
    .help("How many hex digits of the VolumeGroupSnapshot's UID a name takes; -1 takes the UID whole."),
    Flag::process("enable-volume-group-snapshots", Switch, |d, v| {
        boolean(v).map(|x| d.snapshotter.groups = x)
    })
    .default("true")
    .help("The older name of the feature gate CSIVolumeGroupSnapshot, which wins over it."),
    Flag::process("snapshot-poll-interval", Duration, |d, v| {
        period(v).map(|x| d.snapshotter.poll_interval = x)
    })
    .default("4s")
    .help("The gap between questions to the driver about a snapshot that is not ready yet."),
];

const API: &[Flag] = &[
    Flag::process("secure-port", Integer, |d, v| integer(v).map(|x| d.api.port = x))
        .help("Serves the API over HTTPS on this port. Unset or 0, the API is off; a hub's default is 8443."),
    Flag::process("cluster-wide", Switch, |d, v| boolean(v).map(|x| d.api.is_cluster_wide = x))
        .help("With --secure-port: also serves the rows that others report, and the claims and capacity of drivers that report none. A hub always does."),
    Flag::process("report", Switch, |d, v| boolean(v).map(|x| d.api.reports = x))
        .help("Sends this instance's rows to whoever serves --api-group. It needs no port."),
    Flag::process("bind-address", Text("IP"), |d, v| {
        optional(v, value::ip).map(|x| d.api.bind_address = x)
    })
    .help("The address that the API listens on. Unset, all of them."),
    Flag::process("advertise-address", Text("IP"), |d, v| {
        optional(v, value::ip).map(|x| d.api.advertise_address = x)
    })
    .help("Where standbys reach this replica while it leads. Unset, POD_IP."),
    Flag::process("api-group", Text("GROUP"), |d, v| {
        value::api_group(v).map(|x| d.api.group = Some(x))
    })
    .default("live.chandler.dev")
    .help("The group to serve or to report to. Only one install can serve a group."),
    Flag::process("api-service", Text("NAME"), |d, v| {
        value::name(v).map(|x| d.api.service = Some(x))
    })
    .default("chandler")
    .help("The Service, in the pod's namespace, that the APIService points to."),
    Flag::process("tls-secret", Text("NAME"), |d, v| {
        optional(v, value::name).map(|x| d.api.secret = x)
    })
    .help("The Secret in which Chandler keeps its own certificates. Unset, the Service's name and -tls."),
    Flag::process("tls-cert-file", Text("FILE"), |d, v| {
        optional(v, value::path).map(|x| d.api.cert_file = x)
    })
    .help("A serving certificate in PEM, in place of Chandler's own. Changes are picked up."),
    Flag::process("tls-private-key-file", Text("FILE"), |d, v| {
        optional(v, value::path).map(|x| d.api.key_file = x)
    })
    .help("The private key of --tls-cert-file, in PEM."),
    Flag::process("unregister-with-namespace", Switch, |d, v| boolean(v).map(|x| d.api.unregister = x))
    .help("Deletes the APIService when the pod's namespace is deleted, which it would block."),
];

const DRIVER_HEALTH: &[Flag] = &[
    Flag::process("health-port", Text("PORT"), |d, v| optional(v, integer).map(|x| d.health_port = x))
        .help("Serves the driver's health at /healthz on this port of every address, in place of the livenessprobe sidecar, whose port is 9808. Off unless given."),
    Flag::process("health-endpoint", Text("[HOST]:PORT"), |d, v| {
        optional(v, value::endpoint).map(|x| d.health_endpoint = x)
    })
    .help("The same on one address. It stands for livenessprobe's --http-endpoint."),
    Flag::process("probe-timeout", Duration, |d, v| period(v).map(|x| d.probe_timeout = Some(x)))
        .default("3s")
        .help("How long the driver has to take the connection and answer the probe."),
];

const DIAGNOSTICS: &[Flag] = &[
    Flag::each("http-endpoint", Text("[HOST]:PORT"), |d, p, v| {
        optional(v, value::endpoint).map(|x| d.part(p).http_endpoint = x)
    })
    .help(
        "Serves metrics and health over plain HTTP. Per-part forms add ports that serve the same.",
    ),
    Flag::each("metrics-address", Text("[HOST]:PORT"), |d, p, v| {
        optional(v, value::endpoint).map(|x| d.part(p).metrics_address = x)
    })
    .help("The older name of --http-endpoint."),
    Flag::process("metrics-path", Text("PATH"), |d, v| {
        value::url_path(v).map(|x| d.metrics_path = Some(x))
    })
    .default("/metrics")
    .help("Where the metrics are served."),
    Flag::each("v", Integer, |d, p, v| integer(v).map(|x| d.part(p).verbosity = x))
        .default("0")
        .help(
            "The log's detail: 4 adds debug lines, 6 trace lines. The highest part's level counts.",
        ),
    Flag::process("logging-format", Text("FORMAT"), |d, v| {
        value::log_format(v).map(|x| d.log_format = x)
    })
    .default("text")
    .help("Writes the log as text or as json."),
];

const GO_ONLY: &str = "It concerns the Go runtime.";
const NO_RESYNC: &str = "Watches keep the cache current, so nothing is resynced.";
const ONE_STREAM: &str = "Each log line goes to stderr at once.";
const ONE_LAYOUT: &str = "Log lines have one layout.";

const IGNORED: &[Flag] = &[
    Flag::ignored("automaxprocs", Switch, GO_ONLY),
    Flag::ignored("enable-pprof", Switch, GO_ONLY),
    Flag::ignored("resync", Duration, NO_RESYNC),
    Flag::ignored("resync-period", Duration, NO_RESYNC),
    Flag::ignored("max-grpc-log-length", Integer, "The driver's replies are not logged."),
    Flag::ignored("vmodule", Text("PATTERN=N,..."), "It names Go source files."),
    Flag::ignored("log_backtrace_at", Text("FILE:N"), "It names a Go source file."),
    Flag::ignored("log-flush-frequency", Duration, ONE_STREAM),
    Flag::ignored("log-text-split-stream", Switch, ONE_STREAM),
    Flag::ignored("log-json-split-stream", Switch, ONE_STREAM),
    Flag::ignored("log-text-info-buffer-size", Text("SIZE"), ONE_STREAM),
    Flag::ignored("log-json-info-buffer-size", Text("SIZE"), ONE_STREAM),
    Flag::ignored("logtostderr", Switch, ONE_STREAM),
    Flag::ignored("alsologtostderr", Switch, ONE_STREAM),
    Flag::ignored("stderrthreshold", Text("LEVEL"), ONE_STREAM),
    Flag::ignored("one_output", Switch, ONE_STREAM),
    Flag::ignored("log_dir", Text("FOLDER"), ONE_STREAM),
    Flag::ignored("log_file", Text("FILE"), ONE_STREAM),
    Flag::ignored("log_file_max_size", Integer, ONE_STREAM),
    Flag::ignored("add_dir_header", Switch, ONE_LAYOUT),
    Flag::ignored("skip_headers", Switch, ONE_LAYOUT),
    Flag::ignored("skip_log_headers", Switch, ONE_LAYOUT),
];
