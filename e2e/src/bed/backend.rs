//! Runs the test driver under a bed's name.

use std::ops::Deref;
use std::process::Command;

use anyhow::Result;

use super::Bed;
use crate::driver::{Config, Driver, GIB, Pool, Segment};
use crate::in_tree::{VSPHERE, ZONE_PREFIX};
use crate::process::{Process, built};

/// A running test driver. It derefs to its [`Driver`] handle, and is killed when dropped.
#[must_use = "dropping the driver kills it"]
pub struct RunningDriver {
    /// The driver's process.
    pub process: Process,
    /// What it was started with.
    pub config: Config,
    handle: Driver,
}

impl Deref for RunningDriver {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        &self.handle
    }
}

impl RunningDriver {
    /// Kills the driver if it runs, starts it again and waits until it listens.
    pub async fn restart(&self) -> Result<()> {
        self.process.restart().await?;
        self.ready().await
    }
}

impl Bed {
    /// The segment of one of this bed's zones.
    pub fn zone(&self, zone: &str) -> Segment {
        [(self.topology_key.clone(), self.zone_name(zone))].into()
    }

    pub(super) fn zone_name(&self, short: &str) -> String {
        format!("{}{short}", self.plugin.map_or("", |_| ZONE_PREFIX))
    }

    /// Starts the test driver on the bed's socket, with 100Gi in each of the zones a, b and c.
    pub async fn driver(&self) -> Result<RunningDriver> {
        self.driver_with(|_| {}).await
    }

    /// The same, after `change` has edited those settings.
    pub async fn driver_with(&self, change: impl FnOnce(&mut Config)) -> Result<RunningDriver> {
        let mut config = Config::new(&self.dir);
        config.name.clone_from(&self.driver_name);
        config.pools = ["a", "b", "c"].map(|zone| Pool::new(self.zone(zone), 100 * GIB)).into();
        if let Some(plugin) = self.plugin {
            plugin.handle.clone_into(&mut config.handle);
            if plugin.name == VSPHERE.name {
                config
                    .volume_context
                    .insert("initialvolumefilepath".into(), "[store] {id}.vmdk".into());
            }
        }
        change(&mut config);
        std::fs::create_dir_all(&config.dir)?;
        let file = config.dir.join(format!("driver-{}.json", config.control));
        std::fs::write(&file, serde_json::to_vec(&config)?)?;
        let mut command = Command::new(built("test-driver")?);
        command.arg("--config").arg(&file);
        let process = Process::spawn(command, &file.with_extension("log"))?;
        let handle = Driver::new(&config);
        handle.ready().await?;
        Ok(RunningDriver { process, config, handle })
    }
}
