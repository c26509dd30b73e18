//! What one implementation did, without the identities and times that differ between any two runs.

use std::collections::{BTreeMap, BTreeSet};

use chandler_e2e::driver::Call;
use chandler_e2e::prelude::*;

const COMPARED_CALLS: [Method; 12] = [
    Method::CreateVolume,
    Method::DeleteVolume,
    Method::ControllerPublishVolume,
    Method::ControllerUnpublishVolume,
    Method::ControllerExpandVolume,
    Method::ControllerModifyVolume,
    Method::CreateSnapshot,
    Method::ListSnapshots,
    Method::DeleteSnapshot,
    Method::CreateVolumeGroupSnapshot,
    Method::GetVolumeGroupSnapshot,
    Method::DeleteVolumeGroupSnapshot,
];

/// Fields that hold a time or an identity. That one is present is still compared.
const MASKED_FIELDS: [&str; 9] = [
    "creationTime",
    "creationTimestamp",
    "lastPhaseTransitionTime",
    "lastProbeTime",
    "lastTransitionTime",
    "resourceVersion",
    "storage.kubernetes.io/csiProvisionerIdentity",
    "time",
    "uid",
];

const REQUEST: &str = "request";

/// Objects and requests, each under a title that is the same in both runs.
#[derive(Default)]
pub struct Record {
    entries: BTreeMap<String, Value>,
    /// Each claim's UID, from which its volume's name is made, and the claim's name.
    claims: BTreeMap<String, String>,
}

impl Record {
    pub fn add_objects(&mut self, checkpoint: &str, objects: Vec<(Kind, Value)>) {
        for (kind, object) in objects {
            if kind == CLAIM {
                self.claims.insert(object.uid().to_owned(), object.name().to_owned());
            }
            let title = format!("{checkpoint}, {} {}", kind.kind, object.name());
            self.entries.insert(title, object);
        }
    }

    /// Records each volume's requests of each method, in order. A repeated request counts once,
    /// because the number of retries depends on timing.
    pub fn add_calls(&mut self, calls: &[Call]) -> Result<()> {
        for call in calls.iter().filter(|call| COMPARED_CALLS.contains(&call.method)) {
            let title = format!("{REQUEST} {:?} {}", call.method, call.volume);
            let requests = self.entries.entry(title).or_insert_with(|| json!([]));
            let requests = requests.as_array_mut().context("a title is used twice")?;
            if !requests.contains(&call.request) {
                requests.push(call.request.clone());
            }
        }
        // A repeated DeleteVolume is filed under the ID, since the name is gone by then.
        self.entries.retain(|title, _| !title.starts_with(&format!("{REQUEST} DeleteVolume vol-")));
        Ok(())
    }

    /// Puts fixed words in place of the bed's name and the claims' UIDs, and masks the rest.
    pub fn anonymize(self, bed: &Bed) -> Result<Self> {
        let mut text = serde_json::to_string(&self.entries)?;
        for (uid, name) in &self.claims {
            for spelling in [uid, &uid.replace('-', "")[..12]] {
                text = text.replace(spelling, &format!("<{name}>"));
            }
        }
        let text = replace_word(&text, &bed.namespace, "bed");
        let mut entries: BTreeMap<String, Value> = serde_json::from_str(&text)?;
        entries.values_mut().for_each(mask);
        Ok(Self { entries, claims: BTreeMap::new() })
    }
}

fn replace_word(text: &str, word: &str, with: &str) -> String {
    let pieces = text.split_inclusive(|c: char| !c.is_ascii_alphanumeric());
    pieces
        .map(|piece| match piece.strip_prefix(word) {
            Some(rest) if !rest.starts_with(char::is_alphanumeric) => format!("{with}{rest}"),
            _ => piece.to_owned(),
        })
        .collect()
}

fn mask(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(mask),
        Value::Object(fields) => {
            fields.retain(|key, _| key != "managedFields" && !key.starts_with("chandler.dev/"));
            for (key, field) in fields {
                mask(field);
                if MASKED_FIELDS.contains(&key.as_str()) && !field.is_null() {
                    *field = json!("*");
                }
                // Chandler words a condition's message itself, but must quote the driver alike.
                if let ("conditions", Value::Array(conditions)) = (key.as_str(), &mut *field) {
                    conditions.iter_mut().for_each(keep_only_driver_error);
                }
                // The order of these has no meaning, and is not fixed among Go runs either.
                if let ("finalizers" | "matchExpressions" | "conditions", Value::Array(items)) =
                    (key.as_str(), field)
                {
                    items.sort_by_key(Value::to_string);
                }
            }
        }
        _ => {}
    }
}

fn keep_only_driver_error(condition: &mut Value) {
    let is_only_that = condition["type"] == "ModifyVolumeError";
    if !is_only_that && let Some(Value::String(message)) = condition.get_mut("message") {
        message.drain(..message.find("rpc error: ").unwrap_or(message.len()));
    }
}

/// A summary of two equal records, or an error that lists every difference.
pub fn compare(go: &Record, chandler: &Record) -> Result<String> {
    let mut differences = Vec::new();
    diff("", &json!(go.entries), &json!(chandler.entries), &mut differences);
    ensure!(differences.is_empty(), "{} differences{}", differences.len(), differences.concat());
    let requests = go.entries.values().filter_map(Value::as_array).map(Vec::len).sum::<usize>();
    let objects = go.entries.keys().filter(|title| !title.starts_with(REQUEST)).count();
    Ok(format!("{requests} requests and {objects} object states are equal"))
}

fn diff(path: &str, go: &Value, chandler: &Value, found: &mut Vec<String>) {
    match (go, chandler) {
        (Value::Object(ours), Value::Object(theirs)) => {
            for key in ours.keys().chain(theirs.keys()).collect::<BTreeSet<_>>() {
                diff(&format!("{path}/{key}"), &go[key], &chandler[key], found);
            }
        }
        (Value::Array(ours), Value::Array(theirs)) if ours.len() == theirs.len() => {
            for (index, (go, chandler)) in ours.iter().zip(theirs).enumerate() {
                diff(&format!("{path}/{index}"), go, chandler, found);
            }
        }
        _ if go != chandler => {
            found.push(format!("\n  {path}\n    Go:       {go}\n    Chandler: {chandler}"));
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(mut volume: Value) -> Record {
        mask(&mut volume);
        Record { entries: [("pv".to_owned(), volume)].into(), ..Record::default() }
    }

    #[test]
    fn only_identities_times_and_our_annotations_may_differ() {
        let go = json!({"uid": "1", "annotations": {"a": "b"}, "size": "1Gi"});
        let ours = go.clone().with(json!({"uid": "2", "annotations": {"chandler.dev/x": "y"}}));
        assert!(compare(&record(go.clone()), &record(ours.clone())).is_ok());
        for change in [json!({"size": "2Gi"}), json!({"uid": null}), json!({"extra": 1})] {
            assert!(compare(&record(go.clone()), &record(ours.clone().with(change))).is_err());
        }
    }
}
