//! Saves etcd and puts it back, as an administrator does after a disaster.

use std::fs;
use std::path::Path;

use anyhow::Result;
use tempfile::TempDir;

use super::Cluster;
use crate::keeper;
use crate::process::{Signal, output};

/// A copy of etcd's data. Dropping it removes its files.
pub struct EtcdSnapshot(TempDir);

impl Cluster {
    /// Copies etcd's data. Requests wait meanwhile, and no connection is lost.
    pub async fn save_etcd(&self) -> Result<EtcdSnapshot> {
        let snapshot = EtcdSnapshot(keeper::memory_scratch("snapshot-")?);
        self.etcd.signal(Signal::STOP)?;
        let copied = copy_data(self.etcd_data.path(), snapshot.0.path()).await;
        self.etcd.signal(Signal::CONT)?;
        copied.map(|()| snapshot)
    }

    /// Stops the control plane, puts the data back and starts all of it again. The revision goes
    /// back too. Only for a private cluster.
    pub async fn restore_etcd(&self, snapshot: &EtcdSnapshot) -> Result<()> {
        for process in [&self.scheduler, &self.controller_manager, &self.api_server, &self.etcd] {
            process.kill();
        }
        fs::remove_dir_all(self.etcd_data.path().join("member"))?;
        copy_data(snapshot.0.path(), self.etcd_data.path()).await?;
        self.etcd.restart().await?;
        self.restart_api_server().await?;
        self.controller_manager.restart().await?;
        self.scheduler.restart().await
    }
}

async fn copy_data(from: &Path, to: &Path) -> Result<()> {
    let mut command = keeper::command("cp")?;
    // The write-ahead log is mostly empty space.
    command.args(["-a", "--sparse=always"]).arg(from.join("member")).arg(to);
    output(command).await.map(drop)
}
