//! containerd, the kubelet, and what the control plane needs besides to run real pods.

use std::fs;
use std::path::Path;
use std::process::Command;

use chandler_e2e::prelude::*;
use chandler_e2e::process::Process;
use tokio::net::{TcpListener, TcpStream};

use super::images::SANDBOX;
use super::isolation::{API_IP, BRIDGE, NODE_IP, POD_RANGE, SERVICE_RANGE};

pub const NODE_NAME: &str = "node";
pub const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";

const CNI_FOLDERS: [&str; 3] = ["/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"];

pub fn cluster_options() -> ClusterOptions {
    let controllers = "daemonset,deployment,replicaset,endpointslice,disruption,serviceaccount,\
        root-ca-cert-publisher";
    ClusterOptions {
        audit: false,
        journal: false,
        snapshots: false,
        service_ip: Some(API_IP),
        api_server_args: vec![
            "--allow-privileged".to_owned(),
            // There is no kube-proxy: the aggregator dials the Service's endpoints itself.
            "--enable-aggregator-routing".to_owned(),
            "--kubelet-preferred-address-types=InternalIP".to_owned(),
            format!("--service-cluster-ip-range={SERVICE_RANGE}"),
        ],
        controller_manager_args: vec![format!("--controllers={controllers}")],
        ..ClusterOptions::default()
    }
}

pub struct Node {
    _kubelet: Process,
    _containerd: Process,
}

impl Node {
    pub async fn start(bed: &Bed) -> Result<Self> {
        tokio::spawn(forward(TcpListener::bind((API_IP, 443)).await?, bed.cluster.port));
        let containerd = start_containerd(bed.cluster.dir())?;
        containerd
            .until("to listen", async || Ok(fs::metadata(CONTAINERD_SOCKET).map(drop)?))
            .await?;
        let kubelet = start_kubelet(bed)?;
        let is_ready =
            |node: &Value| node.condition("Ready").is_some_and(|c| c["status"] == "True");
        bed.until(NODE, NODE_NAME, is_ready).await?;
        Ok(Self { _kubelet: kubelet, _containerd: containerd })
    }
}

/// Stands in for kube-proxy, for the one Service that pods use.
async fn forward(listener: TcpListener, port: u16) {
    while let Ok((mut pod, _)) = listener.accept().await {
        tokio::spawn(async move {
            let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
            tokio::io::copy_bidirectional(&mut pod, &mut server).await
        });
    }
}

fn start_containerd(dir: &Path) -> Result<Process> {
    let plugins = CNI_FOLDERS.into_iter().find(|folder| Path::new(folder).join("bridge").exists());
    let plugins = plugins.context("the CNI plugins are not installed")?;
    let network = json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [{
        "type": "bridge",
        "bridge": BRIDGE,
        "isDefaultGateway": true,
        "ipam": {"type": "host-local", "subnet": POD_RANGE, "gateway": NODE_IP},
    }]});
    let networks = dir.join("cni");
    fs::create_dir(&networks)?;
    fs::write(networks.join("pods.conflist"), network.to_string())?;
    let config = format!(
        r#"version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{SANDBOX}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "{plugins}", conf_dir = {networks:?} }}
"#
    );
    fs::write(dir.join("containerd.toml"), config)?;
    let mut command = Command::new("containerd");
    command.arg("--config").arg(dir.join("containerd.toml")).arg("--log-level=warn");
    Process::spawn(command, &dir.join("containerd.log"))
}

fn start_kubelet(bed: &Bed) -> Result<Process> {
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": NODE_IP,
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": format!("unix://{CONTAINERD_SOCKET}"),
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "evictionHard": {"memory.available": "0%"},
        "failSwapOn": false,
        "imageGCHighThresholdPercent": 100,
        "localStorageCapacityIsolation": false,
        "makeIPTablesUtilChains": false,
        "resolvConf": "",
        // A volume in use grows at the pod's next sync.
        "syncFrequency": "3s",
        // A failure's report shows the logs below the bed's folder.
        "podLogsDir": bed.dir.join("pods"),
        "volumePluginDir": bed.dir.join("flex"),
    });
    fs::write(bed.dir.join("kubelet.json"), config.to_string())?;
    let mut command = Command::new(bed.cluster.bin().join("kubelet"));
    command.arg("--config").arg(bed.dir.join("kubelet.json"));
    command.arg("--kubeconfig").arg(&bed.cluster.kubeconfig);
    command.args([format!("--node-ip={NODE_IP}"), format!("--hostname-override={NODE_NAME}")]);
    // Beside the control plane's, of which a failure's report shows only the last lines.
    Process::spawn(command, &bed.cluster.dir().join("kubelet.log"))
}
