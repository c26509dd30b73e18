//! Where an entry comes from, which decides what it can prove about its volume.
//!
//! A backup tool copies an object with everything that we wrote into it. So each object is stamped
//! with the UID of its namespace, which a copy in another cluster does not match.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::Entry;
use crate::clients::cluster::Uid;

/// Within this time of its last request, an object is stored or given up on.
const STORED_WITHIN: SignedDuration = SignedDuration::from_mins(2);
/// In this much time, a claim can have been served and used without us.
pub const TRUSTED_AGE: std::time::Duration = std::time::Duration::from_hours(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// This leader opened it, for a claim that was created at this time.
    ThisTerm { claim_created: Timestamp },
    /// An earlier leader in this cluster did. Since then etcd may have been restored.
    EarlierTerm,
    /// Its object may be a copy.
    Unknown,
    /// Its object is a copy, and its volume may be in use where the original was.
    OtherCluster,
}

impl Origin {
    /// The origin of an object's entries, from its stamp and its creation time.
    pub fn of_object(
        here: Option<&Uid>,
        stamp: Option<&Uid>,
        created: Timestamp,
        entries: &[Entry],
    ) -> Self {
        let is_recreated =
            entries.iter().any(|entry| created.duration_since(entry.opened.0) > STORED_WITHIN);
        match (here, stamp) {
            (Some(here), Some(stamp)) if here != stamp => Self::OtherCluster,
            (Some(_), Some(_)) if !is_recreated => Self::EarlierTerm,
            _ => Self::Unknown,
        }
    }

    pub fn is_here(self) -> bool {
        matches!(self, Self::ThisTerm { .. } | Self::EarlierTerm)
    }

    pub fn is_inherited(self) -> bool {
        !matches!(self, Self::ThisTerm { .. })
    }
}
