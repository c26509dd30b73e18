//! `chandler-controller`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::error::Error as StdError;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::io;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use chandler_controller::config::{
    AttacherConfig, CapacityConfig, Config, ElectionConfig, Gates, NodeDeployment, OwnerChain,
    Part, PartConfig, ProvisionerConfig, PublishConfig, RateLimit, ResizerConfig, Retry, Scoring,
};
use chandler_controller::driver::{
    Capabilities, ConnectError, Dialed, Driver, DriverError, DriverMetrics, Link, Transport,
};
use chandler_controller::election::{Election, ElectionError, Term, sanitize_name};
use chandler_controller::in_tree::InTreePlugin;
use chandler_controller::{
    Controller, Error, ExtenderError, ExtenderRequest, FilterReply, Handle, HostScore, OwnerError,
    clock,
};
use chandler_crds::Sinks;
use chandler_csi as csi;
use futures::future::BoxFuture;
use k8s_openapi::jiff::Timestamp;
use prometheus_client::registry::Registry;
use serde::Serialize;
use smol_str::SmolStr;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

all_variants! { Part { Provisioner, Attacher, Resizer } }
all_fields! {
    Config {
        csi_socket: PathBuf,
        hostname: String,
        namespace: String,
        parts: Vec<Part>,
        provisioner: ProvisionerConfig,
        attacher: AttacherConfig,
        resizer: ResizerConfig,
        capacity: CapacityConfig,
        gates: Gates,
        node_deployment: Option<NodeDeployment>,
        ignore_in_tree_volumes: bool,
        api_address: Option<String>,
    }
}
all_fields! {
    PartConfig {
        timeout: Duration,
        workers: NonZeroUsize,
        retry: Retry,
        rate_limit: Option<RateLimit>,
        election: Option<ElectionConfig>,
    }
}
all_fields! { Retry { start: Duration, max: Duration } }
all_fields! { RateLimit { qps: f64, burst: u32 } }
all_fields! {
    ElectionConfig {
        namespace: String,
        lease_duration: Duration,
        renew_deadline: Duration,
        retry_period: Duration,
        labels: BTreeMap<String, String>,
        release_on_exit: bool,
    }
}
all_fields! {
    ProvisionerConfig {
        common: PartConfig,
        default_fstype: String,
        volume_name_prefix: String,
        volume_name_uuid_length: Option<usize>,
        extra_create_metadata: bool,
        strict_topology: bool,
        immediate_topology: bool,
        controller_publish_readonly: bool,
        prevent_volume_mode_conversion: bool,
        cloning_protection_threads: NonZeroUsize,
        snapshot_sweep_interval: Option<Duration>,
    }
}
all_fields! {
    AttacherConfig {
        common: PartConfig,
        default_fstype: String,
        reconcile_interval: Duration,
        max_entries: i32,
    }
}
all_fields! {
    ResizerConfig {
        common: PartConfig,
        handle_volume_inuse_error: bool,
        extra_modify_metadata: bool,
    }
}
all_fields! {
    CapacityConfig {
        publish: Option<PublishConfig>,
        poll_interval: Duration,
        threads: Option<NonZeroUsize>,
        admission: bool,
        scoring: Scoring,
    }
}
all_fields! {
    PublishConfig {
        namespace: String,
        owner: Option<OwnerChain>,
        immediate_binding: bool,
        rate_limit: Option<RateLimit>,
    }
}
all_fields! { OwnerChain { pod_name: String, level: u32 } }
all_variants! { Scoring { Spread, Pack } }
all_fields! {
    Gates {
        topology: bool,
        volume_attributes_class: Option<bool>,
        attach_error_code: bool,
        recover_expansion_failure: bool,
        annotate_fs_resize: bool,
        cross_namespace_sources: bool,
    }
}
all_fields! { NodeDeployment { node_name: String, immediate_binding: bool, delay: Retry } }
all_variants! {
    Error {
        Driver(ConnectError),
        Election(ElectionError),
        NodeInfo(DriverError),
        Owner(OwnerError),
        NothingToDo(Vec<Part>),
    }
}
all_variants! { InTreePlugin { AwsEbs, AzureDisk, AzureFile, Cinder, GcePd, Portworx, Vsphere } }
all_fields! {
    Capabilities {
        create_delete: bool,
        topology: bool,
        publish: bool,
        publish_readonly: bool,
        list_published_nodes: bool,
        clone: bool,
        snapshot: bool,
        controller_expand: bool,
        node_expand: bool,
        modify: bool,
        capacity: bool,
        single_node_multi_writer: bool,
    }
}
all_variants! {
    ConnectError {
        Unusable { address: String, cause: String },
        Renamed { before: SmolStr, after: SmolStr },
        CapabilitiesChanged(SmolStr),
    }
}
all_fields! { DriverError { code: Code, message: String } }
all_variants! { ElectionError { Timing(Part), Refused { lease: String, cause: String } } }
all_variants! { ExtenderError { Malformed(String), TooLarge(usize, &'static str) } }

implements! { Part: Copy + Debug + Ord + Hash }
implements! {
    Config, PartConfig, ProvisionerConfig, AttacherConfig, ResizerConfig, CapacityConfig,
    PublishConfig:
        Clone + Debug + PartialEq
}
implements! { Retry, Scoring, Gates, InTreePlugin: Copy + Debug + Eq }
implements! { RateLimit: Copy + Debug + PartialEq }
implements! { ElectionConfig, OwnerChain, NodeDeployment: Clone + Debug + Eq }
implements! { Error, ConnectError, ElectionError, ExtenderError, OwnerError: StdError }
implements! { Handle, Driver: Clone }
implements! { Capabilities: Copy + Debug + Default + Eq }
implements! { DriverError: Clone + Eq + StdError }
implements! { DriverMetrics, Election, Term: Clone + Debug }
implements! { ExtenderRequest<'static>: Debug }
implements! { FilterReply<'static>: Debug + Default + Serialize }
implements! { HostScore<'static>: Debug + Serialize }
implements! {
    Config, Retry, ElectionConfig, ProvisionerConfig, AttacherConfig, ResizerConfig, CapacityConfig,
    Gates:
        Default
}
implements! { Part: Display }
implements! { Term: Eq }
implements! { Error: From<ConnectError> + From<ElectionError> + From<OwnerError> }
implements! { Error, Handle, Driver, Election, Term, Transport: Send + Sync }

const _: fn() -> Timestamp = clock::now;
const _: fn(&str) -> Option<InTreePlugin> = InTreePlugin::migrated_to;
const _: fn(InTreePlugin) -> &'static str = InTreePlugin::provisioner;

const _: [Part; 3] = Part::ALL;
const _: fn(Part) -> &'static str = Part::as_str;
const _: fn(&Config, Part) -> &PartConfig = Config::part;
const _: fn(&mut Config, Part) -> &mut PartConfig = Config::part_mut;
const _: fn(Retry, u32) -> Duration = Retry::gap;

const _: fn(Config, kube::Client, Option<Sinks>, &mut Registry) -> Controller = Controller::new;
const _: fn(Controller, Transport) -> Controller = Controller::with_transport;
const _: fn(&Controller) -> Handle = Controller::handle;
const _: fn(&Handle) -> Vec<(&'static str, Result<(), String>)> = Handle::readiness;
const _: fn(&Handle) -> Result<(), String> = Handle::leader_election_health;
const _: fn(&Handle) -> watch::Receiver<Option<String>> = Handle::leader_address;

async fn run_controller(controller: Controller, shutdown: CancellationToken) -> Result<(), Error> {
    controller.run(shutdown).await
}

fn parse_extender_request(body: &[u8]) -> Result<ExtenderRequest<'_>, ExtenderError> {
    ExtenderRequest::parse(body)
}

fn answer_scheduler<'a>(
    handle: &Handle,
    request: &'a ExtenderRequest,
) -> (FilterReply<'a>, Vec<HostScore<'a>>) {
    (handle.filter(request), handle.prioritize(request))
}

const _: fn(&Driver) -> &SmolStr = Driver::name;
const _: fn(&Driver) -> Capabilities = Driver::capabilities;
const _: fn(&Driver) -> watch::Receiver<bool> = Driver::available;
const _: fn(&DriverError) -> &'static str = DriverError::code_name;
const _: fn(&DriverError) -> bool = DriverError::is_uncertain;
const _: fn(&mut Registry) -> DriverMetrics = DriverMetrics::register;
const _: fn(Dialed) -> (Arc<dyn Link>, BoxFuture<'static, ()>) = |dialed| dialed;

/// Fails to compile if the trait gains a required method.
struct OwnLink;

impl Link for OwnLink {
    fn call(
        &self,
        _: &'static str,
        _: Bytes,
        _: Duration,
    ) -> BoxFuture<'static, Result<Bytes, Status>> {
        unreachable!()
    }
}

fn transports(
    path: impl Into<PathBuf>,
    dial: impl Fn() -> BoxFuture<'static, io::Result<Dialed>> + Send + Sync + 'static,
) -> [Transport; 2] {
    [Transport::unix(path), Transport::new(String::new(), dial)]
}

async fn connect(
    transport: Transport,
    timeout: Duration,
    metrics: DriverMetrics,
) -> Result<Driver, ConnectError> {
    Driver::connect(transport, timeout, metrics).await
}

async fn call_driver(driver: &Driver, timeout: Duration) {
    type Reply<T> = Result<T, DriverError>;
    let _: Result<Infallible, ConnectError> = driver.monitor().await;
    let _: Reply<csi::NodeGetInfoResponse> = driver.node_info(timeout).await;
    let _: Reply<csi::CreateVolumeResponse> =
        driver.create_volume(csi::CreateVolumeRequest::default(), timeout).await;
    let _: Reply<csi::DeleteVolumeResponse> =
        driver.delete_volume(csi::DeleteVolumeRequest::default(), timeout).await;
    let _: Reply<csi::ControllerPublishVolumeResponse> =
        driver.publish(csi::ControllerPublishVolumeRequest::default(), timeout).await;
    let _: Reply<csi::ControllerUnpublishVolumeResponse> =
        driver.unpublish(csi::ControllerUnpublishVolumeRequest::default(), timeout).await;
    let _: Reply<csi::ControllerExpandVolumeResponse> =
        driver.expand(csi::ControllerExpandVolumeRequest::default(), timeout).await;
    let _: Reply<csi::ControllerModifyVolumeResponse> =
        driver.modify(csi::ControllerModifyVolumeRequest::default(), timeout).await;
    let _: Reply<csi::ListVolumesResponse> =
        driver.list_volumes(csi::ListVolumesRequest::default(), timeout).await;
    let _: Reply<csi::GetCapacityResponse> =
        driver.get_capacity(csi::GetCapacityRequest::default(), timeout).await;
}

const _: fn(&str) -> String = sanitize_name;
const _: fn(&mut Registry) -> Election = Election::register;
const _: fn(&Election, Part) -> watch::Receiver<Option<Term>> = Election::term;
const _: fn(&Election) -> watch::Receiver<Option<String>> = Election::leader_address;
const _: fn(&Election) -> Result<(), String> = Election::health;
const _: fn(&Election) = Election::mark_unclean;
const _: fn(u64) -> Term = Term::endless;
const _: fn(&Term) -> bool = Term::is_valid;

/// `Term` was released with a private field, so it may gain others.
fn term_fields(term: Term) {
    let _: u64 = term.epoch;
    let _: Instant = term.started;
    let _: bool = term.unclean;
    let _: Option<Timestamp> = term.foreign_holder_until;
}

async fn run_election(
    election: &Election,
    client: kube::Client,
    config: &Config,
    driver_name: &str,
    parts: &[Part],
    eligible: watch::Receiver<bool>,
    release: CancellationToken,
) -> Result<(), ElectionError> {
    election.run(client, config, driver_name, parts, eligible, release).await
}
