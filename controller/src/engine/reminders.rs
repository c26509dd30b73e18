//! Repeats the warnings that still hold, because kube-apiserver drops events after an hour.

use std::time::Duration;

use super::events::{EventReason, Notice};
use super::{Halt, State, View};
use crate::model::queue::{Item, Key, Stage};

impl State {
    /// Called once in every `period`.
    pub fn repeat_events(&self, period: Duration) {
        for (key, item) in self.queue.iter() {
            let notice = match item.stage {
                Stage::Waiting(_) => self.notice_of_wait(key),
                // A short back-off writes an event with each attempt anyway.
                _ if item.since.instant.elapsed() >= period / 2 => {
                    self.notice_of_failure(key, item)
                }
                _ => None,
            };
            if let Some(notice) = notice {
                self.events.write(notice);
            }
        }
    }

    fn notice_of_wait(&self, key: &Key) -> Option<Notice> {
        match (self.planner)(&View::new(self), key) {
            Err(Halt::Wait { notice: Some(notice), .. }) => Some(*notice),
            _ => None,
        }
    }

    fn notice_of_failure(&self, key: &Key, item: &Item) -> Option<Notice> {
        let failure = item.current_failure()?;
        let (reason, claim) = match key {
            Key::Provision(claim) => (EventReason::ProvisioningFailed, &claim.key),
            Key::Expand(claim) => (EventReason::VolumeResizeFailed, claim),
            Key::Modify(claim) => (EventReason::VolumeModifyFailed, claim),
            Key::Reclaim(name) => {
                let volume = self.cache.volumes.named(name)?;
                return Some(EventReason::VolumeFailedDelete.on_volume(&volume.meta.id, failure));
            }
            Key::ReleaseSource(_)
            | Key::Journal(_)
            | Key::PossibleLeak(_)
            | Key::Attachment(_)
            | Key::Snapshot(..)
            | Key::ReleaseVolume(_) => return None,
        };
        let claim = &self.cache.claims.get(claim)?.meta.id;
        // A later claim of the same name has nothing to do with an earlier one's cleanup.
        if matches!(key, Key::Provision(failed) if failed != claim) {
            return None;
        }
        Some(reason.on_claim(claim, format!("The last attempt failed: {failure}")))
    }
}
