//! The merger, over stores that are plain maps.

mod explanations;
mod lost;
mod reports;
mod shutdown;
mod snapshots;

use std::collections::BTreeMap;
use std::sync::Arc;

use chandler_crds::report::ReportCall;
use chandler_crds::{Portable, RowStore, Served, StoreSource};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use super::instances::InstanceId;
use super::merger::Merger;
use super::refusal::Refusal;
use super::watches::Followed;
use super::{ApiScope, vetting};
use crate::cache::settings::DEFAULT_EVENT_REFRESH;
use crate::clients::cluster::Event;
use crate::live::kind::Stores;
use crate::live::report::Report;
use crate::testing::{DRIVER, protobuf};

/// The rows of all kinds, by kind and name.
#[derive(Clone, Default)]
struct Shown(Arc<Mutex<BTreeMap<(&'static str, String), Value>>>);

impl<T: Portable> RowStore<T> for Shown {
    fn put(&self, row: T) {
        let key = (T::KIND, row.metadata().name.clone().unwrap());
        self.0.lock().insert(key, serde_json::to_value(row).unwrap());
    }

    fn remove(&self, _: Option<&str>, name: &str) {
        self.0.lock().remove(&(T::KIND, name.to_owned()));
    }

    fn get(&self, _: Option<&str>, name: &str) -> Option<T> {
        Some(
            serde_json::from_value(self.0.lock().get(&(T::KIND, name.to_owned()))?.clone())
                .unwrap(),
        )
    }

    fn show(&self, _: u64) {}
    fn hide(&self) {}
    fn warn(&self, _: &[String]) {}
}

impl StoreSource for Shown {
    fn store<T: Portable>(&mut self) -> Arc<dyn RowStore<T>> {
        Arc::new(self.clone())
    }
}

struct Server {
    merger: Merger,
    shown: Shown,
}

impl Server {
    fn new() -> Self {
        let mut shown = Shown::default();
        let stores = Stores::new(&mut shown);
        Self { merger: Merger::new(ApiScope::Cluster, stores, DEFAULT_EVENT_REFRESH), shown }
    }

    fn rows<T: Served>(&self) -> Vec<Value> {
        let shown = self.shown.0.lock();
        shown.iter().filter(|((kind, _), _)| *kind == T::KIND).map(|(_, row)| row.clone()).collect()
    }

    /// Takes a report as it arrives from the network.
    fn take(&mut self, process: &str, report: &Report) -> Result<(), Refusal> {
        let sender = sender(process, report.controller.node_name.as_deref());
        let batch = vetting::read(&sender, &serde_json::to_vec(report).unwrap())?;
        vetting::check_owner(&sender, &batch, &self.merger.cluster)?;
        self.merger.apply(&sender, batch, Instant::now())
    }

    /// Lists one kind of the cluster.
    fn list<R: Followed>(&mut self, objects: impl IntoIterator<Item = Value>) {
        self.merger.observe::<R>(Event::Listing);
        for object in objects {
            self.merger.observe::<R>(Event::Put(protobuf::read(R::query().resource, &object)));
        }
        self.merger.observe::<R>(Event::Listed);
        self.merger.expand_outdated();
        self.merger.refresh_outdated(usize::MAX);
    }
}

fn sender(process: &str, node: Option<&str>) -> InstanceId {
    let query = format!(
        "process={process}{}",
        node.map(|node| format!("&node={node}")).unwrap_or_default()
    );
    let mut call = ReportCall::default();
    (call.driver, call.is_per_node, call.query) = (DRIVER, node.is_some(), &query);
    vetting::sender(&call).unwrap()
}
