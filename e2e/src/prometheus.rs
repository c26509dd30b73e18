//! A real Prometheus on loopback, which scrapes one replica.

use std::fs;
use std::process::Command;
use std::time::UNIX_EPOCH;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::bed::{Bed, Replica, http_get};
use crate::object::Object;
use crate::process::{Process, free_port};
use crate::tools;

/// A running server. It is killed when dropped.
pub struct Prometheus {
    process: Process,
    port: u16,
}

impl Prometheus {
    /// Starts it, with the target labels that the chart's ServiceMonitor would give.
    pub async fn scraping(bed: &Bed, replica: &Replica) -> Result<Self> {
        let target = json!({
            "targets": [format!("127.0.0.1:{}", replica.http_port)],
            "labels": {"namespace": bed.namespace},
        });
        let job = json!({"job_name": "disk", "scrape_interval": "1s", "static_configs": [target]});
        fs::write(bed.dir.join("prometheus.yml"), json!({"scrape_configs": [job]}).to_string())?;
        let mut command = Command::new(tools::prometheus()?);
        let port = free_port()?;
        command.env_clear().current_dir(&bed.dir);
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=prometheus-data"]);
        command.arg(format!("--web.listen-address=127.0.0.1:{port}"));
        let this =
            Self { process: Process::spawn(command, &bed.dir.join("prometheus.log"))?, port };
        let answers = async || this.last_minute("up").await.map(drop);
        this.process.until("to answer", answers).await?;
        Ok(this)
    }

    /// The values that `label` has in the series that match.
    pub async fn label_values(&self, series: &str, label: &str) -> Result<Vec<String>> {
        let values = self.get(&format!("label/{label}/values?match[]={}", escape(series))).await?;
        Ok(serde_json::from_value(values)?)
    }

    /// The series that a graph of the last minute would show.
    pub async fn last_minute(&self, query: &str) -> Result<Vec<Value>> {
        let end = UNIX_EPOCH.elapsed()?.as_secs();
        let range = format!("start={}&end={end}&step=1", end - 60);
        let data = self.get(&format!("query_range?{range}&query={}", escape(query))).await?;
        Ok(data.items("/result").to_vec())
    }

    async fn get(&self, path: &str) -> Result<Value> {
        let (status, body) = http_get(self.port, &format!("/api/v1/{path}")).await?;
        ensure!(status == 200, "Prometheus answered {status}: {body}");
        Ok(serde_json::from_str::<Value>(&body)?["data"].take())
    }
}

fn escape(text: &str) -> String {
    text.bytes().map(|byte| format!("%{byte:02X}")).collect()
}
