//! The metrics of pools. Each round replaces them whole, so a scrape never sees half of one.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use smol_str::SmolStr;

use super::MetricLabels;
use crate::model::capacity::pools::Pools;
use crate::model::capacity::pools::forecast::HORIZON;

#[derive(Clone, Debug, Default)]
pub struct PoolMetrics(Arc<Mutex<Arc<Figures>>>);

#[derive(Debug, Default)]
struct Figures {
    classes: BTreeMap<SmolStr, Worst>,
    /// The fullest pools, each with what is free and what is used.
    pools: Vec<(MetricLabels, i64, i64)>,
    lost_segments: usize,
}

/// The worst figures among a class's pools.
#[derive(Debug)]
struct Worst {
    free: i64,
    fullness: f64,
    full_time: Timestamp,
}

impl PoolMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register_collector(Box::new(metrics.clone()));
        metrics
    }

    pub fn clear(&self) {
        *self.0.lock() = Arc::default();
    }

    /// Up to `limit` pools get series of their own.
    pub fn show(&self, pools: &Pools, limit: u16) {
        let lost = pools.vacancies.terms().filter(|term| pools.vacancies.is_lost(term));
        let mut figures = Figures { lost_segments: lost.count(), ..Figures::default() };
        let mut ranked = Vec::new();
        for (labels, pool) in pools.iter() {
            let Some(free) = pool.free else { continue };
            let fullness = pool.fullness().unwrap_or(0.0);
            let full_time = pool.full_time.unwrap_or(Timestamp::MAX);
            for class in &pool.classes {
                let first = Worst { free, fullness, full_time };
                let worst = figures.classes.entry(class.clone()).or_insert(first);
                worst.free = worst.free.min(free);
                worst.fullness = worst.fullness.max(fullness);
                worst.full_time = worst.full_time.min(full_time);
            }
            if limit > 0 {
                ranked.push((fullness, labels, pool, free));
            }
        }
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        for (_, labels, pool, free) in ranked.into_iter().take(limit.into()) {
            // A per-node instance has its labels from the driver, and nothing has checked them.
            let segment = labels.to_string().replace(['"', '\\', '\n'], "_");
            let labels = vec![("pool", pool.name.clone()), ("segment", segment)];
            figures.pools.push((labels, free, pool.used));
        }
        *self.0.lock() = Arc::new(figures);
    }
}

impl Collector for PoolMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (figures, now) = (self.0.lock().clone(), crate::base::clock::now().as_second());
        let by_class = |value: &dyn Fn(&Worst) -> f64| -> Vec<(MetricLabels, f64)> {
            let classes = figures.classes.iter();
            classes
                .map(|(class, worst)| (vec![("class", class.to_string())], value(worst)))
                .collect()
        };
        let pools = || figures.pools.iter().cloned();
        let families = [
            (
                "chandler_pool_least_free_bytes",
                "The least that is free in one pool of a class.",
                by_class(&|worst| worst.free as f64),
            ),
            (
                "chandler_pool_fullest_ratio",
                "Used as a share of used plus free, in the fullest pool of a class.",
                by_class(&|worst| worst.fullness),
            ),
            (
                "chandler_pool_soonest_full_seconds",
                "The time until the first pool of a class is full; a year if none is filling.",
                by_class(&|worst| (worst.full_time.as_second() - now).clamp(0, HORIZON) as f64),
            ),
            (
                "chandler_pool_free_bytes",
                "Reported less reserved, in each of the fullest pools.",
                pools().map(|(labels, free, _)| (labels, free as f64)).collect(),
            ),
            (
                "chandler_pool_used_bytes",
                "The summed capacity of the PVs in each of the fullest pools.",
                pools().map(|(labels, _, used)| (labels, used as f64)).collect(),
            ),
        ];
        for (name, help, series) in families.into_iter().filter(|family| !family.2.is_empty()) {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (labels, value) in series {
                family.encode_family(&labels)?.encode_gauge(&value)?;
            }
        }
        let help = "Segments that have volumes and no node.";
        encoder
            .encode_descriptor("chandler_lost_segments", help, None, MetricType::Gauge)?
            .encode_gauge(&(figures.lost_segments as i64))
    }
}
