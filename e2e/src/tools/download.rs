//! The Kubernetes and etcd projects' own release downloads, each checked against its SHA-256.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ring::digest::{SHA256, digest};

use super::{SERVER_AND_CLIENT, progress, run_aloud};
use crate::keeper;

const ETCD_VERSION: &str = "v3.6.4";

/// Where the releases are.
pub(super) struct Releases {
    kubernetes: String,
    etcd: String,
}

impl Releases {
    pub(super) fn official() -> Self {
        Self {
            kubernetes: "https://dl.k8s.io/release".to_owned(),
            etcd: "https://github.com/etcd-io/etcd/releases/download".to_owned(),
        }
    }

    pub(super) fn install(&self, version: &str, bin: &Path) -> Result<()> {
        let arch = architecture()?;
        fs::create_dir_all(bin)?;
        self.install_kubernetes(version, arch, bin)?;
        self.install_etcd(arch, bin)
    }

    fn install_kubernetes(&self, version: &str, arch: &str, bin: &Path) -> Result<()> {
        let release = match version.split('.').count() {
            2 => fetch_text(&format!("{}/stable-{version}.txt", self.kubernetes))?,
            _ => format!("v{version}"),
        };
        for name in SERVER_AND_CLIENT {
            let url = format!("{}/{release}/bin/linux/{arch}/{name}", self.kubernetes);
            let path = bin.join(name);
            fetch_verified(&url, &fetch_text(&format!("{url}.sha256"))?, &path)?;
            fs::set_permissions(path, Permissions::from_mode(0o755))?;
        }
        Ok(())
    }

    fn install_etcd(&self, arch: &str, bin: &Path) -> Result<()> {
        let release = format!("{}/{ETCD_VERSION}", self.etcd);
        let folder = format!("etcd-{ETCD_VERSION}-linux-{arch}");
        let name = format!("{folder}.tar.gz");
        let sums = fetch_text(&format!("{release}/SHA256SUMS"))?;
        let sum = sums.lines().find_map(|line| line.strip_suffix(&name)?.split_whitespace().next());
        let sum = sum.with_context(|| format!("{release}/SHA256SUMS does not list {name}"))?;
        let archive = bin.join(&name);
        fetch_verified(&format!("{release}/{name}"), sum, &archive)?;
        let mut tar = keeper::command("tar")?;
        tar.current_dir(bin).args(["-xzf", &name, "--no-same-owner", "--strip-components=1"]);
        run_aloud(tar.arg(format!("{folder}/etcd")))?;
        Ok(fs::remove_file(archive)?)
    }
}

fn architecture() -> Result<&'static str> {
    match (std::env::consts::OS, std::env::consts::ARCH) {
        ("linux", "x86_64") => Ok("amd64"),
        ("linux", "aarch64") => Ok("arm64"),
        (os, arch) => bail!("there is no control plane to download for {os} on {arch}"),
    }
}

fn fetch(url: &str, path: &Path, verbosity: &str) -> Result<()> {
    let mut curl = keeper::command("curl")?;
    curl.args(["--fail", "--location", "--show-error", "--retry", "3", verbosity, url]);
    run_aloud(curl.arg("--output").arg(path))
}

fn fetch_text(url: &str) -> Result<String> {
    let folder = keeper::scratch("download-")?;
    let path = folder.path().join("text");
    fetch(url, &path, "--silent")?;
    Ok(fs::read_to_string(path)?.trim().to_owned())
}

fn fetch_verified(url: &str, expected: &str, path: &Path) -> Result<()> {
    progress(&format!("Downloading {url}"));
    fetch(url, path, "--progress-bar")?;
    let actual = sha256(&fs::read(path)?);
    ensure!(actual == expected, "{url} has the SHA-256 {actual}, but its release says {expected}");
    Ok(())
}

fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::path::PathBuf;

    use super::*;

    /// Lays out both projects' releases under `root`, and returns the folder of Kubernetes's files.
    fn publish(root: &Path) -> PathBuf {
        let arch = architecture().unwrap();
        let programs = root.join(format!("v1.34.9/bin/linux/{arch}"));
        fs::create_dir_all(&programs).unwrap();
        fs::write(root.join("stable-1.34.txt"), "v1.34.9\n").unwrap();
        for name in SERVER_AND_CLIENT {
            fs::write(programs.join(name), name).unwrap();
            fs::write(programs.join(format!("{name}.sha256")), sha256(name.as_bytes())).unwrap();
        }
        let etcd = format!("etcd-{ETCD_VERSION}-linux-{arch}");
        let script = format!(
            "mkdir -p {ETCD_VERSION}/{etcd} && cd {ETCD_VERSION} && printf etcd > {etcd}/etcd \
             && tar -czf {etcd}.tar.gz {etcd} && sha256sum {etcd}/etcd {etcd}.tar.gz > SHA256SUMS"
        );
        run_aloud(keeper::command("sh").unwrap().current_dir(root).args(["-c", &script])).unwrap();
        programs
    }

    fn serve(root: &Path) -> Releases {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let root = root.to_owned();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let body = fs::read(root.join(&head[0].split(' ').nth(1).unwrap()[1..])).unwrap();
                write!(stream, "HTTP/1.0 200 OK\r\n\r\n").unwrap();
                stream.write_all(&body).unwrap();
            }
        });
        Releases { kubernetes: url.clone(), etcd: url }
    }

    #[test]
    fn a_minor_version_installs_its_latest_patch_and_etcd() {
        let root = keeper::scratch("releases-").unwrap();
        publish(root.path());
        let bin = root.path().join("installed");
        serve(root.path()).install("1.34", &bin).unwrap();
        for name in SERVER_AND_CLIENT.into_iter().chain(["etcd"]) {
            assert_eq!(fs::read_to_string(bin.join(name)).unwrap(), name);
        }
        assert_eq!(fs::metadata(bin.join("kubectl")).unwrap().permissions().mode() & 0o111, 0o111);
    }

    #[test]
    fn a_download_that_does_not_match_its_checksum_is_refused() {
        let root = keeper::scratch("releases-").unwrap();
        fs::write(publish(root.path()).join("kube-scheduler"), "damaged").unwrap();
        let error = serve(root.path()).install("1.34.9", &root.path().join("bin")).unwrap_err();
        assert!(error.to_string().contains("kube-scheduler has the SHA-256"), "{error}");
    }
}
