//! Runs Chandler, or a Go sidecar, as its real binary under a service account.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Bed;
use crate::metrics::Metrics;
use crate::process::{Process, built, free_port};
use crate::proxy::Proxy;
use crate::rights::{Rights, Sidecar};

#[derive(Clone)]
enum Program {
    Chandler,
    ChandlerAs(Sidecar),
    At(PathBuf),
}

/// A replica that is yet to be started.
#[derive(Clone)]
#[must_use]
pub struct Launch<'a> {
    bed: &'a Bed,
    program: Program,
    rights: Rights,
    args: Vec<String>,
    env: Vec<(String, String)>,
    hostname: Option<String>,
    socket: PathBuf,
    api_server_port: u16,
    api: bool,
    is_hub: bool,
}

impl Bed {
    /// Chandler, with its documented rights.
    pub fn chandler(&self) -> Launch<'_> {
        self.launch(Program::Chandler, Rights::documented())
    }

    /// `chandler hub` for the bed's API group, with no more than its rights.
    pub fn hub(&self) -> Launch<'_> {
        Launch { is_hub: true, ..self.launch(Program::Chandler, Rights::hub()).api() }
    }

    /// Chandler under a sidecar's name, with that sidecar's rights.
    pub fn sidecar(&self, sidecar: Sidecar) -> Launch<'_> {
        self.launch(Program::ChandlerAs(sidecar), Rights::stock(&[sidecar]).with_opt_ins())
    }

    /// A Go sidecar from a folder of prebuilt programs, with its rights.
    pub fn go_sidecar(&self, folder: impl AsRef<Path>, sidecar: Sidecar) -> Launch<'_> {
        let program = Program::At(folder.as_ref().join(sidecar.program()));
        self.launch(program, Rights::stock(&[sidecar]).with_opt_ins())
    }

    fn launch(&self, program: Program, rights: Rights) -> Launch<'_> {
        Launch {
            bed: self,
            program,
            rights,
            args: Vec::new(),
            env: Vec::new(),
            hostname: None,
            socket: self.socket.clone(),
            api_server_port: self.cluster.port,
            api: false,
            is_hub: false,
        }
    }
}

impl Launch<'_> {
    /// Adds flags, after the bed's own.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets a variable. Only `HOSTNAME`, `POD_NAME`, `POD_NAMESPACE` and `NAMESPACE` are preset.
    pub fn env(mut self, name: &str, value: impl Into<String>) -> Self {
        self.env.push((name.to_owned(), value.into()));
        self
    }

    /// Names the replica, its log and its service account. By default each has a name of its own.
    pub fn hostname(mut self, hostname: &str) -> Self {
        self.hostname = Some(hostname.to_owned());
        self
    }

    /// Uses another driver socket than the bed's.
    pub fn socket(mut self, socket: impl AsRef<Path>) -> Self {
        self.socket = socket.as_ref().to_owned();
        self
    }

    /// Runs with other rights.
    pub fn rights(mut self, rights: Rights) -> Self {
        self.rights = rights;
        self
    }

    /// Runs another build of the program.
    pub fn binary(mut self, path: impl AsRef<Path>) -> Self {
        self.program = Program::At(path.as_ref().to_owned());
        self
    }

    /// Reaches kube-apiserver through a proxy.
    pub fn through(mut self, proxy: &Proxy) -> Self {
        self.api_server_port = proxy.port;
        self
    }

    /// Serves the API. [`Bed::register_api`] then tells the cluster about it.
    pub fn api(mut self) -> Self {
        self.api = true;
        self
    }

    /// Reports to whoever serves the bed's API group. Call it after [`Self::rights`].
    pub fn reporting(mut self) -> Self {
        let group = &self.bed.api_group;
        self.rights = self.rights.reporting(group);
        self.args(["--report".to_owned(), format!("--api-group={group}")])
    }

    /// Starts the process, and does not wait for it to be ready.
    pub async fn start(self) -> Result<Replica> {
        let bed = self.bed;
        let program = self.executable()?;
        let hostname = self.hostname.clone().unwrap_or_else(|| {
            let name = program.file_name().unwrap_or_default().display();
            format!("{name}-{}", bed.replicas.fetch_add(1, Ordering::Relaxed))
        });
        let account = bed.account(&hostname, &self.rights).await?;
        let config =
            bed.cluster.kubeconfig_for(self.api_server_port, &account.token, &bed.namespace);
        std::fs::write(&account.kubeconfig, config.to_string())?;

        let (http_port, secure_port) = (free_port()?, free_port()?);
        let mut command = Command::new(program);
        command.env_clear().current_dir(&bed.dir);
        command.envs([("HOSTNAME", &hostname), ("POD_NAME", &hostname)]);
        command.envs([("POD_NAMESPACE", &bed.namespace), ("NAMESPACE", &bed.namespace)]);
        if self.is_hub {
            command.arg("hub");
        } else {
            command.arg("--csi-address").arg(&self.socket);
        }
        command.arg("--kubeconfig").arg(&account.kubeconfig);
        command.arg(format!("--http-endpoint=127.0.0.1:{http_port}"));
        if self.api {
            bed.allow_authentication_lookup(&account).await?;
            command.args(bed.api_flags(secure_port)?);
        }
        command.args(self.args).envs(self.env);
        let process = Process::spawn(command, &bed.dir.join(format!("{hostname}.log")))?;
        let (user, kubeconfig) = (account.user, account.kubeconfig);
        Ok(Replica { process, hostname, user, kubeconfig, http_port, secure_port })
    }

    fn executable(&self) -> Result<PathBuf> {
        match &self.program {
            Program::Chandler => built("chandler"),
            Program::At(path) => Ok(std::path::absolute(path)?),
            Program::ChandlerAs(sidecar) => {
                let link = self.bed.dir.join(sidecar.program());
                if !link.exists() {
                    std::os::unix::fs::symlink(built("chandler")?, &link)?;
                }
                Ok(link)
            }
        }
    }
}

/// A running replica. It is killed when dropped.
#[must_use = "dropping a replica kills it"]
pub struct Replica {
    process: Process,
    /// Its `HOSTNAME`.
    pub hostname: String,
    /// Its service account's user name.
    pub user: String,
    /// Its kubeconfig.
    pub kubeconfig: PathBuf,
    /// The port of its metrics and health paths.
    pub http_port: u16,
    /// The port of its API, if that is on.
    pub secure_port: u16,
}

impl Deref for Replica {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Replica {
    /// The status and body of a path on the plain HTTP port.
    pub async fn get(&self, path: &str) -> Result<(u16, String)> {
        http_get(self.http_port, path).await
    }

    /// Waits until `/readyz` answers 200.
    pub async fn ready(&self) -> Result<()> {
        self.until("to be ready", async || self.get_ok("/readyz").await.map(drop)).await
    }

    /// What `/metrics` says now.
    pub async fn metrics(&self) -> Result<Metrics> {
        Ok(Metrics { text: self.get_ok("/metrics").await? })
    }

    async fn get_ok(&self, path: &str) -> Result<String> {
        let (status, body) = self.get(path).await?;
        ensure!(status == 200, "{path} answered {status}: {body}");
        Ok(body)
    }
}

/// The status and body of a path on a loopback port.
pub async fn http_get(port: u16, path: &str) -> Result<(u16, String)> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await?;
    let (head, body) = reply.split_once("\r\n\r\n").context("the reply has no end of head")?;
    Ok((head.split(' ').nth(1).context("the reply has no status")?.parse()?, body.to_owned()))
}
