//! The simulated etcd, with kube-apiserver's rules for writes.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::base::clock;

pub const ATTACHMENTS: &str = "volumeattachments";
pub const CAPACITIES: &str = "csistoragecapacities";
pub const CLAIMS: &str = "persistentvolumeclaims";
pub const CLASSES: &str = "storageclasses";
pub const CONTENTS: &str = "volumesnapshotcontents";
pub const CSI_NODES: &str = "csinodes";
pub const GROUP_CONTENTS: &str = "volumegroupsnapshotcontents";
pub const JOURNALS: &str = "provisionjournals";
pub const LEASES: &str = "leases";
pub const PODS: &str = "pods";
pub const SNAPSHOTS: &str = "volumesnapshots";
pub const VOLUMES: &str = "persistentvolumes";

pub const VOLUME_PROTECTION: &str = "kubernetes.io/pv-protection";

/// A failed request: the HTTP code, the reason and the message.
pub struct Refused(pub u16, pub &'static str, pub &'static str);

pub const NOT_FOUND: Refused = Refused(404, "NotFound", "not found");
const CONFLICT: Refused = Refused(409, "Conflict", "the object has been modified");

/// One version of an object. Everything is in one namespace, so a name identifies it.
pub struct Object {
    pub value: Value,
    pub json: Bytes,
}

impl Object {
    /// The string at a JSON pointer; empty if there is none.
    pub fn text(&self, pointer: &str) -> &str {
        let field = pointer.split('/').skip(1).fold(&self.value, |value, key| &value[key]);
        field.as_str().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    pub fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    /// Empty if there is none.
    pub fn annotation(&self, name: &str) -> &str {
        self.value["metadata"]["annotations"][name].as_str().unwrap_or_default()
    }

    /// The quantity at a JSON pointer.
    pub fn bytes(&self, pointer: &str) -> Option<i64> {
        chandler_crds::quantity::parse(self.text(pointer)).ok()
    }

    pub fn is_terminating(&self) -> bool {
        !self.text("/metadata/deletionTimestamp").is_empty()
    }

    pub fn finalizers(&self) -> &[Value] {
        finalizers(&self.value)
    }
}

fn finalizers(object: &Value) -> &[Value] {
    object["metadata"]["finalizers"].as_array().map_or(&[], Vec::as_slice)
}

/// A watch event.
#[derive(Clone)]
pub struct Change {
    pub version: u64,
    pub kind: &'static str,
    pub object: Arc<Object>,
}

#[derive(Clone, Default)]
pub struct Collection {
    pub objects: BTreeMap<String, Arc<Object>>,
    pub history: Vec<Change>,
    pub changed: Arc<Notify>,
}

#[derive(Clone, Default)]
pub struct Store {
    /// New objects get a creation time this far in the past.
    pub backdating: std::time::Duration,
    pub version: u64,
    /// How many objects have ever been created. No restore takes it back, so UIDs never repeat.
    created: u64,
    collections: BTreeMap<String, Collection>,
}

impl Store {
    /// Goes back to an earlier state, revision included.
    pub fn restore(&mut self, backup: Self) {
        *self = Self { created: self.created, ..backup };
    }

    pub fn collection(&mut self, resource: &str) -> &mut Collection {
        self.collections.entry(resource.to_owned()).or_default()
    }

    pub fn get(&self, resource: &str, name: &str) -> Option<Arc<Object>> {
        self.collections.get(resource)?.objects.get(name).cloned()
    }

    pub fn all(&self, resource: &str) -> Vec<Arc<Object>> {
        let collection = self.collections.get(resource);
        collection.into_iter().flat_map(|all| all.objects.values().cloned()).collect()
    }

    pub fn create(&mut self, resource: &str, mut object: Value) -> Result<Arc<Object>, Refused> {
        self.created += 1;
        let serial = self.created;
        let metadata = &mut object["metadata"];
        if let (None, Some(prefix)) = (metadata["name"].as_str(), metadata["generateName"].as_str())
        {
            metadata["name"] = format!("{prefix}{serial}").into();
        }
        if self.get(resource, metadata["name"].as_str().unwrap()).is_some() {
            return Err(Refused(409, "AlreadyExists", "already exists"));
        }
        metadata["uid"] = format!("00000000-0000-0000-0000-{serial:012}").into();
        metadata["creationTimestamp"] = format!("{:.0}", clock::now() - self.backdating).into();
        if resource == VOLUMES {
            let finalizers = [finalizers(&object), &[VOLUME_PROTECTION.into()]].concat();
            object["metadata"]["finalizers"] = finalizers.into();
            object["status"] = json!({ "phase": "Pending" });
        }
        Ok(self.commit(resource, "ADDED", object))
    }

    /// Replaces an object, on condition of the UID and resourceVersion that `new` carries.
    pub fn replace(
        &mut self,
        resource: &str,
        name: &str,
        mut new: Value,
    ) -> Result<Arc<Object>, Refused> {
        let old = self.get(resource, name).ok_or(NOT_FOUND)?;
        check_preconditions(&old, &new["metadata"])?;
        for field in ["uid", "resourceVersion", "creationTimestamp", "deletionTimestamp"] {
            if let Some(kept) = old.value["metadata"].get(field) {
                new["metadata"][field] = kept.clone();
            }
        }
        if old.is_terminating() && finalizers(&new).iter().any(|f| !old.finalizers().contains(f)) {
            let message = "no new finalizers can be added if the object is being deleted";
            return Err(Refused(422, "Invalid", message));
        }
        Ok(if old.is_terminating() && finalizers(&new).is_empty() {
            self.commit(resource, "DELETED", old.value.clone())
        } else if new == old.value {
            old
        } else {
            self.commit(resource, "MODIFIED", new)
        })
    }

    pub fn delete(
        &mut self,
        resource: &str,
        name: &str,
        preconditions: &Value,
    ) -> Result<Arc<Object>, Refused> {
        let old = self.get(resource, name).ok_or(NOT_FOUND)?;
        check_preconditions(&old, preconditions)?;
        let mut object = old.value.clone();
        Ok(if old.finalizers().is_empty() {
            self.commit(resource, "DELETED", object)
        } else if old.is_terminating() {
            old
        } else {
            object["metadata"]["deletionTimestamp"] = format!("{:.0}", clock::now()).into();
            self.commit(resource, "MODIFIED", object)
        })
    }

    fn commit(&mut self, resource: &str, kind: &'static str, mut value: Value) -> Arc<Object> {
        self.version += 1;
        let version = self.version;
        value["metadata"]["resourceVersion"] = version.to_string().into();
        let object = Arc::new(Object { json: serde_json::to_vec(&value).unwrap().into(), value });
        let collection = self.collection(resource);
        match kind {
            "DELETED" => collection.objects.remove(object.name()),
            _ => collection.objects.insert(object.name().to_owned(), object.clone()),
        };
        collection.history.push(Change { version, kind, object: object.clone() });
        collection.changed.notify_waiters();
        object
    }
}

fn check_preconditions(object: &Object, wanted: &Value) -> Result<(), Refused> {
    let differs = |field: &str| {
        let wanted = wanted[field].as_str().filter(|wanted| !wanted.is_empty());
        wanted.is_some_and(|wanted| object.value["metadata"][field] != wanted)
    };
    if differs("uid") || differs("resourceVersion") { Err(CONFLICT) } else { Ok(()) }
}

/// Applies a strategic merge patch, for the lists that the controller edits.
pub fn merge_strategically(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return *target = patch.clone() };
    if !target.is_object() || patch["$patch"] == "replace" {
        *target = json!({});
    }
    for (key, change) in fields {
        match (key.as_str(), change) {
            (_, Value::Null) => drop(target.as_object_mut().unwrap().remove(key)),
            ("$patch", _) => {}
            ("$deleteFromPrimitiveList/finalizers", Value::Array(dropped)) => {
                list(target, "finalizers").retain(|finalizer| !dropped.contains(finalizer));
            }
            ("finalizers", Value::Array(added)) => {
                let present = list(target, key);
                present.retain(|finalizer| !added.contains(finalizer));
                present.extend(added.iter().cloned());
            }
            ("conditions", Value::Array(changes)) => {
                changes.iter().for_each(|change| merge_condition(list(target, key), change));
            }
            (directive, _) if directive.starts_with('$') => panic!("{directive} is not modelled"),
            _ => merge_strategically(&mut target[key], change),
        }
    }
}

fn merge_condition(conditions: &mut Vec<Value>, change: &Value) {
    let position = conditions.iter().position(|condition| condition["type"] == change["type"]);
    let mut condition = position.map(|at| conditions.remove(at)).unwrap_or_default();
    if change["$patch"] != "delete" {
        merge_strategically(&mut condition, change);
        conditions.push(condition);
    }
}

fn list<'a>(object: &'a mut Value, key: &str) -> &'a mut Vec<Value> {
    if !object[key].is_array() {
        object[key] = json!([]);
    }
    object[key].as_array_mut().unwrap()
}
