//! Creates Kubernetes events.

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;

use super::{Api, ApiError, ObjectId, ObjectKey, Resource};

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

impl Api {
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
        // A name has at most 253 characters, and a label may not end in a dash.
        let stem = name[..name.floor_char_boundary(230)].trim_end_matches(['-', '.']);
        let key = ObjectKey::new(
            if namespace.is_empty() { "default" } else { namespace },
            format!("{stem}.{unique:x}"),
        );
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
