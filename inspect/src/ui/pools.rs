//! The sections for pools: a page of bars, and a heat map of all if there are many.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use askama::Template;
use chandler_crds::text::sanitize;
use chandler_crds::{CSIStorageCapacity, PoolState, StoragePool, format_size};

use super::address::Pager;
use super::mirror::pool_key;
use super::page::{Scene, bytes, size};

const PAGE: usize = 6;
/// Up to this many pools are all shown as bars.
const FEW: usize = 12;
/// With more pools than this, a cell stands for several. That bounds the browser's work.
const MAX_CELLS: usize = 1000;

/// How full a pool is, from calm to urgent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Band {
    Unknown,
    Low,
    Half,
    High,
    Full,
}

impl Band {
    const ALL: [Self; 5] = [Self::Full, Self::High, Self::Half, Self::Low, Self::Unknown];

    fn of(pool: &StoragePool) -> Self {
        match pool.status.percent_full {
            None => Self::Unknown,
            Some(..50) => Self::Low,
            Some(50..75) => Self::Half,
            Some(75..90) => Self::High,
            Some(90..) => Self::Full,
        }
    }

    fn class(self) -> &'static str {
        match self {
            Self::Unknown => "none",
            Self::Low => "low",
            Self::Half => "half",
            Self::High => "high",
            Self::Full => "full",
        }
    }

    fn label(self) -> &'static str {
        match self {
            Self::Unknown => "no figure",
            Self::Low => "under 50%",
            Self::Half => "50–74%",
            Self::High => "75–89%",
            Self::Full => "90% or more",
        }
    }
}

#[derive(Template)]
#[template(path = "pools.html")]
pub struct Pools {
    pub total: usize,
    pub nearly_full: usize,
    pub excuse: Option<String>,
    bars: Vec<Bar>,
    pager: Pager,
    is_filtered: bool,
}

#[derive(Template)]
#[template(path = "heat_map.html")]
pub struct HeatMap {
    cells: Vec<Cell>,
    pools_per_cell: usize,
    legend: Vec<(Band, usize)>,
}

struct Cell {
    band: Band,
    title: String,
    link: String,
}

struct Bar {
    segment: String,
    classes: String,
    band: Band,
    percent: Option<u8>,
    used: String,
    free: String,
    reserved: Option<String>,
    /// In hundredths of the bar.
    used_width: i128,
    reserved_width: i128,
    trend: Option<Trend>,
    full_in: Option<String>,
    /// The state and its message, unless it is Fresh.
    fault: Option<(&'static str, String)>,
}

struct Trend {
    /// For a polyline of 60 by 20.
    points: String,
    change: i16,
}

pub fn sections(scene: &Scene<'_>) -> (Pools, HeatMap) {
    let Scene { mirror, address, .. } = *scene;
    let mut pools = Vec::from_iter(mirror.rows(|feeds| &feeds.pools).filter(|pool| {
        let mut classes = pool.spec.storage_class_names.iter();
        address.has_driver(&pool.spec.driver)
            && (address.class.is_empty() || classes.any(|class| address.has_class(class)))
    }));
    // Volumes that no node can reach are worse than any full pool.
    pools.sort_by_key(|pool| {
        Reverse((pool.status.state == PoolState::NoNode, pool.status.percent_full))
    });

    let is_many = pools.len() > FEW;
    let pager = Pager::new(
        address,
        "pools",
        |it| &mut it.pools,
        if is_many { PAGE } else { FEW },
        pools.len(),
    );
    let reservations = Vec::from_iter(mirror.rows(|feeds| &feeds.reservations));
    let section = Pools {
        total: pools.len(),
        nearly_full: pools.iter().filter(|pool| Band::of(pool) == Band::Full).count(),
        excuse: mirror.excuse(|feeds| &feeds.pools, "storagepools"),
        bars: pager.page(&pools).iter().map(|pool| Bar::of(pool, &reservations, scene)).collect(),
        pager,
        is_filtered: address.is_filtered(),
    };
    (section, HeatMap::of(if is_many { &pools } else { &[] }, scene))
}

impl HeatMap {
    fn of(pools: &[&StoragePool], scene: &Scene<'_>) -> Self {
        let pools_per_cell = pools.len().div_ceil(MAX_CELLS).max(1);
        let cell = |(place, pool): (usize, &&StoragePool)| Cell {
            band: Band::of(pool),
            title: match pool.status.percent_full {
                Some(percent) => format!("{}: {percent}%", segment(pool)),
                None => format!("{}: {}", segment(pool), pool.status.state.as_str()),
            },
            link: scene.address.link("pools", |next| next.pools = place),
        };
        let count = |band| (band, pools.iter().filter(|pool| Band::of(pool) == band).count());
        Self {
            cells: pools.iter().enumerate().step_by(pools_per_cell).map(cell).collect(),
            pools_per_cell,
            legend: Band::ALL.map(count).into_iter().filter(|&(_, count)| count > 0).collect(),
        }
    }
}

impl Bar {
    fn of(pool: &StoragePool, reservations: &[&CSIStorageCapacity], scene: &Scene<'_>) -> Self {
        let status = &pool.status;
        let reserved = reserved(pool, reservations);
        let [used, held, free] =
            [bytes(Some(&status.used)), reserved, bytes(status.free.as_ref())].map(i128::from);
        let share = |part: i128| {
            status.percent_full.and((part * 100).checked_div(used + held + free)).unwrap_or(0)
        };
        let samples = scene.mirror.trends.samples.get(&pool_key(pool));
        Self {
            segment: segment(pool),
            classes: sanitize(&pool.spec.storage_class_names.join(", "), 120),
            band: Band::of(pool),
            percent: status.percent_full,
            used: size(Some(&status.used)),
            free: size(status.free.as_ref()),
            reserved: (reserved > 0).then(|| format_size(reserved)),
            used_width: share(used),
            reserved_width: share(held),
            trend: samples.zip(status.percent_full).map(|(samples, now)| Trend::of(samples, now)),
            full_in: status
                .forecast
                .as_ref()
                .map(|it| super::page::coarse(it.full_time.0.duration_since(scene.now))),
            fault: (status.state != PoolState::Fresh).then(|| {
                (
                    status.state.as_str(),
                    sanitize(status.message.as_deref().unwrap_or_default(), 500),
                )
            }),
        }
    }
}

/// Each class of a pool shows the same reservations, so they are not added up.
fn reserved(pool: &StoragePool, reservations: &[&CSIStorageCapacity]) -> i64 {
    let everywhere = BTreeMap::new();
    let of_pool = reservations.iter().filter(|row| {
        row.status.driver == pool.spec.driver
            && pool.spec.storage_class_names.contains(&row.storage_class_name)
            && *row.node_topology.match_labels.as_ref().unwrap_or(&everywhere) == pool.spec.labels
    });
    of_pool.map(|row| bytes(Some(&row.status.reserved))).max().unwrap_or(0)
}

fn segment(pool: &StoragePool) -> String {
    if pool.spec.labels.is_empty() {
        return "all nodes".to_owned();
    }
    sanitize(&Vec::from_iter(pool.spec.labels.values().map(String::as_str)).join(" / "), 120)
}

impl Trend {
    /// The line is scaled to its own range, but to no less than ten points, so that noise stays flat.
    fn of(samples: &[u8], now: u8) -> Self {
        let values = || samples.iter().chain([&now]).map(|&percent| usize::from(percent));
        let (least, most) = (values().min().unwrap_or(0), values().max().unwrap_or(0));
        let range = (most - least).max(10);
        let margin = (range - (most - least)) / 2;
        let point = |(place, value)| {
            format!(
                "{},{}",
                place * 60 / samples.len().max(1),
                18 - (value - least + margin) * 16 / range
            )
        };
        Self {
            points: Vec::from_iter(values().enumerate().map(point)).join(" "),
            change: i16::from(now) - i16::from(samples.first().copied().unwrap_or(now)),
        }
    }
}
