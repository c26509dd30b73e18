//! Child processes that log to a file and end when they are dropped.

use std::fs::File;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::process::Pid;
pub use rustix::process::Signal;

use crate::keeper;
use crate::wait::{eventually, wait};

/// A running program. Its output is appended to a log, across restarts too.
pub struct Process {
    command: Mutex<Command>,
    child: Mutex<Child>,
    log: PathBuf,
}

impl Process {
    /// Starts `command`.
    pub fn spawn(mut command: Command, log: &Path) -> Result<Self> {
        let file = File::options().create(true).append(true).open(log)?;
        keeper::adopt(&mut command)?;
        command.stdout(file.try_clone()?).stderr(file);
        let child = start(&mut command)?;
        Ok(Self { command: Mutex::new(command), child: Mutex::new(child), log: log.to_owned() })
    }

    /// The process ID.
    pub fn pid(&self) -> u32 {
        self.child.lock().id()
    }

    /// Sends a signal. It is an error if the process has ended.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        let mut child = self.child.lock();
        ensure!(child.try_wait()?.is_none(), "{} has already ended", self.name());
        Ok(rustix::process::kill_process(Pid::from_child(&child), signal)?)
    }

    /// Ends the process with SIGKILL, if it still runs, and reaps it.
    pub fn kill(&self) {
        let mut child = self.child.lock();
        if child.kill().is_ok() {
            child.wait().ok();
        }
    }

    /// Sends SIGTERM and waits for the exit.
    pub async fn stop(&self) -> Result<ExitStatus> {
        self.signal(Signal::TERM)?;
        self.exited().await
    }

    /// Kills the process if it still runs, and starts the same command again.
    pub async fn restart(&self) -> Result<()> {
        self.kill();
        *self.child.lock() = start(&mut self.command.lock())?;
        Ok(())
    }

    /// How the process ended, or `None` while it runs.
    pub fn status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().ok().flatten()
    }

    /// Fails, with the end of the log, if the process has ended.
    pub fn ensure_running(&self) -> Result<()> {
        match self.status() {
            None => Ok(()),
            Some(status) => {
                anyhow::bail!("{} ended ({status}):\n{}", self.name(), tail(&self.log(), 10))
            }
        }
    }

    /// Waits for the process to end by itself.
    pub async fn exited(&self) -> Result<ExitStatus> {
        let what = format!("{} to exit", self.name());
        eventually(&what, async || self.status().context("it still runs")).await
    }

    /// Waits for `check` to succeed, but gives up at once if the process ends.
    pub async fn until(
        &self,
        what: &str,
        mut check: impl AsyncFnMut() -> Result<()>,
    ) -> Result<()> {
        let what = format!("{} {what}", self.name());
        eventually(&what, async || match check().await {
            Ok(()) => Ok(Ok(())),
            Err(_) if self.status().is_some() => Ok(self.ensure_running()),
            Err(error) => Err(error),
        })
        .await?
    }

    /// Everything written so far.
    pub fn log(&self) -> String {
        read_lossy(&self.log)
    }

    /// Waits for `text` to appear in the log.
    pub async fn logged(&self, text: &str) -> Result<()> {
        let what = format!("{} to log {text:?}", self.name());
        wait(&what, async || Ok(self.log().contains(text))).await
    }

    fn name(&self) -> String {
        self.log.file_stem().unwrap_or_default().display().to_string()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

fn start(command: &mut Command) -> Result<Child> {
    command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))
}

/// Runs a command to its end and returns its standard output. A failure carries all its output.
pub async fn output(command: Command) -> Result<String> {
    let shown = format!("{command:?}");
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await;
    let output = output.with_context(|| format!("cannot run {shown}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{shown} failed ({}):\n{stdout}{stderr}", output.status);
    Ok(stdout)
}

/// A binary of this workspace, from the Cargo profile that built the running program.
pub fn built(name: &str) -> Result<PathBuf> {
    let runner = std::env::current_exe()?;
    let found = runner.ancestors().skip(1).take(2).map(|dir| dir.join(name)).find(|p| p.is_file());
    found.with_context(|| format!("{name} is not built: run `cargo build --workspace`"))
}

/// A loopback port that nothing listens on, and that this process has not been given lately.
///
/// It lies below the kernel's ephemeral range, so no outgoing connection takes it before its
/// server has started, or while that server restarts.
pub fn free_port() -> Result<u16> {
    const FIRST: u32 = 12_000;
    const COUNT: u32 = 20_000;
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..COUNT).into());
    (0..COUNT)
        .filter_map(|_| u16::try_from(FIRST + NEXT.fetch_add(1, Ordering::Relaxed) % COUNT).ok())
        .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .context("no loopback port is free")
}

pub(crate) fn read_lossy(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

pub(crate) fn tail(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}
