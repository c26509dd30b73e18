//! What a per-node instance writes on the claims that it hands back, for the other instances.
//!
//! Each instance publishes only its own node's capacity, so all of them must hear of a refused pod
//! to steer it. They all watch claims, and none of them watches pods.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

/// The annotation is a stored format: see `docs/capacity.md`. Its claim's owner can write one too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Refusal {
    pub pod: SmolStr,
    /// The class and the bytes of each claim that needs room.
    pub claims: Vec<(SmolStr, i64)>,
    /// Whether each claim fitted alone on the node, and only their sum did not.
    #[serde(default)]
    pub in_doubt: bool,
    /// The segments in which a trial has failed, the latest last.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_in: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub avoid: Option<Avoid>,
}

/// The segments that are to turn the pod away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Avoid {
    /// All that report less than its claims need together.
    Short,
    /// Those in which a trial has failed.
    Failed,
}

impl Refusal {
    /// Above what an instance writes.
    const MAX_BYTES: usize = 32 << 10;
    /// With more, a forged one could have every node turn away even the smallest claims.
    pub const MAX_CLAIMS: usize = 32;

    pub(super) fn parse(text: &str) -> Option<Self> {
        let text = Some(text).filter(|text| text.len() <= Self::MAX_BYTES)?;
        let refusal: Self = serde_json::from_str(text).ok()?;
        let is_valid = refusal.claims.len() <= Self::MAX_CLAIMS
            && refusal.claims.iter().all(|(_, bytes)| *bytes >= 0);
        is_valid.then_some(refusal)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_annotation_that_no_instance_would_write_is_ignored() {
        let with = |count, bytes: i64| json!({ "pod": "web", "claims": vec![("local", bytes); count], "avoid": "Short" });
        assert!(Refusal::parse(&with(32, 1).to_string()).is_some());
        for wrong in [with(33, 1), with(2, -1), json!({ "pod": "web" }), json!("web")] {
            assert_eq!(Refusal::parse(&wrong.to_string()), None, "{wrong}");
        }
    }
}
