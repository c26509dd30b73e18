//! Turns entries into a ProvisionJournal's spec, and back.

use std::sync::Arc;

use chandler_crds::journal::{FORMAT_VERSION, ProvisionJournalSpec};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use smol_str::SmolStr;

use super::Entry;
use crate::cache::settings::Settings;
use crate::cache::topology::{Requirement, Segment};

/// The bound on one request's stored topology: some 8,000 segments that are named by host.
const MAX_TOPOLOGY_BYTES: usize = 256 << 10;

/// A list of segments. Neighbours nearly always have the same keys, which are stored once.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredSegments {
    runs: Vec<Run>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Run {
    keys: Vec<SmolStr>,
    /// One value for each key, segment after segment.
    values: Vec<SmolStr>,
}

/// An entry's `topology`: which list is requisite, and where in it the preferred order starts.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct TopologyRef {
    list: usize,
    first: usize,
}

pub fn encode<'a>(
    entries: impl Iterator<Item = &'a Entry>,
    settings: &Settings,
) -> ProvisionJournalSpec {
    let mut lists: Vec<&Arc<[Segment]>> = Vec::new();
    let mut encoded = Vec::new();
    for entry in entries {
        let mut value = serde_json::json!(entry);
        if let Some(Requirement { segments, first }) = &entry.topology {
            let list =
                lists.iter().position(|known| Arc::ptr_eq(known, segments)).unwrap_or_else(|| {
                    lists.push(segments);
                    lists.len() - 1
                });
            value["topology"] = serde_json::json!(TopologyRef { list, first: *first });
        }
        encoded.push(value);
    }
    ProvisionJournalSpec {
        format_version: FORMAT_VERSION,
        driver: settings.driver.to_string(),
        node: settings.node.as_ref().map(|node| node.name.to_string()),
        entries: encoded,
        topologies: lists.into_iter().map(|segments| serde_json::json!(store(segments))).collect(),
    }
}

/// All of an object's entries, or why any one of them cannot be read.
pub fn decode(spec: &Value) -> Result<Vec<Entry>, String> {
    let version = &spec["formatVersion"];
    if *version != FORMAT_VERSION {
        return Err(format!(
            "its format version is {version}, and this version reads {FORMAT_VERSION}"
        ));
    }
    let spec = ProvisionJournalSpec::deserialize(spec).map_err(|error| error.to_string())?;
    let lists: Vec<_> = spec.topologies.into_iter().map(load).collect::<Result<_, _>>()?;
    let decode_entry = |mut value: Value| {
        let reference = value.as_object_mut().and_then(|fields| fields.remove("topology"));
        let reference = reference
            .map(TopologyRef::deserialize)
            .transpose()
            .map_err(|error| error.to_string())?;
        let topology = reference.map(|TopologyRef { list, first }| {
            let segments = lists.get(list).filter(|segments| first < segments.len());
            segments
                .map(|segments| Requirement { segments: segments.clone(), first })
                .ok_or("an entry's topology is out of range")
        });
        Ok(Entry {
            topology: topology.transpose()?,
            ..Entry::deserialize(value).map_err(|error| error.to_string())?
        })
    };
    spec.entries.into_iter().map(decode_entry).collect()
}

/// Narrows a requirement that is too large to store to its most preferred segments. The request
/// itself is narrowed, so that a replay is still the same request.
pub fn bounded(requirement: Requirement) -> Requirement {
    if stored_size(&requirement.segments) <= MAX_TOPOLOGY_BYTES {
        return requirement;
    }
    let (mut kept, mut size) = (Vec::new(), 0);
    for segment in requirement.preferred() {
        size += segment_size(segment, kept.last());
        if size > MAX_TOPOLOGY_BYTES && !kept.is_empty() {
            break;
        }
        kept.push(segment.clone());
    }
    let favourite = kept[0].clone();
    kept.sort_unstable();
    Requirement { first: kept.binary_search(&favourite).unwrap_or(0), segments: kept.into() }
}

/// About how many bytes a list of segments takes when it is stored.
pub fn stored_size(segments: &[Segment]) -> usize {
    let before = std::iter::once(None).chain(segments.iter().map(Some));
    segments.iter().zip(before).map(|(segment, before)| segment_size(segment, before)).sum()
}

fn segment_size(segment: &Segment, before: Option<&Segment>) -> usize {
    let starts_run = before.is_none_or(|before| !same_keys(before, segment));
    segment
        .pairs()
        .iter()
        .map(|(key, value)| value.len() + 3 + if starts_run { key.len() + 26 } else { 0 })
        .sum()
}

fn same_keys(a: &Segment, b: &Segment) -> bool {
    a.pairs().iter().map(|(key, _)| key).eq(b.pairs().iter().map(|(key, _)| key))
}

fn store(segments: &[Segment]) -> StoredSegments {
    let run = |run: &[Segment]| Run {
        keys: run.iter().take(1).flat_map(Segment::pairs).map(|(key, _)| key.clone()).collect(),
        values: run.iter().flat_map(Segment::pairs).map(|(_, value)| value.clone()).collect(),
    };
    StoredSegments { runs: segments.chunk_by(same_keys).map(run).collect() }
}

fn load(stored: Value) -> Result<Arc<[Segment]>, String> {
    let mut segments = Vec::new();
    for Run { keys, values } in
        StoredSegments::deserialize(stored).map_err(|error| error.to_string())?.runs
    {
        if keys.is_empty() || values.len() % keys.len() != 0 {
            return Err("a topology's values do not match its keys".to_owned());
        }
        segments.extend(
            values.chunks(keys.len()).map(|values| {
                keys.iter().cloned().zip(values.iter().cloned()).collect::<Segment>()
            }),
        );
    }
    Ok(segments.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Format 1 with every field of the first release set. Every later release must read this as it stands.
    fn format_1() -> Value {
        json!({
            "formatVersion": 1,
            "driver": crate::testing::DRIVER,
            "entries": [{
                "volumeName": "pvc-1",
                "opened": "2026-01-02T03:04:05.000006Z",
                "claim": { "namespace": "ns", "name": "data", "uid": "1" },
                "selectedNode": "n1",
                "source": { "kind": "VolumeSnapshot", "namespace": "ns", "name": "snap" },
                "request": {
                    "requiredBytes": 1024, "accessModes": [1], "volumeMode": "Filesystem", "fsType": "xfs", "mountFlags": ["noatime"],
                    "parameters": { "a": "b" }, "mutableParameters": { "iops": "5" }, "content": { "snapshot": "s-1" },
                },
                "volume": {
                    "storageClassName": "fast", "reclaimPolicy": "Delete", "accessModes": ["ReadWriteOnce"], "claimResourceVersion": "7",
                    "readOnly": true, "attributesClassName": "gold", "secretRefs": { "provisioner": { "namespace": "sys", "name": "key" } },
                },
                "discard": "vol-1",
                "topology": { "list": 0, "first": 1 },
            }],
            "topologies": [{ "runs": [{ "keys": ["zone"], "values": ["a", "b"] }, { "keys": ["rack", "zone"], "values": ["1", "c"] }] }],
        })
    }

    #[test]
    fn format_1_reads_and_writes_back_unchanged() {
        let entries = decode(&format_1()).unwrap();
        let preferred: Vec<_> =
            entries[0].topology.as_ref().unwrap().preferred().map(ToString::to_string).collect();
        assert_eq!(preferred, ["zone=b", "rack=1,zone=c", "zone=a"]);
        assert_eq!(json!(encode(entries.iter(), &crate::testing::settings(|_, _| {}))), format_1());
    }

    #[test]
    fn what_this_version_does_not_understand_is_not_guessed_at() {
        let faults = [
            ("/formatVersion", json!(2), "format version is 2"),
            ("/entries/0/request", json!({ "newField": 1 }), "newField"),
            ("/entries/0/topology/first", json!(3), "out of range"),
            ("/topologies/0/runs/1/values", json!(["1"]), "do not match"),
        ];
        for (pointer, value, complaint) in faults {
            let mut spec = format_1();
            *spec.pointer_mut(pointer).unwrap() = value;
            assert!(decode(&spec).unwrap_err().contains(complaint), "{pointer}");
        }
    }

    #[test]
    fn thousands_of_segments_fit_and_more_are_narrowed_to_the_preferred_ones() {
        let hosts = |count: usize| Requirement {
            segments: (0..count)
                .map(|n| Segment::from_iter([("host", format!("ip-10-0-{n:06}.ec2.internal"))]))
                .collect(),
            first: count - 1,
        };
        assert_eq!(bounded(hosts(5_000)), hosts(5_000));
        let (whole, narrowed) = (hosts(30_000), bounded(hosts(30_000)));
        assert!(narrowed.preferred().eq(whole.preferred().take(narrowed.segments.len())));
        assert!(json!(store(&narrowed.segments)).to_string().len() <= MAX_TOPOLOGY_BYTES + 100);
    }
}
