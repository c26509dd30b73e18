//! Runs what an operator runs: Helm, Kustomize and `chandler check`, on the files in `deploy/`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::bed::Bed;
use crate::kind::CONFIG_MAP;
use crate::object::Object;
use crate::process::{built, output};
use crate::{keeper, tools};

/// A path below `deploy/`.
pub fn path(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy").join(relative)
}

/// A program that knows the bed's cluster and nothing of the user's.
fn command(bed: &Bed, program: PathBuf) -> Result<Command> {
    let mut command = keeper::command(program)?;
    command.env_clear().env("HOME", &bed.dir).env("KUBECONFIG", &bed.cluster.kubeconfig);
    Ok(command)
}

/// One release of the chart.
pub struct Helm<'a> {
    bed: &'a Bed,
    release: &'a str,
    namespace: &'a str,
}

impl<'a> Helm<'a> {
    /// Names the release. Nothing is run.
    pub fn new(bed: &'a Bed, release: &'a str, namespace: &'a str) -> Self {
        Self { bed, release, namespace }
    }

    /// Runs `helm` in the release's namespace.
    pub async fn run(&self, args: &[&str]) -> Result<String> {
        let mut command = command(self.bed, tools::program(&tools::HELM)?)?;
        command.args(["--namespace", self.namespace]).args(args);
        output(command).await
    }

    /// Installs or upgrades the release.
    pub async fn install(&self, values: &Value, flags: &[&str]) -> Result<String> {
        self.with_chart(&[&["upgrade", "--install"], flags].concat(), values).await
    }

    /// The release's objects, as YAML.
    pub async fn template(&self, values: &Value) -> Result<String> {
        self.with_chart(&["template", "--kube-version=1.30.0"], values).await
    }

    async fn with_chart(&self, args: &[&str], values: &Value) -> Result<String> {
        let file = self.bed.dir.join(format!("{}-values.json", self.release));
        fs::write(&file, values.to_string())?;
        let (chart, file) = (path("helm/chandler"), file.display().to_string());
        let rest = [self.release, &chart.display().to_string(), "--values", &file];
        self.run(&[args, &rest].concat()).await
    }
}

/// Runs `chandler check` in the bed's namespace. A problem is an error that carries the report.
pub async fn check(bed: &Bed, args: &[&str]) -> Result<String> {
    let mut command = command(bed, built("chandler")?)?;
    command.args(["check", "--namespace", &bed.namespace]).args(args);
    output(command).await
}

/// Builds a driver's `manifests` with a patch from `chandler check`, and the form of Chandler's
/// component that the patch's first line names.
pub async fn kustomize(bed: &Bed, manifests: &str, patch: &str, account: &str) -> Result<String> {
    let folder = keeper::scratch("kustomize-")?;
    let dir = folder.path();
    let form = patch.lines().next().and_then(|line| line.split_once("deploy/kustomize"));
    let form = form.context("the patch names no component")?.1.trim_end_matches('.');
    let settings = CONFIG_MAP.named("chandler-settings").with(json!({
        "metadata": {"annotations": {"config.kubernetes.io/local-config": "true"}},
        "data": {
            "namespace": bed.namespace,
            "serviceAccount": account,
            "apiService": "chandler",
            "apiGroup": bed.api_group,
            "driver": bed.driver_name,
        },
    }));
    let kustomization = json!({
        "resources": ["driver.yaml", "settings.yaml"],
        "components": [format!("component{form}")],
        "patches": [{"path": "patch.yaml"}],
    });
    std::os::unix::fs::symlink(path("kustomize"), dir.join("component"))?;
    fs::write(dir.join("driver.yaml"), manifests)?;
    fs::write(dir.join("settings.yaml"), settings.to_string())?;
    fs::write(dir.join("patch.yaml"), patch)?;
    fs::write(dir.join("kustomization.yaml"), kustomization.to_string())?;
    bed.kubectl(["kustomize".as_ref(), dir.as_os_str()]).await
}
