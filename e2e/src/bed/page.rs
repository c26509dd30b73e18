//! Runs the client tools as a user would.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::Bed;
use crate::keeper;
use crate::process::{Process, built, free_port};

/// A running `chandler ui`. It ends when dropped.
pub struct Page {
    /// Its process.
    pub process: Process,
    /// The address that it printed.
    pub url: String,
    /// The port in that address.
    pub port: u16,
}

impl Bed {
    /// The `chandler` binary, with nothing in its environment but a home and this kubeconfig.
    pub fn tool(&self, kubeconfig: &Path) -> Result<Command> {
        let mut command = keeper::command(built("chandler")?)?;
        command.env_clear().env("HOME", &self.dir).env("KUBECONFIG", kubeconfig);
        Ok(command)
    }

    /// Starts `chandler ui` on this bed's API group.
    pub async fn page(&self, kubeconfig: &Path) -> Result<Page> {
        let mut command = self.tool(kubeconfig)?;
        command.args(["ui", "--api-group", &self.api_group]);
        self.page_from(command).await
    }

    /// Starts a `chandler ui` that `command` runs, on a free port.
    pub async fn page_from(&self, mut command: Command) -> Result<Page> {
        let port = free_port()?;
        command.arg(format!("--port={port}"));
        let process = Process::spawn(command, &self.dir.join(format!("ui-{port}.log")))?;
        process.logged("/\n").await?;
        let url = process.log().lines().next().context("there is no address")?.to_owned();
        Ok(Page { process, url, port })
    }
}
