//! How a Lease is named, read and written. It stays raw JSON, so updates keep unknown fields.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::candidate::{Holder, LeaseRecord};
use crate::base::config::ElectionConfig;
use crate::base::part::Part;
use crate::clients::cluster::{Listed, Version};

/// Repeats `spec.renewTime`. A Go sidecar keeps annotations but moves that time, so the others
/// describe the current holder only while the two agree.
const RENEW_TIME: &str = "chandler.dev/renew-time";
/// Tells apart processes that share a hostname.
const PROCESS: &str = "chandler.dev/process";
const API_ADDRESS: &str = "chandler.dev/api-address";
/// On a released Lease: driver calls of the last holder may still be running.
const UNCLEAN: &str = "chandler.dev/unclean";
/// Outlives holders: when a Chandler last took the Lease over from a Go sidecar.
const FOREIGN_HOLDER_UNTIL: &str = "chandler.dev/foreign-holder-until";

/// Spells a driver's name or a hostname as the Go sidecars do in Leases and finalizers.
pub fn sanitize_name(name: &str) -> String {
    let mut clean = name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    if clean.ends_with('-') {
        clean.push('X');
    }
    clean
}

/// The name of a part's Lease.
pub fn lease_name(part: Part, driver: &str) -> String {
    sanitize_name(&lock_name(part, driver))
}

/// The name of a part's lock, as events spell it.
pub fn lock_name(part: Part, driver: &str) -> String {
    match part {
        Part::Provisioner => driver.to_owned(),
        Part::Attacher => format!("external-attacher-leader-{driver}"),
        Part::Resizer => format!("external-resizer-{}", sanitize_name(driver)),
        Part::Snapshotter => format!("external-snapshotter-leader-{driver}"),
    }
}

/// Who this process is.
#[derive(Clone, Debug)]
pub struct Identity {
    pub hostname: String,
    pub holder: String,
    pub process: String,
    pub api_address: Option<String>,
}

impl Identity {
    pub fn new(hostname: &str, api_address: Option<String>) -> Self {
        Self {
            hostname: hostname.to_owned(),
            holder: sanitize_name(hostname),
            process: format!("{:016x}", fastrand::u64(..)),
            api_address,
        }
    }
}

/// A Lease object.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "serde_json::Map<String, Value>")]
pub struct Lease(Value);

impl From<serde_json::Map<String, Value>> for Lease {
    /// Makes sure of the maps that writes index into.
    fn from(object: serde_json::Map<String, Value>) -> Self {
        let mut lease = Value::Object(object);
        for path in [&["spec"][..], &["metadata", "annotations"], &["metadata", "labels"]] {
            path.iter().fold(&mut lease, |parent, key| {
                let child = &mut parent[key];
                if !child.is_object() {
                    *child = json!({});
                }
                child
            });
        }
        Self(lease)
    }
}

impl Lease {
    /// A Lease that has yet to be created.
    pub fn blank(name: &str) -> Self {
        Self(json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": { "name": name, "annotations": {}, "labels": {} },
            "spec": {},
        }))
    }

    pub fn json(&self) -> &Value {
        &self.0
    }

    pub fn is_stored(&self) -> bool {
        self.0["metadata"]["resourceVersion"].is_string()
    }

    pub fn version(&self) -> Version {
        self.resource_version().into()
    }

    pub fn holder(&self) -> &str {
        self.0["spec"]["holderIdentity"].as_str().unwrap_or_default()
    }

    pub fn record(&self, us: &Identity) -> LeaseRecord {
        let holder = if self.holder().is_empty() {
            Holder::Nobody { clean: self.holder_note(UNCLEAN).is_none() }
        } else if self.holder() == us.holder && self.holder_note(PROCESS) == Some(&us.process) {
            Holder::Us
        } else {
            let seconds = self.0["spec"]["leaseDurationSeconds"].as_u64().unwrap_or_default();
            let duration = Duration::from_secs(seconds.min(u32::MAX.into()));
            let renewed = self.0["spec"]["renewTime"].as_str().and_then(|time| time.parse().ok());
            Holder::Other { duration, renewed }
        };
        LeaseRecord { version: self.version(), holder }
    }

    /// Where the holder serves the API, if it is a Chandler that does.
    pub fn api_address(&self) -> Option<&str> {
        self.holder_note(API_ADDRESS)
    }

    /// When a Go sidecar last held this Lease: `now`, if one was the last to write it.
    pub fn foreign_holder_until(&self, now: Timestamp) -> Option<Timestamp> {
        if self.0["spec"]["renewTime"].is_string() && !self.is_chandlers() {
            return Some(now);
        }
        self.annotation(FOREIGN_HOLDER_UNTIL).map(|text| text.parse().unwrap_or(now))
    }

    /// This Lease, taken or renewed by `us`.
    pub fn held(
        mut self,
        us: &Identity,
        config: &ElectionConfig,
        foreign_holder_until: Option<Timestamp>,
        now: Timestamp,
    ) -> Self {
        if self.record(us).holder != Holder::Us {
            let transitions = self.0["spec"]["leaseTransitions"].as_i64();
            let transitions = transitions.map_or(0, |n| n.clamp(0, i64::from(i32::MAX) - 1) + 1);
            self.0["spec"]["leaseTransitions"] = transitions.into();
            self.0["spec"]["acquireTime"] = micro_time(now).into();
        }
        for (key, value) in &config.labels {
            self.0["metadata"]["labels"][key] = value.as_str().into();
        }
        // Rounded up: others must never count on less time than we do.
        let seconds = config.lease_duration.as_nanos().div_ceil(1_000_000_000);
        self.sign(&us.holder, i32::try_from(seconds).unwrap_or(i32::MAX), now);
        self.annotate(PROCESS, Some(&us.process));
        self.annotate(API_ADDRESS, us.api_address.as_deref());
        self.annotate(UNCLEAN, None);
        self.annotate(FOREIGN_HOLDER_UNTIL, foreign_holder_until.map(micro_time).as_deref());
        self
    }

    /// This Lease, freed. The holder is empty rather than null, which companion sidecars expect.
    pub fn released(mut self, clean: bool, now: Timestamp) -> Self {
        self.sign("", 1, now);
        self.annotate(PROCESS, None);
        self.annotate(API_ADDRESS, None);
        self.annotate(UNCLEAN, (!clean).then_some("true"));
        self
    }

    fn sign(&mut self, holder: &str, seconds: i32, now: Timestamp) {
        let now = micro_time(now);
        self.annotate(RENEW_TIME, Some(&now));
        self.0["spec"]["holderIdentity"] = holder.into();
        self.0["spec"]["leaseDurationSeconds"] = seconds.into();
        self.0["spec"]["renewTime"] = now.into();
    }

    fn is_chandlers(&self) -> bool {
        self.annotation(RENEW_TIME).is_some_and(|time| self.0["spec"]["renewTime"] == time)
    }

    fn holder_note(&self, key: &str) -> Option<&str> {
        if self.is_chandlers() { self.annotation(key) } else { None }
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.0["metadata"]["annotations"][key].as_str()
    }

    fn annotate(&mut self, key: &str, value: Option<&str>) {
        if let Some(annotations) = self.0["metadata"]["annotations"].as_object_mut() {
            match value {
                Some(value) => annotations.insert(key.to_owned(), value.into()),
                None => annotations.remove(key),
            };
        }
    }
}

/// The one spelling that kube-apiserver accepts for a MicroTime, and gives back unchanged.
fn micro_time(time: Timestamp) -> String {
    format!("{time:.6}")
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOON: Timestamp = Timestamp::constant(1_800_000_000, 0);
    const LATER: Timestamp = Timestamp::constant(1_800_000_060, 0);

    fn identity() -> Identity {
        Identity::new("pod.example", Some("10.0.0.1:6443".to_owned()))
    }

    fn held_by(us: &Identity) -> Lease {
        Lease::blank("lock").held(us, &ElectionConfig::default(), None, NOON)
    }

    #[test]
    fn leases_have_the_go_sidecars_names() {
        let names = Part::ALL.map(|part| lease_name(part, "hostpath.csi.k8s.io"));
        let expected = [
            "hostpath-csi-k8s-io",
            "external-attacher-leader-hostpath-csi-k8s-io",
            "external-resizer-hostpath-csi-k8s-io",
            "external-snapshotter-leader-hostpath-csi-k8s-io",
        ];
        assert_eq!(names, expected);
        assert_eq!(sanitize_name("Node_1."), "Node-1-X");
    }

    #[test]
    fn another_process_under_our_name_is_not_us() {
        let us = identity();
        let lease = held_by(&us);
        assert_eq!(lease.holder(), "pod-example");
        assert_eq!(lease.record(&us).holder, Holder::Us);
        let duration = Duration::from_secs(15);
        assert_eq!(
            lease.record(&identity()).holder,
            Holder::Other { duration, renewed: Some(NOON) }
        );
    }

    #[test]
    fn a_go_sidecars_write_voids_our_annotations_and_is_remembered() {
        let us = identity();
        let mut lease = held_by(&us);
        assert_eq!(lease.api_address(), Some("10.0.0.1:6443"));
        assert_eq!(lease.foreign_holder_until(LATER), None);

        lease.0["spec"]["renewTime"] = micro_time(LATER).into();
        assert_ne!(lease.record(&us).holder, Holder::Us);
        assert_eq!(lease.api_address(), None);
        let until = lease.foreign_holder_until(LATER);
        let lease = lease.held(&us, &ElectionConfig::default(), until, LATER).released(true, LATER);
        assert_eq!(lease.foreign_holder_until(Timestamp::MAX), Some(LATER));
    }

    #[test]
    fn a_release_writes_an_empty_holder_and_keeps_unknown_fields() {
        let us = identity();
        let stored = json!({ "metadata": { "labels": null }, "spec": { "future": 1 } });
        let lease = serde_json::from_value::<Lease>(stored).unwrap();
        let lease = lease.held(&us, &ElectionConfig::default(), None, NOON).released(false, NOON);
        assert_eq!(lease.0["spec"]["holderIdentity"], "");
        assert_eq!(lease.0["spec"]["future"], 1);
        assert_eq!(lease.0["spec"]["renewTime"], "2027-01-15T08:00:00.000000Z");
        assert_eq!(lease.record(&us).holder, Holder::Nobody { clean: false });
    }
}
