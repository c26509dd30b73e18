//! The `process_*` metrics of Prometheus' Go client, read from `/proc` at each scrape.

use std::{fmt, fs};

use k8s_openapi::jiff::Timestamp;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use prometheus_client::{encoding::EncodeMetric, metrics::counter::ConstCounter};
use rustix::param::{clock_ticks_per_second, page_size};
use rustix::process::{Resource, getrlimit};

/// Adds the process's own metrics, and its version.
pub fn register(registry: &mut Registry) {
    registry.register_collector(Box::new(Process { started: Timestamp::now() }));
    let version = ("version".into(), env!("CARGO_PKG_VERSION").into());
    let help = "Always 1; the label holds Chandler's version";
    registry.sub_registry_with_label(version).register(
        "chandler_build_info",
        help,
        ConstGauge::new(1),
    );
}

#[derive(Debug)]
struct Process {
    started: Timestamp,
}

impl Collector for Process {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let stat = fs::read_to_string("/proc/self/stat").unwrap_or_default();
        let field = |number| stat_field(&stat, number);
        if let Some((user, system)) = field(14).zip(field(15)) {
            let seconds = (user + system) as f64 / clock_ticks_per_second() as f64;
            let (name, help) = ("process_cpu_seconds", "User and system CPU time spent.");
            let metric = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            ConstCounter::new(seconds).encode(metric)?;
        }
        let resident = field(24).map(|pages| pages * page_size() as u64);
        let open = fs::read_dir("/proc/self/fd").ok().map(|files| files.count() as u64);
        let started = u64::try_from(self.started.as_second()).ok();
        let gauges = [
            ("process_resident_memory_bytes", "Resident memory.", resident),
            ("process_virtual_memory_bytes", "Virtual memory.", field(23)),
            ("process_open_fds", "Open file descriptors.", open),
            ("process_max_fds", "The limit on them.", getrlimit(Resource::Nofile).current),
            ("process_start_time_seconds", "When the process started, in Unix time.", started),
        ];
        for (name, help, value) in gauges {
            if let Some(value) = value {
                let metric = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
                ConstGauge::new(value as f64).encode(metric)?;
            }
        }
        Ok(())
    }
}

/// A field by its number in proc_pid_stat(5). The second, the name, may hold spaces.
fn stat_field(stat: &str, number: usize) -> Option<u64> {
    stat.rsplit_once(')')?.1.split_whitespace().nth(number - 3)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stat_fields_are_found_after_a_process_name_with_spaces_and_brackets() {
        assert_eq!(stat_field("7 (a) b) S 1 42", 5), Some(42));
    }
}
