//! The GitHub workflow, and the files that it publishes.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use chandler_e2e::prelude::*;
use chandler_e2e::{deploy, keeper, process};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const IMAGE: &str = "registry.example/team/chandler";
const URL: &str = "https://forge.example/team/chandler";
/// Each with its ELF machine type.
const ARCHITECTURES: [(&str, u8); 2] = [("amd64", 62), ("arm64", 183)];

async fn run(folder: &Path, program: impl Into<PathBuf>, args: &[&str]) -> Result<String> {
    let mut command = keeper::command(program.into())?;
    command.current_dir(folder).args(args);
    process::output(command).await
}

#[tokio::test]
async fn the_workflow_and_the_scripts_pass_their_linters() -> Result<()> {
    let root = deploy::path("..");
    let shellcheck = tools::program(&tools::SHELLCHECK)?;
    let flag = format!("-shellcheck={}", shellcheck.display());
    run(&root, tools::program(&tools::ACTIONLINT)?, &[&flag, ".github/workflows/ci.yaml"]).await?;
    run(&root, shellcheck, &["deploy/pack-release", "deploy/static-rustc"]).await.map(drop)
}

#[test]
fn the_workflow_and_the_dockerfile_use_the_projects_rust() -> Result<()> {
    let rust = env!("CARGO_PKG_RUST_VERSION");
    let workflow = fs::read_to_string(deploy::path("../.github/workflows/ci.yaml"))?;
    assert!(workflow.contains(&format!("RUSTUP_TOOLCHAIN: \"{rust}\"")));
    assert!(fs::read_to_string(deploy::path("Dockerfile"))?.contains(&format!(" rust:{rust} ")));
    Ok(())
}

/// The header of a program that has no segments, and so counts as static.
fn program(machine: u8) -> Vec<u8> {
    let mut program = b"\x7fELF\x02\x01".to_vec();
    program.resize(64, 0);
    program[18] = machine;
    program
}

/// Packs a release of stand-in binaries into `folder/release`.
async fn pack(folder: &Path, tag: &str) -> Result<String> {
    for (architecture, machine) in ARCHITECTURES {
        fs::create_dir(folder.join(architecture))?;
        fs::write(folder.join(architecture).join("chandler"), program(machine))?;
    }
    symlink(process::built("chandler-image")?, folder.join("chandler-image"))?;
    symlink(tools::program(&tools::HELM)?, folder.join("helm"))?;
    let mut command = keeper::command(deploy::path("pack-release"))?;
    command.env("PATH", format!("{}:{}", folder.display(), env::var("PATH")?));
    command.current_dir(folder).args([tag, IMAGE, URL, ".", "release"]);
    process::output(command).await
}

#[tokio::test]
async fn the_chart_and_the_krew_manifest_of_a_release_name_its_own_files() -> Result<()> {
    let folder = keeper::scratch("release-")?;
    let tag = format!("v{VERSION}");
    let said = pack(folder.path(), &tag).await?;
    for part in ["", "-provisioner", "-attacher", "-resizer", "-snapshotter"] {
        let line = format!("release/images/chandler{part}.tar\t{IMAGE}{part}:{VERSION}\n");
        assert!(said.contains(&line), "{said}");
    }

    let files = folder.path().join("release/files");
    let checked = run(&files, "sha256sum", &["--check", "SHA256SUMS"]).await?;
    assert_eq!(checked.lines().count(), fs::read_dir(&files)?.count() - 1);

    let chart = format!("chandler-{VERSION}.tgz");
    let args = ["template", "hub", &chart, "--kube-version=1.30.0", "--set=hub=true"];
    let hub = run(&files, tools::program(&tools::HELM)?, &args).await?;
    assert!(hub.contains(&format!("image: \"{IMAGE}:{VERSION}\"")), "{hub}");

    let manifest = fs::read_to_string(files.join("chandler.yaml"))?;
    assert!(!manifest.contains('@'), "{manifest}");
    let manifest: Value = serde_saphyr::from_str(&manifest)?;
    assert_eq!(manifest["spec"]["version"], tag);
    for (n, (architecture, machine)) in ARCHITECTURES.into_iter().enumerate() {
        let platform = &manifest["spec"]["platforms"][n];
        assert_eq!(
            platform["selector"]["matchLabels"],
            json!({"os": "linux", "arch": architecture})
        );
        let archive =
            platform.text("/uri").strip_prefix(&format!("{URL}/releases/download/{tag}/"));
        let archive = archive.context("the archive is not on the release's page")?;
        let sum = run(&files, "sha256sum", &[archive]).await?;
        assert_eq!(sum.split(' ').next(), Some(platform.text("/sha256")));
        run(&files, "tar", &["-xzf", archive, "LICENSE", platform.text("/bin")]).await?;
        assert_eq!(fs::read(files.join(platform.text("/bin")))?, program(machine));
    }
    Ok(())
}

#[tokio::test]
async fn a_tag_that_is_not_the_version_packs_nothing() -> Result<()> {
    let folder = keeper::scratch("release-")?;
    let error = pack(folder.path(), "v99.0.0").await.err().context("it was packed")?;
    assert!(error.to_string().contains("the tag is v99.0.0, but Cargo.toml has"), "{error}");
    assert!(!folder.path().join("release").exists());
    Ok(())
}
