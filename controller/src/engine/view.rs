//! The state as a plan sees it.

use std::cell::RefCell;
use std::sync::Arc;

use chandler_crds::Reason;
use smol_str::SmolStr;

use super::{Halt, State, Takeover};
use crate::cache::{
    Attachment, AttributesClass, Claim, Class, Grant, Node, Registration, Snapshot, Volume,
};
use crate::cluster::ObjectKey;
use crate::config::Part;
use crate::queue::Topic;
use crate::settings::Settings;
use crate::topology::TopologyIndex;

/// Reads the state and notes each topic that was read, found or not.
pub struct View<'a> {
    pub settings: &'a Settings,
    /// For what has no topic: its owner must touch the keys that a change concerns.
    pub state: &'a State,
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
        self.depend_on(Topic::Handle(handle.clone()));
        self.state.cache.indexes.volumes_by_handle.get(handle)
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

    /// The names of the Pending pods that use a claim.
    pub fn pending_pods(&self, claim: &ObjectKey) -> impl Iterator<Item = &'a SmolStr> + use<'a> {
        self.depend_on(Topic::Pods(claim.clone()));
        self.state.cache.indexes.pods_by_claim.get(claim)
    }

    /// Waits until the volume name has no open entry, and its end is stored or cannot be.
    pub fn journal_is_clear_of(&self, volume: &SmolStr) -> Result<(), Halt> {
        self.depend_on(Topic::Journal(volume.clone()));
        match self.state.journal.is_busy_with(volume) {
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
        match self.state.takeover(part).and_then(Takeover::calls_left) {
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
        self.depend_on(Topic::Takeover);
        if self.state.takeover(part).is_some_and(|takeover| !takeover.is_caught_up) {
            let message = "the cluster is being listed again after a change of leader";
            return Err(Halt::blocked(Reason::AwaitingTakeover, message));
        }
        Ok(())
    }
}
