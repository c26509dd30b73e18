//! The namespaces that keep the node apart from the machine.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use chandler_e2e::prelude::*;
use chandler_e2e::{keeper, process};
use rustix::mount::{self, MountFlags, MountPropagationFlags};

pub const BRIDGE: &str = "pods0";
pub const POD_RANGE: &str = "10.88.0.0/24";
pub const NODE_IP: &str = "10.88.0.1";
pub const SERVICE_RANGE: &str = "10.96.0.0/24";
/// The address of the `kubernetes` Service.
pub const API_IP: &str = "10.96.0.1";

/// Folders that containerd, the kubelet and the CNI plugins write to whatever they are told.
const PRIVATE_FOLDERS: [&str; 6] =
    ["/run", "/dev/shm", "/var/log", "/var/lib/kubelet", "/var/lib/cni", "/var/lib/containerd"];

/// The kubelet sets these for the whole machine unless they already read so.
const TUNABLES: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

/// Runs this command again, inside new namespaces.
pub async fn run_again() -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "the node test must run as root");
    let mut command = keeper::command("unshare")?;
    command.args(["--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]);
    command.arg(env::current_exe()?).args(env::args_os().skip(1)).arg("--isolated");
    command.env("TMPDIR", "/run");
    let before = container_cgroups();
    let status = tokio::process::Command::from(command).status().await;
    // No namespace takes these with it. The kernel refuses to remove one that is in use.
    for cgroup in container_cgroups().difference(&before) {
        fs::remove_dir(cgroup).ok();
    }
    ensure!(status.context("cannot run unshare")?.success(), "the node test failed");
    Ok(())
}

/// The cgroups of containerd's pods, in the one hierarchy of cgroup v2 or in each of v1.
fn container_cgroups() -> BTreeSet<PathBuf> {
    let children = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten().map(|e| e.path());
    let root = Path::new("/sys/fs/cgroup");
    children(root).chain([root.to_owned()]).flat_map(|dir| children(&dir.join("k8s.io"))).collect()
}

/// Gives the new namespaces their folders and their network.
pub async fn furnish() -> Result<()> {
    ensure!(std::process::id() == 1, "--isolated is only for the run's own use");
    for folder in PRIVATE_FOLDERS {
        fs::create_dir_all(folder)?;
        mount::mount("tmpfs", folder, "tmpfs", MountFlags::empty(), None)?;
    }
    for (name, value) in TUNABLES {
        let (real, stand_in) =
            (format!("/proc/sys/{name}"), format!("/run/{}", name.replace('/', ".")));
        if fs::exists(&real)? {
            fs::write(&stand_in, value)?;
            mount::mount_bind(stand_in, real)?;
        }
    }
    // unshare has cut the ties to the machine's mounts, so this shares them only with the pods.
    mount::mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?;
    for line in [
        "link set lo up".to_owned(),
        // Without an address of its own a bridge changes it as pods come and go.
        format!("link add {BRIDGE} address 02:00:00:00:00:01 type bridge"),
        format!("address add {NODE_IP}/24 dev {BRIDGE}"),
        format!("address add {API_IP}/32 dev lo"),
        format!("link set {BRIDGE} up"),
    ] {
        let mut command = keeper::command("ip")?;
        command.args(line.split(' '));
        process::output(command).await?;
    }
    Ok(())
}
