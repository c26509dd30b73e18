//! Makes sure that no process and no scratch file outlives this process, however it ends.
//!
//! Every child joins one process group. A shell outside that group, and outside the terminal's,
//! waits on a pipe that only this process holds. The kernel closes the pipe even after SIGKILL,
//! and the shell then kills the group and removes the scratch folders.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};
use tempfile::TempDir;

/// The second removal is for files that a process wrote as it died.
const SWEEP: &str = r#"read -r _; kill -s KILL -- "-$0"; rm -rf "$@" || { sleep 1; rm -rf "$@"; }"#;

/// Containers often get a tmpfs too small for etcd's write-ahead log.
const MIN_TMPFS_BYTES: u64 = 2 << 30;

static KEEPER: LazyLock<Result<Keeper>> = LazyLock::new(Keeper::start);

struct Keeper {
    /// An idle process that keeps the group in being while it has no other member.
    anchor: Child,
    _sweeper: Child,
    disk: PathBuf,
    memory: PathBuf,
}

impl Keeper {
    fn start() -> Result<Self> {
        let scratch =
            |parent: &Path| TempDir::with_prefix_in("chandler-", parent).map(TempDir::keep);
        let disk = scratch(&std::env::temp_dir())?;
        let memory = roomy_tmpfs().and_then(|tmpfs| scratch(tmpfs).ok());
        let memory = memory.unwrap_or_else(|| disk.clone());
        let anchor = detach(&mut Command::new("cat"))?;
        let group = anchor.id().to_string();
        let sweeper =
            detach(Command::new("sh").args(["-c", SWEEP, &group]).args([&disk, &memory]))?;
        Ok(Self { anchor, _sweeper: sweeper, disk, memory })
    }

    fn get() -> Result<&'static Self> {
        KEEPER.as_ref().map_err(|error| anyhow!("cannot start the process keeper: {error:#}"))
    }
}

fn detach(command: &mut Command) -> std::io::Result<Child> {
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    command.process_group(0).spawn()
}

fn roomy_tmpfs() -> Option<&'static Path> {
    let path = Path::new("/dev/shm");
    let stats = rustix::fs::statvfs(path).ok()?;
    (stats.f_bavail.saturating_mul(stats.f_frsize) >= MIN_TMPFS_BYTES).then_some(path)
}

/// A command whose process, with all that it forks, ends when this process does.
pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Result<Command> {
    let mut command = Command::new(program);
    adopt(&mut command)?;
    Ok(command)
}

pub(crate) fn adopt(command: &mut Command) -> Result<()> {
    command.process_group(Keeper::get()?.anchor.id().try_into()?).stdin(Stdio::null());
    Ok(())
}

/// A folder that goes when it is dropped, or when this process ends.
pub fn scratch(prefix: &str) -> Result<TempDir> {
    TempDir::with_prefix_in(prefix, &Keeper::get()?.disk).context("cannot make a scratch folder")
}

/// The same on a tmpfs, if there is one.
pub fn memory_scratch(prefix: &str) -> Result<TempDir> {
    TempDir::with_prefix_in(prefix, &Keeper::get()?.memory).context("cannot make a scratch folder")
}
