//! Creates and renews Kubernetes events.

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{Api, ApiError, ErrorKind, ObjectId, ObjectKey, Patch, Resource};

pub struct NewEvent<'a> {
    pub resource: Resource,
    pub object: &'a ObjectId,
    pub is_warning: bool,
    pub reason: &'a str,
    pub message: &'a str,
    /// Who reports it.
    pub component: &'a str,
    pub time: Timestamp,
}

impl NewEvent<'_> {
    fn key(&self, unique: i128) -> ObjectKey {
        let ObjectKey { namespace, name } = &self.object.key;
        // A name has at most 253 characters, and a label may not end in a dash.
        let stem = name[..name.floor_char_boundary(230)].trim_end_matches(['-', '.']);
        ObjectKey::new(
            if namespace.is_empty() { "default" } else { namespace },
            format!("{stem}.{unique:x}"),
        )
    }
}

impl Api {
    /// Writes the event whose name ends in `unique` for the `count`th time. It may have expired
    /// since the last time, and at the first it may exist already, from an earlier leader.
    pub async fn put_event(
        &self,
        new: NewEvent<'_>,
        unique: i128,
        count: u32,
    ) -> Result<(), ApiError> {
        let key = new.key(unique);
        // kubectl shows `lastTimestamp` only for an event that has been repeated.
        let patch = Patch::Merge(
            json!({ "message": new.message, "count": count.max(2), "lastTimestamp": Time(new.time) }),
        );
        let renew = || self.patch::<IgnoredAny>(Resource::EVENTS, &key, &patch);
        if count > 1 {
            match renew().await {
                Err(error) if error.is_denied() => {}
                result => return result.map(drop),
            }
        }
        match self.create_event_as(new, unique).await {
            Err(error) if error.kind == ErrorKind::AlreadyExists => renew().await.map(drop),
            result => result.map(drop),
        }
    }

    /// Returns the event's own namespace and name.
    pub async fn create_event(&self, new: NewEvent<'_>) -> Result<ObjectKey, ApiError> {
        let unique = new.time.as_nanosecond() + i128::from(fastrand::u16(..1000));
        self.create_event_as(new, unique).await
    }

    /// The same, with the number that ends the event's name.
    pub async fn create_event_as(
        &self,
        new: NewEvent<'_>,
        unique: i128,
    ) -> Result<ObjectKey, ApiError> {
        let ObjectKey { namespace, name } = &new.object.key;
        let key = new.key(unique);
        let text = |text: &str| Some(text.to_owned());
        let event = Event {
            metadata: ObjectMeta {
                namespace: text(&key.namespace),
                name: text(&key.name),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: text(new.resource.api_version),
                kind: text(new.resource.kind),
                namespace: text(namespace),
                name: text(name),
                uid: Some(new.object.uid.to_string()),
                ..ObjectReference::default()
            },
            type_: text(if new.is_warning { "Warning" } else { "Normal" }),
            reason: text(new.reason),
            message: text(new.message),
            source: Some(EventSource { component: text(new.component), host: None }),
            reporting_component: text(new.component),
            first_timestamp: Some(Time(new.time)),
            last_timestamp: Some(Time(new.time)),
            count: Some(1),
            ..Event::default()
        };
        self.create::<IgnoredAny>(Resource::EVENTS, &key.namespace, &event).await?;
        Ok(key)
    }
}
