//! The state as a plan sees it.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use chandler_crds::Reason;
use smol_str::SmolStr;

use super::{Halt, State, Takeover};
use crate::base::part::Part;
use crate::cache::settings::Settings;
use crate::cache::topology::TopologyIndex;
use crate::cache::{
    Attachment, AttributesClass, Claim, Class, Content, ContentKind, Coverage, Grant,
    JournalObject, Kind, Node, Pod, Registration, Snapshot, SnapshotClass, Source, Volume,
};
use crate::clients::cluster::{ObjectKey, Uid};
use crate::model::attacher::Call;
use crate::model::capacity::Tracker;
use crate::model::capacity::placement::demand::Demand;
use crate::model::capacity::placement::trials::Trial;
use crate::model::journal::{Book, EntryId, TrackedEntry};
use crate::model::queue::{Key, Topic};
use crate::model::resizer::{LastCalls, LivePods};
use crate::model::snapshotter::SnapshotterMemory;

/// No topic tells when another operation's attempt is over, so it is looked at this often.
const RECHECK: Duration = Duration::from_secs(1);

/// Reads the state and notes each topic that was read, found or not. A plan has no other way to
/// the state, so whatever it reads also wakes it.
pub struct View<'a> {
    pub settings: &'a Settings,
    state: &'a State,
    topics: RefCell<Vec<Topic>>,
}

impl<'a> View<'a> {
    pub fn new(state: &'a State) -> Self {
        Self { settings: &state.settings, state, topics: RefCell::default() }
    }

    pub fn depend_on(&self, topic: Topic) {
        self.topics.borrow_mut().push(topic);
    }

    pub(super) fn into_topics(self) -> Vec<Topic> {
        let mut topics = self.topics.into_inner();
        topics.sort_unstable();
        topics.dedup();
        topics
    }

    pub fn claim(&self, key: &ObjectKey) -> Option<&'a Arc<Claim>> {
        self.depend_on(Topic::Claim(key.clone()));
        self.state.cache.claims.get(key)
    }

    pub fn volume(&self, name: &SmolStr) -> Option<&'a Arc<Volume>> {
        self.depend_on(Topic::Volume(name.clone()));
        self.state.cache.volumes.named(name)
    }

    pub fn volumes_with_handle(
        &self,
        handle: &SmolStr,
    ) -> impl Iterator<Item = &'a Arc<Volume>> + use<'a> {
        self.depend_on(Topic::Handle(crate::cache::in_tree::handle::key(handle).into()));
        self.state.cache.indexes.volumes_with_handle(handle)
    }

    pub fn class(&self, name: &SmolStr) -> Option<&'a Arc<Class>> {
        self.depend_on(Topic::Class(name.clone()));
        self.state.cache.classes.named(name)
    }

    pub fn attributes_class(&self, name: &SmolStr) -> Option<&'a Arc<AttributesClass>> {
        self.depend_on(Topic::AttributesClass(name.clone()));
        self.state.cache.attributes_classes.named(name)
    }

    pub fn node(&self, name: &SmolStr) -> Option<&'a Arc<Node>> {
        self.depend_on(Topic::Node(name.clone()));
        self.state.cache.nodes.named(name)
    }

    /// The driver's entry in a node's CSINode.
    pub fn registration(&self, node: &SmolStr) -> Option<&'a Registration> {
        self.depend_on(Topic::Node(node.clone()));
        self.state.cache.csi_nodes.named(node)?.registration.as_ref()
    }

    pub fn topology(&self) -> &'a TopologyIndex {
        self.depend_on(Topic::Topology);
        &self.state.cache.indexes.topology
    }

    pub fn snapshot(&self, key: &ObjectKey) -> Option<&'a Arc<Snapshot>> {
        self.depend_on(Topic::Snapshot(key.clone()));
        self.state.cache.snapshots.get(key)
    }

    pub fn content(&self, kind: ContentKind, name: &SmolStr) -> Option<&'a Arc<Content>> {
        self.depend_on(Topic::Content(kind, name.clone()));
        self.state.cache.content(kind, name)
    }

    pub fn snapshot_class(&self, kind: ContentKind, name: &SmolStr) -> Option<&'a SnapshotClass> {
        self.depend_on(Topic::SnapshotClass(kind, name.clone()));
        let cache = &self.state.cache;
        match kind {
            ContentKind::Single => cache.single_classes.named(name).map(|record| &record.0),
            ContentKind::Group => cache.group_classes.named(name).map(|record| &record.0),
        }
    }

    /// A group content that has this handle.
    pub fn group(&self, handle: &SmolStr) -> Option<&'a Arc<Content>> {
        self.depend_on(Topic::Group(handle.clone()));
        let cache = &self.state.cache;
        let mut names = cache.indexes.contents_by_handle.get(&(ContentKind::Group, handle.clone()));
        cache.content(ContentKind::Group, names.next()?)
    }

    pub fn grants(&self, namespace: &SmolStr) -> impl Iterator<Item = &'a Arc<Grant>> + use<'a> {
        self.depend_on(Topic::Grants(namespace.clone()));
        self.state.cache.grants.in_namespace(namespace)
    }

    /// The attachments, of any driver, that name a PV.
    pub fn attachments(
        &self,
        volume: &SmolStr,
    ) -> impl Iterator<Item = &'a Arc<Attachment>> + use<'a> {
        self.depend_on(Topic::Attachments(volume.clone()));
        self.state.cache.indexes.attachments_by_volume.get(volume)
    }

    pub fn attachment(&self, name: &SmolStr) -> Option<&'a Arc<Attachment>> {
        self.depend_on(Topic::Attachment(name.clone()));
        self.state.cache.attachments.named(name)
    }

    pub fn has_csi_node(&self, node: &SmolStr) -> bool {
        self.depend_on(Topic::Node(node.clone()));
        self.state.cache.csi_nodes.named(node).is_some()
    }

    /// The Pending pods that use a claim.
    pub fn pending_pods(&self, claim: &ObjectKey) -> impl Iterator<Item = &'a Arc<Pod>> + use<'a> {
        self.depend_on(Topic::Pods(claim.clone()));
        let (cache, namespace) = (&self.state.cache, claim.namespace.clone());
        let names = cache.indexes.pods_by_claim.get(claim);
        names.filter_map(move |name| {
            cache.pods.get(&ObjectKey::new(namespace.clone(), name.clone()))
        })
    }

    /// The unbound claims that are to be copied from a source.
    pub fn unbound_copies(&self, source: &Source) -> impl Iterator<Item = &'a ObjectKey> + use<'a> {
        self.depend_on(Topic::Source(Box::new(source.clone())));
        self.state.cache.indexes.claims_by_source.get(source)
    }

    pub fn journal_object(&self, key: &ObjectKey) -> Option<&'a Arc<JournalObject>> {
        self.depend_on(Topic::JournalObject(key.name.clone()));
        self.state.cache.journals.get(key)
    }

    /// How far the records of a kind can be trusted.
    pub fn coverage(&self, kind: Kind) -> Coverage {
        self.depend_on(Topic::Coverage(kind));
        self.state.cache.coverage(kind)
    }

    pub fn takeover(&self, part: Part) -> Option<Takeover> {
        self.depend_on(Topic::Takeover);
        self.state.takeover(part)
    }
}

/// What a part knows beyond the cache.
impl<'a> View<'a> {
    /// The journal, for what it says about this volume name.
    pub fn journal(&self, volume: &SmolStr) -> &'a Book {
        self.depend_on(Topic::Journal(volume.clone()));
        &self.state.provisioner.journal
    }

    pub fn open_entry(&self, claim: &Uid) -> Option<(&'a EntryId, &'a TrackedEntry)> {
        self.journal(&self.settings.volume_name(claim)).open_entry_of(claim)
    }

    /// For how much longer an open entry keeps a source.
    pub fn journal_holds(&self, source: &Source) -> Option<Duration> {
        self.depend_on(Topic::Source(Box::new(source.clone())));
        self.state.provisioner.journal.holds(source)
    }

    /// Why a journal object cannot be read, if it cannot.
    pub fn unreadable_journal(&self, object: &SmolStr) -> Option<&'a String> {
        self.depend_on(Topic::JournalObject(object.clone()));
        self.state.provisioner.journal.unreadable.get(object)
    }

    /// Whether a snapshot has the provisioner's finalizer.
    pub fn is_protected(&self, snapshot: &ObjectKey) -> bool {
        self.depend_on(Topic::Snapshot(snapshot.clone()));
        self.state.provisioner.protected_snapshots.contains(snapshot)
    }

    /// The capacity tracker, for what it says about this class.
    pub fn capacity(&self, class: &SmolStr) -> Option<&'a Tracker> {
        self.depend_on(Topic::Capacity(class.clone()));
        self.state.provisioner.capacity.as_ref()
    }

    /// The room that these distinct claims still need, if Available PVs serve all that they can.
    pub fn demand(&self, claims: Vec<ObjectKey>) -> Demand {
        claims.iter().for_each(|claim| self.depend_on(Topic::Claim(claim.clone())));
        let demand = self.state.demand(claims.into_iter());
        demand.shape.0.iter().for_each(|own| self.depend_on(Topic::Capacity(own.class.clone())));
        match &self.state.provisioner.capacity {
            Some(tracker) => demand.at_best(&self.state.cache, &tracker.ledger),
            None => demand,
        }
    }

    /// The trial that a claim or a stand-in takes part in.
    pub fn trial(&self, claim: &Uid) -> Option<&'a Trial> {
        self.depend_on(Topic::Trial(claim.clone()));
        self.state.provisioner.trial(claim)
    }

    /// Whether the backend disagrees with an attachment.
    pub fn is_forced(&self, attachment: &SmolStr) -> bool {
        self.depend_on(Topic::Attachment(attachment.clone()));
        self.state.attacher.forced.contains(attachment)
    }

    /// The call about an attachment that the previous leader may have left running.
    pub fn call_in_doubt(&self, attachment: &SmolStr) -> Option<Call> {
        self.depend_on(Topic::Attachment(attachment.clone()));
        self.state.attacher.in_doubt.get(attachment).copied()
    }

    /// These change only with the claim, or by the operation that reads them.
    pub fn last_resize_calls(&self, claim: &ObjectKey) -> LastCalls {
        self.depend_on(Topic::Claim(claim.clone()));
        self.state.resizer.last_calls(claim)
    }

    /// What it has of a content changes only by that content's own operation.
    pub fn snapshotter(&self) -> &'a SnapshotterMemory {
        &self.state.snapshotter
    }

    /// The live pods of the claim's namespace, if they are watched.
    pub fn live_pods(&self, claim: &ObjectKey) -> Option<&'a LivePods> {
        self.depend_on(Topic::Pods(claim.clone()));
        self.state.resizer.pods.get(&claim.namespace)
    }
}

/// Guards, at which a plan stops with `?`.
impl View<'_> {
    /// Waits while another operation has an attempt under way.
    pub fn outwait_attempt(&self, other: &Key, reason: Reason, message: &str) -> Result<(), Halt> {
        if self.state.queue.is_busy(other) {
            return Err(Halt::blocked_for(RECHECK, reason, message));
        }
        Ok(())
    }

    /// Waits until the volume name has no open entry, and its end is stored or cannot be.
    pub fn journal_is_clear_of(&self, volume: &SmolStr) -> Result<(), Halt> {
        match self.journal(volume).is_busy_with(volume) {
            true => Err(Halt::blocked(
                Reason::AwaitingJournal,
                format!("the journal still has an entry for {volume}"),
            )),
            false => Ok(()),
        }
    }

    /// Waits for the driver. A step that calls it passes through here.
    pub fn driver_is_up(&self) -> Result<(), Halt> {
        self.depend_on(Topic::Driver);
        match self.state.driver_up {
            true => Ok(()),
            false => Err(Halt::blocked(
                Reason::DriverUnavailable,
                "the driver does not answer on its socket",
            )),
        }
    }

    /// Waits for the part's predecessor, whose call about this very object may be running.
    pub fn outwait_predecessor(&self, part: Part, call: &str) -> Result<(), Halt> {
        match self.takeover(part).and_then(Takeover::calls_left) {
            Some(left) => Err(Halt::blocked_for(
                left,
                Reason::AwaitingTakeover,
                format!("the previous leader may have left a {call} call running"),
            )),
            None => Ok(()),
        }
    }

    /// Waits until the cache has what the part's predecessor wrote.
    pub fn is_caught_up(&self, part: Part) -> Result<(), Halt> {
        if self.takeover(part).is_some_and(|takeover| !takeover.is_caught_up) {
            let message = "the cluster is being listed again after a change of leader";
            return Err(Halt::blocked(Reason::AwaitingTakeover, message));
        }
        Ok(())
    }
}
