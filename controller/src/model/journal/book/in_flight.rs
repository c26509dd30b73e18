//! Writes and calls that may still take effect, which the cache cannot show.

use std::time::Duration;

use smol_str::SmolStr;
use tokio::time::Instant;

use super::{Book, EntryId};

/// kube-apiserver gives up on a write after 34 s, whether or not its sender is still there.
const WRITE_LIFETIME: Duration = Duration::from_secs(35);
/// A flag may name any timeout, and a clock can overflow.
const LONGEST_CALL: Duration = Duration::from_hours(1);

impl Book {
    /// Keeps other entries from this handle until the cache shows its PV, or for one driver call.
    pub fn reserve_handle(&mut self, handle: &SmolStr, volume: &SmolStr, call: Duration) {
        let now = Instant::now();
        self.handles.retain(|_, (_, until)| now < *until);
        let until = now + WRITE_LIFETIME + call.min(LONGEST_CALL);
        self.handles.insert(handle.clone(), (volume.clone(), until));
    }

    pub fn release_handle(&mut self, handle: &SmolStr, volume: &SmolStr) {
        if self.handle_owner(handle) == Some(volume) {
            self.handles.remove(handle);
        }
    }

    /// The volume name for which a handle is reserved.
    pub fn handle_owner(&self, handle: &SmolStr) -> Option<&SmolStr> {
        let (volume, until) = self.handles.get(handle)?;
        (Instant::now() < *until).then_some(volume)
    }

    /// Notes that a write of these PVs may be under way, with nobody waiting for its answer.
    pub fn expect_late_pvs(&mut self, volumes: impl IntoIterator<Item = SmolStr>) {
        let now = Instant::now();
        self.late_pvs.retain(|_, until| now < *until);
        self.late_pvs.extend(volumes.into_iter().map(|volume| (volume, now + WRITE_LIFETIME)));
    }

    /// For how much longer such a write can land.
    pub fn late_pv(&self, volume: &SmolStr) -> Option<Duration> {
        crate::base::clock::time_until(*self.late_pvs.get(volume)?)
    }

    /// Notes that a DeleteVolume for the entry's `discard` may run for this long, unseen.
    pub fn expect_late_delete(&mut self, id: &EntryId, length: Duration) {
        if let Some(tracked) = self.entries.get_mut(id) {
            tracked.deleting_until = Some(Instant::now() + length.min(LONGEST_CALL));
        }
    }

    /// For how much longer it may.
    pub fn late_delete(&self, id: &EntryId) -> Option<Duration> {
        crate::base::clock::time_until(self.get(id)?.deleting_until?)
    }
}
