//! What is written to a content's status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Map, Value, json};

use crate::cache::content::{Member, Source};
use crate::cache::{Content, ContentKind};
use crate::clients::cluster::GROUPS_V1BETA1;
use crate::engine::events::EventReason;
use crate::model::queue::Problem;
use crate::model::snapshotter::Answer;

/// The fields that an answer changes. The handles, the time and the size are written once.
pub(super) fn answered(
    content: &Content,
    answer: &Answer,
    api_version: &str,
    now: Timestamp,
) -> Map<String, Value> {
    let (status, time) = (&content.status, answer.time.unwrap_or(now));
    let mut fields = Map::new();
    let mut set = |is_due: bool, field: &str, value: Value| {
        if is_due {
            fields.insert(field.to_owned(), value);
        }
    };
    set(status.ready != Some(answer.is_ready), "readyToUse", json!(answer.is_ready));
    set(status.error.is_some(), "error", Value::Null);
    match content.kind {
        ContentKind::Single => {
            let nanoseconds = i64::try_from(time.as_nanosecond()).unwrap_or_default();
            set(status.handle.is_none(), "snapshotHandle", json!(answer.handle));
            set(!status.has_time, "creationTime", json!(nanoseconds));
            set(!status.has_size && answer.size.is_some(), "restoreSize", json!(answer.size));
            let joins_group = status.group.is_none() && answer.group.is_some();
            set(joins_group, "volumeGroupSnapshotHandle", json!(answer.group));
        }
        ContentKind::Group => {
            set(status.handle.is_none(), "volumeGroupSnapshotHandle", json!(answer.handle));
            set(!status.has_time, "creationTime", json!(Time(time)));
            // The snapshot controller keeps copying this list to the members, so it must be current.
            let (field, members) = member_list(answer, api_version);
            let is_known = |member: &Member| status.members.contains(member);
            let is_dynamic = matches!(content.source, Source::Volumes(_));
            set(is_dynamic && !members.iter().all(is_known), field, json!(members));
        }
    }
    fields
}

fn member_list(answer: &Answer, api_version: &str) -> (&'static str, Vec<Member>) {
    if api_version != GROUPS_V1BETA1 {
        return ("volumeSnapshotInfoList", answer.members.clone());
    }
    let pair = |member: &Member| Member {
        volume_handle: member.volume_handle.clone(),
        snapshot_handle: member.snapshot_handle.clone(),
        ..Member::default()
    };
    ("volumeSnapshotHandlePairList", answer.members.iter().map(pair).collect())
}

/// The fields that say that a snapshot exists, each set to go.
pub(super) fn deleted(kind: ContentKind) -> Value {
    match kind {
        ContentKind::Single => json!({
            "snapshotHandle": null, "readyToUse": null, "creationTime": null, "restoreSize": null,
        }),
        ContentKind::Group => json!({
            "volumeGroupSnapshotHandle": null, "readyToUse": null, "creationTime": null, "error": null,
        }),
    }
}

/// The event's reason, and the message that it and `status.error` have.
pub(super) fn error(content: &Content, problem: &Problem) -> (EventReason, String) {
    use EventReason::*;
    let is_create = matches!(content.source, Source::Volumes(_)) && content.status.handle.is_none();
    let reason = match (content.kind, is_create) {
        (ContentKind::Single, true) => SnapshotCreationFailed,
        (ContentKind::Single, false) => SnapshotContentCheckandUpdateFailed,
        (ContentKind::Group, true) => GroupSnapshotCreationFailed,
        (ContentKind::Group, false) => GroupSnapshotContentCheckandUpdateFailed,
    };
    let (noun, cause) = (content.kind.noun(), &problem.message);
    let message = match is_create {
        true => format!("Failed to create {noun}: {cause}"),
        false => format!("Failed to check and update {noun} content: {cause}"),
    };
    (reason, message)
}

pub(super) fn shows_error(content: &Content, problem: &Problem) -> bool {
    content.status.error.as_deref() == Some(&error(content, problem).1)
}
