//! Finds the outside programs that the tests run, and installs those that are missing.

mod download;

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::keeper;

const DEFAULT_KUBE_VERSION: &str = "1.34";
const SERVER_AND_CLIENT: [&str; 4] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"];

/// A program, and the conda-forge package that has it.
pub struct Tool {
    /// The executable's name.
    pub program: &'static str,
    /// The package's name.
    pub package: &'static str,
}

/// The terminal dashboard.
pub const K9S: Tool = Tool { program: "k9s", package: "k9s" };
/// Helm.
pub const HELM: Tool = Tool { program: "helm", package: "kubernetes-helm" };
/// Kustomize.
pub const KUSTOMIZE: Tool = Tool { program: "kustomize", package: "kustomize" };
/// The linter of GitHub workflows.
pub const ACTIONLINT: Tool = Tool { program: "actionlint", package: "actionlint" };
/// The linter of shell scripts.
pub const SHELLCHECK: Tool = Tool { program: "shellcheck", package: "shellcheck" };

/// The path of `tool`: from `PATH`, else from conda-forge.
pub fn program(tool: &Tool) -> Result<PathBuf> {
    if let Some(path) = on_path(tool.program) {
        return Ok(path);
    }
    let bin = cached(tool.package, |prefix| match conda() {
        Some(conda) => conda_install(&conda, prefix, &[tool.package.to_owned()]),
        None => bail!("{} is not on PATH, and nor is micromamba, mamba or conda", tool.program),
    })?;
    Ok(bin.join(tool.program))
}

/// A Python that has the official Kubernetes client: from conda-forge, else by pip in a venv.
pub fn python_with_client() -> Result<PathBuf> {
    let bin = cached("python-kubernetes", |prefix| match conda() {
        Some(conda) => conda_install(&conda, prefix, &["python-kubernetes".to_owned()]),
        None => {
            run_aloud(keeper::command("python3")?.args(["-m", "venv"]).arg(prefix))?;
            run_aloud(keeper::command(prefix.join("bin/pip"))?.args(["install", "kubernetes"]))
        }
    })?;
    Ok(bin.join("python"))
}

/// Prometheus's server.
pub fn prometheus() -> Result<PathBuf> {
    of_prometheus("prometheus")
}

/// Prometheus's rule checker.
pub fn promtool() -> Result<PathBuf> {
    of_prometheus("promtool")
}

/// One of Prometheus's programs: from `PATH`, else out of the system's package, since conda-forge
/// has none. Unpacking it needs no root and starts no server.
fn of_prometheus(program: &str) -> Result<PathBuf> {
    // Older systems have both programs in the package `prometheus`.
    const UNPACK: &str = "{ apt-get download $0 || apt-get download prometheus; } \
        && dpkg-deb --extract ./*.deb . && mv usr/bin bin";
    if let Some(path) = on_path(program) {
        return Ok(path);
    }
    let bin = cached(program, |prefix| {
        ensure!(on_path("apt-get").is_some(), "{program} is not on PATH, and nor is apt-get");
        fs::create_dir(prefix)?;
        run_aloud(keeper::command("sh")?.current_dir(prefix).args(["-c", UNPACK, program]))
    })?;
    Ok(bin.join(program))
}

/// The folder that has etcd, the control plane's programs and kubectl.
///
/// It is `CHANDLER_KUBE_BIN` if that is set. Otherwise version `CHANDLER_KUBE_VERSION` is installed
/// in the cache, from conda-forge if a conda client is on `PATH`, else from the projects' releases.
pub fn kubernetes() -> Result<PathBuf> {
    if let Some(folder) = variable("CHANDLER_KUBE_BIN") {
        for name in SERVER_AND_CLIENT.into_iter().chain(["etcd"]) {
            let found = Path::new(&folder).join(name).is_file();
            ensure!(found, "CHANDLER_KUBE_BIN is {folder}, which has no {name}");
        }
        return Ok(std::path::absolute(folder)?);
    }
    let version = variable("CHANDLER_KUBE_VERSION");
    let version = version.as_deref().unwrap_or(DEFAULT_KUBE_VERSION).trim_start_matches('v');
    let numbers: Result<Vec<u32>, _> = version.split('.').map(str::parse).collect();
    ensure!(
        matches!(numbers.as_deref(), Ok([1, _] | [1, _, _])),
        "CHANDLER_KUBE_VERSION is {version:?}; write it like 1.34 or 1.34.3"
    );
    cached(&format!("kubernetes-{version}"), |prefix| match conda() {
        Some(conda) => {
            let [server, client] =
                ["server", "client"].map(|half| format!("kubernetes-{half}={version}"));
            conda_install(&conda, prefix, &[server, client, "etcd".to_owned()])
        }
        None => download::Releases::official().install(version, &prefix.join("bin")),
    })
}

/// The `bin` folder of the cache entry `name`, which `install` fills once for all processes.
pub fn cached(name: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = cache_folder()?;
    fs::create_dir_all(&cache).with_context(|| format!("cannot make {}", cache.display()))?;
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    let prefix = cache.join(name);
    let marker = prefix.join(".complete");
    if !marker.exists() {
        if prefix.exists() {
            fs::remove_dir_all(&prefix)?;
        }
        progress(&format!("Installing {name} in {}", prefix.display()));
        install(&prefix).with_context(|| format!("cannot install {name}"))?;
        fs::write(marker, "")?;
    }
    Ok(prefix.join("bin"))
}

fn cache_folder() -> Result<PathBuf> {
    let base = variable("XDG_CACHE_HOME").map(PathBuf::from);
    let base = base.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.context("neither XDG_CACHE_HOME nor HOME is set")?.join("chandler"))
}

fn conda() -> Option<PathBuf> {
    ["micromamba", "mamba", "conda"].into_iter().find_map(on_path)
}

fn conda_install(conda: &Path, prefix: &Path, packages: &[String]) -> Result<()> {
    let mut command = keeper::command(conda)?;
    command.args(["create", "--yes", "--override-channels", "--channel", "conda-forge"]);
    run_aloud(command.arg("--prefix").arg(prefix).args(packages))
}

fn run_aloud(command: &mut Command) -> Result<()> {
    let status = command.stdout(std::io::stderr()).status();
    let status = status.with_context(|| format!("cannot run {command:?}"))?;
    ensure!(status.success(), "{command:?} failed ({status})");
    Ok(())
}

/// Unlike `eprintln!`, this is not captured by the test harness.
fn progress(line: &str) {
    writeln!(std::io::stderr(), "{line}").ok();
}

fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(name)).find(|path| path.is_file())
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
