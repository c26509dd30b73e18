//! The node's images. They are written here and imported, so no registry is needed.

use std::path::{Path, PathBuf};

use chandler_deploy::{Layer, chandler_images};
use chandler_e2e::prelude::*;
use chandler_e2e::{keeper, process};

use super::kubelet::CONTAINERD_SOCKET;

pub const REPOSITORY: &str = "localhost/chandler";
pub const TAG: &str = "test";
pub const DRIVER: &str = "localhost/test-driver:test";
pub const SANDBOX: &str = "localhost/busybox:test";
/// Exits at once, whatever its arguments.
pub const BROKEN: &str = "localhost/broken:test";

pub fn go_sidecar(sidecar: Sidecar) -> String {
    format!("localhost/{}:go", sidecar.program())
}

pub fn chandler_as(sidecar: Sidecar) -> String {
    format!("{REPOSITORY}{}:{TAG}", sidecar.program().trim_start_matches("csi"))
}

pub async fn load(bed: &Bed, go_sidecars: Option<&Path>) -> Result<()> {
    let folder = keeper::scratch("images-")?;
    let ours = chandler_images(&process::built("chandler")?, REPOSITORY, TAG, folder.path())?;
    let mut archives: Vec<PathBuf> = ours.into_iter().map(|(_, archive)| archive).collect();
    let mut add = |image: &str, program: &Path, name: &str, entrypoint: &[&str]| {
        let archive = folder.path().join(format!("{}.tar", archives.len()));
        Layer::new(program, name, &[])?.write_image(image, entrypoint, &archive)?;
        archives.push(archive);
        anyhow::Ok(())
    };
    let busybox = Path::new("/bin/busybox");
    add(SANDBOX, busybox, "busybox", &["/busybox", "sleep", "86400"])?;
    add(BROKEN, busybox, "busybox", &["/busybox", "false"])?;
    add(DRIVER, &process::built("test-driver")?, "driver", &["/driver"])?;
    if let Some(programs) = go_sidecars {
        for sidecar in Sidecar::ALL {
            let program = crate::prebuilt(programs, sidecar.program())?;
            add(&go_sidecar(sidecar), &program, "sidecar", &["/sidecar"])?;
        }
    }
    for archive in archives {
        let mut command = keeper::command("ctr")?;
        command.current_dir(&bed.dir).args(["--address", CONTAINERD_SOCKET]);
        command.args(["--namespace", "k8s.io", "images", "import"]).arg(archive);
        process::output(command).await?;
    }
    Ok(())
}
