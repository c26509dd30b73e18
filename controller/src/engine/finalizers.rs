//! Adds and removes one finalizer, on any kind, without touching the others.

use serde_json::{Value, json};

use super::Job;
use crate::cache::{Awaited, Cached, Finalizer, Meta};
use crate::clients::cluster::{ApiError, ErrorKind, Patch, Resource};

pub struct FinalizerEdit<'a> {
    object: &'a Meta,
    finalizer: Finalizer,
    action: Action,
    is_guarded: bool,
    live: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    Add,
    Remove,
}

/// How a resource's finalizers are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Method {
    /// Edits the list on the server, so it needs no read and meets no conflict.
    StrategicPatch,
    /// Replaces the list, on condition of the version that it was read at.
    MergePatch,
    /// Replaces the whole object.
    Update,
}

impl Method {
    fn of(resource: Resource) -> Self {
        // The stock roles grant no patch on these two.
        if [Resource::CLAIMS, Resource::SNAPSHOTS].contains(&resource) {
            Self::Update
        } else if resource.is_custom {
            Self::MergePatch
        } else {
            Self::StrategicPatch
        }
    }
}

impl<'a> FinalizerEdit<'a> {
    pub fn add(object: &'a Meta, finalizer: Finalizer) -> Self {
        Self { object, finalizer, action: Action::Add, is_guarded: false, live: None }
    }

    /// An object that is gone needs nothing.
    pub fn remove(object: &'a Meta, finalizer: Finalizer) -> Self {
        Self { action: Action::Remove, ..Self::add(object, finalizer) }
    }

    /// Fails with a conflict unless the object is still as the decision saw it.
    pub fn guarded(self) -> Self {
        Self { is_guarded: true, ..self }
    }

    /// Saves a read, for a caller that has just fetched the object.
    pub fn on_fetched(self, live: Value) -> Self {
        Self { live: Some(live), ..self }
    }
}

impl Job {
    pub async fn edit_finalizer<R: Cached>(
        &self,
        mut edit: FinalizerEdit<'_>,
    ) -> Result<(), ApiError> {
        let (known, name) = (edit.object, edit.finalizer.name(self.settings()));
        let patch = match Method::of(R::RESOURCE) {
            Method::StrategicPatch if edit.is_guarded => {
                strategic(edit.action, name).guarded_by(&known.version)
            }
            Method::StrategicPatch => strategic(edit.action, name),
            Method::MergePatch => {
                let Some(object) = self.edited::<R>(&mut edit).await? else { return Ok(()) };
                let (finalizers, version) =
                    (&object["metadata"]["finalizers"], &object["metadata"]["resourceVersion"]);
                Patch::Merge(
                    json!({ "metadata": { "finalizers": finalizers, "resourceVersion": version } }),
                )
            }
            Method::Update => {
                let Some(object) = self.edited::<R>(&mut edit).await? else { return Ok(()) };
                return self.update::<R>(known, &object).await;
            }
        };
        let result = self.patch::<R>(known, patch).await;
        if edit.action == Action::Add {
            return result.map(drop);
        }
        let last_version = match &result {
            Ok(record) if record.meta().outlasts(edit.finalizer) => return Ok(()),
            // A write that ends in the object's deletion answers with the version before it.
            Ok(record) => &record.meta().version,
            Err(error) if error.kind == ErrorKind::NotFound => &known.version,
            Err(error) => return Err(error.clone()),
        };
        self.expect::<R>(known.key(), Awaited::LaterThan(last_version.clone()));
        Ok(())
    }

    /// The live object with the edit made; `None` if there is nothing to write.
    async fn edited<R: Cached>(
        &self,
        edit: &mut FinalizerEdit<'_>,
    ) -> Result<Option<Value>, ApiError> {
        let known = edit.object;
        let live = match edit.live.take() {
            Some(live) => Some(live),
            None => self.api.get(R::resource(self.settings()), known.key()).await?,
        };
        let mut object = match (live, edit.action) {
            (Some(object), _) => object,
            (None, Action::Remove) => return Ok(None),
            (None, Action::Add) => return Err(ApiError::gone(R::RESOURCE)),
        };
        // kube-apiserver checks both.
        object["metadata"]["uid"] = json!(known.id.uid);
        if edit.is_guarded {
            object["metadata"]["resourceVersion"] = known.version.as_str().into();
        }
        let name = edit.finalizer.name(self.settings());
        Ok(edit_list(&mut object["metadata"]["finalizers"], edit.action, name).then_some(object))
    }
}

fn strategic(action: Action, name: &str) -> Patch {
    let field = match action {
        Action::Add => "finalizers",
        Action::Remove => "$deleteFromPrimitiveList/finalizers",
    };
    Patch::Strategic(json!({ "metadata": { field: [name] } }))
}

/// Returns whether the list changed.
fn edit_list(finalizers: &mut Value, action: Action, name: &str) -> bool {
    let mut list = finalizers.as_array().cloned().unwrap_or_default();
    match (action, list.iter().any(|known| known == name)) {
        (Action::Add, false) => list.push(name.into()),
        (Action::Remove, true) => list.retain(|known| known != name),
        (Action::Add, true) | (Action::Remove, false) => return false,
    }
    *finalizers = list.into();
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_resource_chooses_how_its_finalizers_are_written() {
        assert_eq!(Method::of(Resource::VOLUMES), Method::StrategicPatch);
        assert_eq!(Method::of(Resource::SNAPSHOT_CONTENTS), Method::MergePatch);
        assert_eq!(Method::of(Resource::CLAIMS), Method::Update);
    }

    #[test]
    fn an_edit_keeps_the_other_finalizers_and_writes_nothing_needless() {
        let cases = [
            (json!(null), Action::Add, Some(json!(["ours"]))),
            (json!(["other"]), Action::Add, Some(json!(["other", "ours"]))),
            (json!(["ours"]), Action::Add, None),
            (json!(["ours", "other"]), Action::Remove, Some(json!(["other"]))),
            (json!(null), Action::Remove, None),
        ];
        for (mut list, action, expected) in cases {
            assert_eq!(edit_list(&mut list, action, "ours").then_some(list), expected);
        }
    }
}
