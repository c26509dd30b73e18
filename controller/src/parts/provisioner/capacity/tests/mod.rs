//! The tracker's decisions, with no cluster and no driver.

mod admission;
mod ledger;
mod pools;
mod schedule;
mod segments;

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;
use tonic::Code;

use crate::base::config::PublishConfig;
use crate::base::names::SELECTED_NODE;
use crate::cache::{Claim, Class, CsiDriver, Pod};
use crate::clients::cluster::Event;
use crate::clients::driver::DriverError;
use crate::model::capacity::Tracker;
use crate::model::capacity::accounting::account::Report;
use crate::model::capacity::accounting::ledger::AccountKey;
use crate::model::queue::Now;
use crate::testing::{DRIVER, Fixture, GIB, claim, class, merged};

fn late_class(name: &str, change: Value) -> Value {
    let late = json!({ "metadata": { "name": name }, "volumeBindingMode": "WaitForFirstConsumer" });
    merged(class(late), change)
}

fn offline() -> DriverError {
    DriverError { code: Code::Internal, message: "offline".to_owned() }
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

impl Fixture {
    /// Publishes the late class `fast`, with this many Gi free in the zones `a` to `c`.
    fn with_room(gibibytes: [i64; 3]) -> Self {
        let mut fixture = Self::new(|config, _| {
            config.capacity.publish = Some(PublishConfig {
                namespace: "driver".to_owned(),
                owner: None,
                immediate_binding: false,
                rate_limit: None,
            });
        });
        fixture.put::<Class>(late_class("fast", json!({})));
        fixture.put::<CsiDriver>(
            json!({ "metadata": { "name": DRIVER }, "spec": { "storageCapacity": true } }),
        );
        fixture.ingest::<CsiDriver>(Event::Following);
        fixture.ingest::<Pod>(Event::Following);
        for (zone, free) in ["a", "b", "c"].into_iter().zip(gibibytes) {
            fixture.report("fast", zone, free, None);
        }
        fixture
    }

    fn tracker(&mut self) -> &mut Tracker {
        self.state.provisioner.capacity.as_mut().unwrap()
    }

    fn account_key(&mut self, class: &str, zone: &str) -> AccountKey {
        AccountKey::new(
            &class.into(),
            self.tracker().segments.of_node(&format!("node-{zone}")).unwrap(),
        )
    }

    fn report(&mut self, class: &str, zone: &str, free: i64, maximum: Option<i64>) {
        let report = Report { available: free * GIB, maximum: maximum.map(|most| most * GIB) };
        let (account_key, now) = (self.account_key(class, zone), Now::read());
        self.tracker()
            .ledger
            .edit(&account_key, |account| account.record(report, now.instant, now.time));
    }

    fn fail_poll(&mut self, class: &str, zone: &str) {
        let account_key = self.account_key(class, zone);
        self.tracker()
            .ledger
            .edit(&account_key, |a| a.record_failure(offline(), crate::base::clock::now()));
    }

    /// Adds or changes a claim in `ns`, whose UID is its name.
    fn claim(&mut self, name: &str, class: &str, size: i64, zone: Option<&str>) {
        let node = zone.map(|zone| format!("node-{zone}"));
        let requests = json!({ "storage": format!("{size}Gi") });
        self.put::<Claim>(claim(json!({
            "metadata": { "name": name, "uid": name, "annotations": { SELECTED_NODE: node } },
            "spec": { "storageClassName": class, "resources": { "requests": requests } },
        })));
    }

    fn pod(&mut self, name: &str, claims: &[&str]) {
        self.put::<Pod>(pod(name, claims));
    }

    /// Does what the tracker's loops would have done by this time.
    fn upkeep(&mut self, now: Instant) {
        super::upkeep::spread_changes(&mut self.state);
        super::upkeep::review(&mut self.state, now);
    }
}

fn pod(name: &str, claims: &[&str]) -> Value {
    let volume = |claim| json!({ "persistentVolumeClaim": { "claimName": claim } });
    let volumes: Vec<_> = claims.iter().map(volume).collect();
    json!({ "metadata": { "namespace": "ns", "name": name }, "spec": { "volumes": volumes } })
}
