//! The sections for drivers and for queues. A driver with an instance on each node is one row.

use std::collections::{BTreeMap, BTreeSet};

use askama::Template;
use chandler_crds::ControllerState;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::page::Scene;

/// How many silent instances of a driver are named.
const MAX_NAMED: usize = 3;

#[derive(Template)]
#[template(path = "drivers.html")]
pub struct Drivers<'a> {
    pub excuse: Option<String>,
    /// By name, which is empty for a hub.
    drivers: BTreeMap<&'a str, Driver<'a>>,
}

#[derive(Default)]
struct Driver<'a> {
    link: String,
    instances: usize,
    silent: Vec<&'a str>,
    parts: BTreeSet<&'a str>,
    /// The parts that no instance leads.
    awaited: BTreeSet<&'a str>,
    versions: BTreeSet<&'a str>,
}

impl<'a> Drivers<'a> {
    pub fn of(&Scene { mirror, address, .. }: &Scene<'a>) -> Self {
        let mut drivers: BTreeMap<_, Driver<'_>> = BTreeMap::new();
        for row in mirror
            .rows(|feeds| &feeds.controllers)
            .filter(|row| address.has_driver(&row.spec.driver))
        {
            let driver = drivers.entry(row.spec.driver.as_str()).or_default();
            driver.instances += 1;
            if row.status.state != ControllerState::Reporting {
                driver.silent.push(row.spec.node_name.as_ref().unwrap_or(&row.spec.hostname));
            }
            driver.parts.extend(row.spec.parts.iter().map(String::as_str));
            driver.parts.extend(row.status.serving.then_some("api"));
            driver.awaited.extend(row.spec.awaited_parts.iter().map(String::as_str));
            driver.versions.insert(&row.spec.version);
        }
        for (name, driver) in &mut drivers {
            driver.awaited = &driver.awaited - &driver.parts;
            driver.link = address.link("drivers", |next| next.driver = (*name).to_owned());
        }
        Self { excuse: mirror.excuse(|feeds| &feeds.controllers, "storagecontrollers"), drivers }
    }

    /// How many instances report, and how many there are.
    pub fn reporting(&self) -> (usize, usize) {
        let all = self.drivers.values().map(|driver| driver.instances).sum();
        (all - self.drivers.values().map(|driver| driver.silent.len()).sum::<usize>(), all)
    }
}

impl Driver<'_> {
    fn silent_names(&self) -> String {
        let names = Vec::from_iter(self.silent.iter().copied().take(MAX_NAMED)).join(", ");
        match self.silent.len().saturating_sub(MAX_NAMED) {
            0 => names,
            more => format!("{names} and {more} more"),
        }
    }
}

#[derive(Template)]
#[template(path = "queues.html")]
pub struct Queues<'a> {
    excuse: Option<String>,
    /// By driver and name. Only queues with work in them are here.
    busy: BTreeMap<(&'a str, &'a str), Queue>,
    idle: usize,
}

#[derive(Default)]
struct Queue {
    queued: u64,
    in_flight: u64,
    backing_off: u64,
    blocked: u64,
    workers: u64,
    oldest_time: Option<Time>,
    oldest: String,
}

impl<'a> Queues<'a> {
    pub fn of(scene: &Scene<'a>) -> Self {
        let Scene { mirror, address, .. } = *scene;
        let mut queues: BTreeMap<_, Queue> = BTreeMap::new();
        for row in
            mirror.rows(|feeds| &feeds.queues).filter(|row| address.has_driver(&row.spec.driver))
        {
            let queue =
                queues.entry((row.spec.driver.as_str(), row.spec.queue.as_str())).or_default();
            queue.queued += u64::from(row.status.queued);
            queue.in_flight += u64::from(row.status.in_flight);
            queue.backing_off += u64::from(row.status.backing_off);
            queue.blocked += u64::from(row.status.blocked);
            queue.workers += u64::from(row.spec.workers);
            queue.oldest_time =
                queue.oldest_time.iter().chain(&row.status.oldest_queued_time).min().cloned();
        }
        let all = queues.len();
        queues.retain(|_, queue| {
            queue.queued + queue.in_flight + queue.backing_off + queue.blocked > 0
        });
        for queue in queues.values_mut() {
            queue.oldest = scene.age(queue.oldest_time.as_ref());
        }
        Self {
            excuse: mirror.excuse(|feeds| &feeds.queues, "workqueues"),
            idle: all - queues.len(),
            busy: queues,
        }
    }
}
