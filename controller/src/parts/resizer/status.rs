//! Writes to a claim's status, each guarded by the version that it was decided on.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Serialize;
use serde_json::{Value, json};

use crate::cache::{Claim, ConditionType};
use crate::clients::cluster::ErrorKind;
use crate::engine::Job;
use crate::model::queue::Failure;

const MAX_CONFLICTS: u32 = 8;

/// A patch of a claim's status that leaves alone whatever it does not name.
pub(super) struct StatusPatch<'a> {
    /// The version that the patch applies to.
    pub claim: &'a Claim,
    body: Value,
    conditions: Vec<Value>,
}

impl<'a> StatusPatch<'a> {
    pub fn new(claim: &'a Claim) -> Self {
        Self { claim, body: json!({ "status": {} }), conditions: Vec::new() }
    }

    pub fn field(mut self, name: &str, value: impl Serialize) -> Self {
        self.body["status"][name] = json!(value);
        self
    }

    pub fn remove_field(self, name: &str) -> Self {
        self.field(name, Value::Null)
    }

    pub fn remove_storage(self, name: &str) -> Self {
        self.storage(name, Value::Null)
    }

    /// Sets the `storage` entry of a field.
    pub fn storage(self, name: &str, value: impl Serialize) -> Self {
        self.field(name, json!({ "storage": value }))
    }

    pub fn annotation(mut self, name: &str, value: Option<&str>) -> Self {
        self.body["metadata"]["annotations"][name] = json!(value);
        self
    }

    /// Sets one of the expansion's conditions.
    pub fn condition(mut self, kind: ConditionType, message: Option<&str>) -> Self {
        self.conditions.push(json!({ "type": kind, "status": "True", "message": message, "lastTransitionTime": now() }));
        self
    }

    /// Sets one of the modification's conditions, whose transition time moves only with its reason.
    pub fn probed_condition(
        mut self,
        kind: ConditionType,
        reason: Option<&str>,
        message: &str,
    ) -> Self {
        let mut condition = json!({ "type": kind, "status": "True", "reason": reason, "message": message, "lastProbeTime": now() });
        if self
            .claim
            .condition(kind)
            .is_none_or(|known| known.status != "True" || known.reason.as_deref() != reason)
        {
            condition["lastTransitionTime"] = json!(now());
        }
        self.conditions.push(condition);
        self
    }

    pub fn without(mut self, kinds: &[ConditionType]) -> Self {
        let present = kinds.iter().filter(|&&kind| self.claim.condition(kind).is_some());
        self.conditions.extend(present.map(|kind| json!({ "type": kind, "$patch": "delete" })));
        self
    }

    fn into_body(mut self) -> Value {
        if !self.conditions.is_empty() {
            self.body["status"]["conditions"] = self.conditions.into();
        }
        self.body
    }

    /// Writes a decision. A conflict voids it, and the operation is planned again.
    pub async fn write(self, job: &Job) -> Result<Claim, Failure> {
        let claim = self.claim;
        Ok(job.patch_status(&claim.meta, self.into_body(), Some(&claim.meta.version)).await?)
    }
}

/// Writes the result of a driver call. It is true whatever others have written meanwhile, so on
/// a conflict the patch is made again from the claim as it is now.
pub(super) async fn record(
    job: &Job,
    mut claim: Claim,
    patch: impl Fn(StatusPatch) -> StatusPatch,
) -> Result<(), Failure> {
    for _ in 0..MAX_CONFLICTS {
        let body = patch(StatusPatch::new(&claim)).into_body();
        match job.patch_status::<Claim>(&claim.meta, body, Some(&claim.meta.version)).await {
            Err(error) if error.kind == ErrorKind::Conflict => {}
            result => return Ok(result.map(drop)?),
        }
        let live = job.fetch::<Claim>(claim.meta.key()).await?;
        claim = live.filter(|live| live.meta.id == claim.meta.id).ok_or_else(Failure::stale)?;
    }
    Err(Failure::stale())
}

fn now() -> Time {
    Time(crate::base::clock::now())
}
