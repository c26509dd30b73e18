//! The command line of each control plane program.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::pki::{FRONT_PROXY_NAME, Pki};
use super::{ClusterOptions, audit};
use crate::object::Object;
use crate::process::{Process, free_port, output};

/// With the defaults, these two would set the pace of every burst.
const CLIENT_QPS: u32 = 5000;

const CONTROLLERS: &str = "persistentvolume-binder,attachdetach,persistentvolume-expander,\
    pvc-protection,pv-protection,ephemeral-volume,namespace,garbagecollector,statefulset,\
    clusterrole-aggregation";

/// Starts the programs in `bin`. They run in `dir`, so their files have relative names.
pub(super) struct Components {
    pub bin: PathBuf,
    pub dir: PathBuf,
    pub minor: u32,
}

impl Components {
    pub async fn new(bin: PathBuf, dir: &Path) -> Result<Self> {
        let mut command = crate::keeper::command(bin.join("kube-apiserver"))?;
        command.arg("--version");
        let version = output(command).await?;
        let minor = version.split('.').nth(1).and_then(|minor| minor.parse().ok());
        let minor = minor.with_context(|| format!("cannot read the version {version:?}"))?;
        Ok(Self { bin, dir: dir.to_owned(), minor })
    }

    /// Returns the process and its client URL.
    pub fn etcd(&self, data: &Path) -> Result<(Process, String)> {
        let client = format!("http://127.0.0.1:{}", free_port()?);
        let peer = format!("http://127.0.0.1:{}", free_port()?);
        let mut command = self.command("etcd");
        command.arg("--data-dir").arg(data).args([
            format!("--listen-client-urls={client}"),
            format!("--advertise-client-urls={client}"),
            format!("--listen-peer-urls={peer}"),
            format!("--initial-advertise-peer-urls={peer}"),
            format!("--initial-cluster=default={peer}"),
        ]);
        // Older etcds cannot be asked for a watch's progress, so the cache of a quiet resource
        // would time out on reads that must be current. Unlike a flag, a variable may be unknown.
        command.env("ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL", "1s");
        Ok((self.spawn("etcd", command)?, client))
    }

    pub fn api_server(
        &self,
        port: u16,
        etcd: &str,
        pki: &Pki,
        options: &ClusterOptions,
    ) -> Result<Process> {
        let mut names = vec!["127.0.0.1", "localhost", "kubernetes.default.svc"];
        names.extend(options.service_ip);
        pki.serving.issue_server(&names)?.write(&self.dir, "serving")?;
        pki.front_proxy.issue_client(FRONT_PROXY_NAME, &[])?.write(&self.dir, "front-proxy")?;
        let signer = super::pki::new_key()?;
        fs::write(self.dir.join("tokens.key"), signer.serialize_pem())?;
        fs::write(self.dir.join("tokens.pub"), signer.public_key_pem())?;

        let mut command = self.command("kube-apiserver");
        command.args([
            &format!("--secure-port={port}"),
            &format!("--etcd-servers={etcd}"),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            // A Service's address is then never outside this machine.
            "--service-cluster-ip-range=127.77.0.0/16",
            "--tls-cert-file=serving.crt",
            "--tls-private-key-file=serving.key",
            "--authorization-mode=RBAC",
            "--token-auth-file=tokens.csv",
            "--client-ca-file=client-ca.crt",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-signing-key-file=tokens.key",
            "--service-account-key-file=tokens.pub",
            "--requestheader-client-ca-file=front-proxy-ca.crt",
            &format!("--requestheader-allowed-names={FRONT_PROXY_NAME}"),
            "--requestheader-username-headers=X-Remote-User",
            "--requestheader-group-headers=X-Remote-Group",
            "--requestheader-extra-headers-prefix=X-Remote-Extra-",
            "--proxy-client-cert-file=front-proxy.crt",
            "--proxy-client-key-file=front-proxy.key",
            "--disable-admission-plugins=TaintNodesByCondition",
            // Without it, the namespace of a claim's source is dropped.
            "--feature-gates=CrossNamespaceVolumeDataSource=true",
        ]);
        if options.service_ip.is_none() {
            command.arg("--disable-admission-plugins=ServiceAccount");
        }
        if options.audit {
            command.args(audit::configure(&self.dir)?);
        }
        if self.attributes_classes_are_beta() {
            command.arg("--runtime-config=storage.k8s.io/v1beta1=true");
        }
        command.args(self.gates()).args(&options.api_server_args);
        self.spawn("kube-apiserver", command)
    }

    pub fn controller_manager(&self, options: &ClusterOptions) -> Result<Process> {
        let mut command = self.command("kube-controller-manager");
        command.args([
            "--kubeconfig=kubeconfig",
            "--leader-elect=false",
            "--secure-port=0",
            &format!("--controllers={CONTROLLERS}"),
            &format!("--kube-api-qps={CLIENT_QPS}"),
            &format!("--kube-api-burst={CLIENT_QPS}"),
            // The binder leaves some of its own conflicts to the next sync, 15 s away by default.
            "--pvclaimbinder-sync-period=2s",
            "--flex-volume-plugin-dir=flex",
        ]);
        if self.minor >= 34 {
            command.arg("--controllers=volumeattributesclass-protection-controller");
        }
        command.args(self.gates()).args(&options.controller_manager_args);
        self.spawn("kube-controller-manager", command)
    }

    pub fn scheduler(&self, name: &str, overrides: Value, args: &[&str]) -> Result<Process> {
        let config = json!({
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": "kubeconfig", "qps": CLIENT_QPS, "burst": CLIENT_QPS},
            "leaderElection": {"leaderElect": false},
            "profiles": [{"schedulerName": name}],
        });
        let file = format!("{name}.json");
        fs::write(self.dir.join(&file), config.with(overrides).to_string())?;
        let mut command = self.command("kube-scheduler");
        command.args(["--secure-port=0", "--config", &file]).args(args);
        self.spawn(name, command)
    }

    pub fn attributes_classes_are_beta(&self) -> bool {
        (31..34).contains(&self.minor)
    }

    fn gates(&self) -> Option<&'static str> {
        self.attributes_classes_are_beta().then_some("--feature-gates=VolumeAttributesClass=true")
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.bin.join(program));
        // Trades memory for processor time, which is what the tests run short of.
        command.current_dir(&self.dir).env_clear().env("GOGC", "300");
        command
    }

    fn spawn(&self, name: &str, command: Command) -> Result<Process> {
        Process::spawn(command, &self.dir.join(format!("{name}.log")))
    }
}
