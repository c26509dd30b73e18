//! PersistentVolumes.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1 as core;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::in_tree::{self, Source, Translation, Untranslatable, ZoneLabels};
use super::index::Indexed;
use super::intern::{Intern, share_text};
use super::meta::{Storage, WireMeta, non_empty, wire};
use super::scheduling::{Label, NodeSelector};
use super::settings::Settings;
use super::topology::{Labels, Segment};
use super::{Annotations, Cache, Claim, Meta, Owner, Record};
use crate::base::in_tree::InTreePlugin;
use crate::base::names::IDENTITY_ATTRIBUTE;
use crate::clients::cluster::{ObjectId, ObjectKey, Resource};

/// A PV of any driver. Only this driver's keep their CSI source, which for a PV of its in-tree
/// plugin is a translation.
#[derive(Debug, PartialEq)]
pub struct Volume {
    pub meta: Meta,
    pub owner: Owner,
    pub translation: Translation,
    /// Whether deleting it is our job. Another provisioner may have made a PV of our driver.
    pub reclaimed_by_us: bool,
    pub phase: VolumePhase,
    pub policy: ReclaimPolicy,
    pub claim: Option<ObjectId>,
    pub class: Option<SmolStr>,
    pub capacity: i64,
    pub csi: Option<CsiVolume>,
    /// The segments that its node affinity names.
    pub affinity: Arc<[Segment]>,
    pub deletion_secret: DeletionSecret,
    pub modify_secret: Option<Box<ObjectKey>>,
    pub has_pre_resize_capacity: bool,
    /// Whether recovery wrote it with policy Retain, for an operator to look at.
    pub recovered: bool,
    /// In per-node mode, whether its affinity admits this node.
    is_local: bool,
    /// Set while it is Available.
    offer: Option<Box<Offer>>,
}

/// What decides, beside its class and size, whether the scheduler gives a claim an Available PV.
#[derive(Debug, PartialEq)]
struct Offer {
    access_modes: Arc<[AccessMode]>,
    mode: VolumeMode,
    attributes_class: Option<SmolStr>,
    nodes: Option<NodeSelector>,
}

/// What a driver call needs to know of a volume.
#[derive(Clone, Debug, PartialEq)]
pub struct CsiVolume {
    pub handle: SmolStr,
    pub traits: Arc<VolumeTraits>,
}

/// The part that the volumes of a class have in common, with most drivers.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct VolumeTraits {
    pub fs_type: SmolStr,
    pub read_only: bool,
    pub attributes: Box<[(SmolStr, SmolStr)]>,
    pub mount_options: Box<[SmolStr]>,
    pub access_modes: Arc<[AccessMode]>,
    pub mode: VolumeMode,
    pub publish_secret: Option<Box<ObjectKey>>,
    pub expand_secret: Option<Box<ObjectKey>>,
}

/// Which secret DeleteVolume gets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeletionSecret {
    None,
    Named(Box<ObjectKey>),
    /// The PV does not say, so its class decides.
    FromClass,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum VolumePhase {
    #[default]
    Pending,
    Available,
    Bound,
    Released,
    #[serde(other)]
    Failed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReclaimPolicy {
    Delete,
    /// Also stands for Recycle, and for any policy yet to be invented: none deletes.
    #[default]
    #[serde(other)]
    Retain,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum VolumeMode {
    Block,
    #[default]
    #[serde(other)]
    Filesystem,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum AccessMode {
    ReadWriteOnce,
    ReadWriteOncePod,
    ReadOnlyMany,
    ReadWriteMany,
    #[serde(other)]
    Unrecognised,
}

impl Volume {
    pub fn is_claimed_by(&self, claim: &ObjectId) -> bool {
        self.claim.as_ref() == Some(claim)
    }

    /// Whether its volume may be the one with this handle.
    pub fn has_handle(&self, handle: &str) -> bool {
        self.csi.as_ref().is_some_and(|csi| in_tree::handle::may_be_same(&csi.handle, handle))
    }

    /// Whether it is Available, and the scheduler would give it to the claim on a node in reach.
    pub fn is_on_offer_to(&self, claim: &Claim) -> bool {
        let Some(offer) = &self.offer else { return false };
        let is_for_claim = |reserved: &ObjectId| {
            reserved.key == *claim.meta.key()
                && (reserved.uid == claim.meta.id.uid || !self.claim_is_recorded())
        };
        self.class == claim.class
            && self.claim.as_ref().is_none_or(is_for_claim)
            && claim.request.is_ok_and(|bytes| bytes <= self.capacity)
            && offer.mode == claim.volume_mode
            && offer.attributes_class == claim.changes().wanted_attributes
            && claim.access_modes.iter().all(|mode| offer.access_modes.contains(mode))
    }

    pub fn is_on_offer_at(&self, node: &SmolStr, labels: &Labels) -> bool {
        let nodes = self.offer.as_ref().map(|offer| offer.nodes.as_ref());
        nodes.is_some_and(|nodes| nodes.is_none_or(|nodes| nodes.admits(node, labels)))
    }

    /// Its entry in an index of the names of Available PVs by class.
    pub fn offer_by_class(&self) -> Option<(SmolStr, SmolStr)> {
        self.offer.as_ref().and(self.class.clone()).map(|class| (class, self.meta.name().clone()))
    }

    /// Its entries in an index of them by class and a label of their nodes, or the empty label.
    pub fn offers_by_label(&self) -> Vec<((SmolStr, Label), SmolStr)> {
        let Some((offer, class)) = self.offer.as_ref().zip(self.class.as_ref()) else {
            return Vec::new();
        };
        let labels = offer.nodes.as_ref().and_then(NodeSelector::telling_labels);
        let labels = labels.unwrap_or_else(|| vec![Label::default()]);
        labels.into_iter().map(|label| ((class.clone(), label), self.meta.name().clone())).collect()
    }

    /// Whether its claim is gone and its policy says to delete it.
    pub fn is_due_for_deletion(&self) -> bool {
        self.phase == VolumePhase::Released
            && self.policy == ReclaimPolicy::Delete
            && self.claim_is_recorded()
    }

    /// An administrator rescues a Released PV by clearing its claimRef, or the UID in it, and the
    /// phase follows only later.
    fn claim_is_recorded(&self) -> bool {
        self.claim.as_ref().is_some_and(|claim| claim.uid != Default::default())
    }
}

impl Indexed for Volume {
    fn term(&self) -> Option<&str> {
        self.csi.as_ref().map(|csi| in_tree::handle::key(&csi.handle))
    }
}

impl Record for Volume {
    const RESOURCE: Resource = Resource::VOLUMES;
    type Wire = WireVolume;

    fn fold(WireVolume { metadata, mut spec, status }: WireVolume, settings: &Settings) -> Self {
        let annotations = &metadata.annotations;
        let in_tree_source = settings.in_tree.and_then(|plugin| spec.take_source(plugin));
        let owner = match &spec.csi {
            Some(csi) if csi.driver == settings.driver => Owner::Us,
            None if in_tree_source.is_some() => Owner::InTree,
            _ => Owner::Other,
        };
        let names_us = |name: &SmolStr| Owner::of(name, settings) != Owner::Other;
        let is_migrated_to_us = annotations.migrated_to.as_ref().is_some_and(names_us);
        let reclaimed_by_us = match &annotations.provisioned_by {
            Some(provisioner) => names_us(provisioner) || is_migrated_to_us,
            None => owner == Owner::Us || is_migrated_to_us,
        };
        let nodes = spec.node_affinity.take().map(|affinity| affinity.required);
        let is_on_offer =
            status.phase == VolumePhase::Available && metadata.deletion_timestamp.is_none();
        let offer = is_on_offer.then(|| Offer {
            access_modes: spec.access_modes.clone().interned(),
            mode: spec.volume_mode,
            attributes_class: non_empty(spec.volume_attributes_class_name.take()),
            nodes: nodes.clone(),
        });
        let translation = match in_tree_source.map(|it| spec.translate(it, &metadata, settings)) {
            None => Translation::Unneeded,
            Some(Ok(())) if is_migrated_to_us => Translation::Marked,
            Some(Ok(())) => Translation::Unmarked,
            Some(Err(why)) => Translation::Failed(why),
        };
        let local = settings.node.as_ref().filter(|node| !node.segment.is_empty());
        let is_local = local.is_none_or(|node| match settings.in_tree {
            Some(plugin) if owner == Owner::InTree => {
                in_tree::is_in_reach(plugin, node, nodes.as_ref(), &metadata.labels)
            }
            _ => nodes.as_ref().is_none_or(|nodes| nodes.admits(&node.name, &node.segment)),
        });
        // An in-tree PV's affinity has other keys than the driver's segments.
        let nodes = nodes.filter(|_| owner == Owner::Us);
        Self {
            meta: metadata.fold(settings),
            owner,
            translation,
            reclaimed_by_us: reclaimed_by_us && owner != Owner::Other,
            phase: status.phase,
            policy: spec.persistent_volume_reclaim_policy,
            claim: spec.claim_ref.take(),
            class: non_empty(annotations.beta_class.clone().or(spec.storage_class_name.take()))
                .interned(),
            capacity: spec.capacity.bytes().unwrap_or(0),
            is_local,
            affinity: nodes.iter().flat_map(NodeSelector::segments).collect::<Arc<_>>().interned(),
            offer: offer.map(Box::new),
            deletion_secret: deletion_secret(annotations),
            modify_secret: secret(
                &annotations.modify_secret_namespace,
                &annotations.modify_secret_name,
            ),
            has_pre_resize_capacity: annotations.pre_resize_capacity.is_some(),
            recovered: annotations.recovered.is_some(),
            csi: if owner == Owner::Other { None } else { spec.into_csi() },
        }
    }

    fn meta(&self) -> &Meta {
        &self.meta
    }

    fn share_names(&mut self, cache: &Cache) {
        let name = &mut self.meta.id.key.name;
        if let Some(attachment) = cache.indexes.attachments_by_volume.get(name).next() {
            attachment.volume_name().inspect(|known| share_text(name, known));
            if let Some((csi, known)) = self.csi.as_mut().zip(attachment.published.last()) {
                share_text(&mut csi.handle, &known.volume_handle);
            }
        }
        let Some(ObjectId { key, .. }) = &mut self.claim else { return };
        let Some(claim) = cache.claims.get(key) else { return };
        claim.volume.as_ref().inspect(|known| share_text(name, known));
        share_text(&mut key.namespace, &claim.meta.key().namespace);
        share_text(&mut key.name, claim.meta.name());
    }

    fn is_wanted(&self, settings: &Settings) -> bool {
        settings.node.is_none() || (self.is_local && self.owner != Owner::Other)
    }
}

/// Values are often a volume's own, but every volume of a run has the same provisioner identity.
fn attribute((key, value): (SmolStr, SmolStr)) -> (SmolStr, SmolStr) {
    let value = if key == IDENTITY_ATTRIBUTE { value.interned() } else { value };
    (key.interned(), value)
}

fn deletion_secret(annotations: &Annotations) -> DeletionSecret {
    match (&annotations.deletion_secret_namespace, &annotations.deletion_secret_name) {
        (namespace @ Some(_), name @ Some(_)) => {
            secret(namespace, name).map_or(DeletionSecret::None, DeletionSecret::Named)
        }
        _ => DeletionSecret::FromClass,
    }
}

pub(super) fn secret(
    namespace: &Option<SmolStr>,
    name: &Option<SmolStr>,
) -> Option<Box<ObjectKey>> {
    Some(Box::new(ObjectKey::new(non_empty(namespace.clone())?, non_empty(name.clone())?)))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireVolume {
    metadata: WireMeta<ZoneLabels>,
    spec: WireVolumeSpec,
    status: WireStatus,
}
wire!(WireVolume);

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireStatus {
    phase: VolumePhase,
}

/// A PV's spec, which an attachment can also carry inline.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WireVolumeSpec {
    capacity: Storage,
    access_modes: Arc<[AccessMode]>,
    claim_ref: Option<ObjectId>,
    persistent_volume_reclaim_policy: ReclaimPolicy,
    storage_class_name: Option<SmolStr>,
    mount_options: Box<[SmolStr]>,
    volume_mode: VolumeMode,
    volume_attributes_class_name: Option<SmolStr>,
    node_affinity: Option<WireAffinity>,
    csi: Option<WireCsi>,
    aws_elastic_block_store: Option<Box<core::AWSElasticBlockStoreVolumeSource>>,
    azure_disk: Option<Box<core::AzureDiskVolumeSource>>,
    azure_file: Option<Box<core::AzureFilePersistentVolumeSource>>,
    cinder: Option<Box<core::CinderPersistentVolumeSource>>,
    gce_persistent_disk: Option<Box<core::GCEPersistentDiskVolumeSource>>,
    portworx_volume: Option<Box<core::PortworxVolumeSource>>,
    vsphere_volume: Option<Box<core::VsphereVirtualDiskVolumeSource>>,
}

impl WireVolumeSpec {
    fn take_source(&mut self, plugin: InTreePlugin) -> Option<Source> {
        match plugin {
            InTreePlugin::AwsEbs => self.aws_elastic_block_store.take().map(Source::AwsEbs),
            InTreePlugin::AzureDisk => self.azure_disk.take().map(Source::AzureDisk),
            InTreePlugin::AzureFile => self.azure_file.take().map(Source::AzureFile),
            InTreePlugin::Cinder => self.cinder.take().map(Source::Cinder),
            InTreePlugin::GcePd => self.gce_persistent_disk.take().map(Source::GcePd),
            InTreePlugin::Portworx => self.portworx_volume.take().map(Source::Portworx),
            InTreePlugin::Vsphere => self.vsphere_volume.take().map(Source::Vsphere),
        }
    }

    /// Gives the spec the CSI source that stands for `source`. An ignored PV gets it too, so that
    /// its volume is not deleted through another PV.
    fn translate(
        &mut self,
        source: Source,
        metadata: &WireMeta<ZoneLabels>,
        settings: &Settings,
    ) -> Result<(), Untranslatable> {
        self.access_modes = source.access_modes(self.access_modes.clone());
        let translated =
            source.into_csi(metadata, self.claim_ref.as_ref()).map(|csi| self.csi = Some(csi));
        if settings.config.ignore_in_tree_volumes {
            return Err(Untranslatable::Ignored);
        }
        translated
    }

    pub fn into_csi(self) -> Option<CsiVolume> {
        let csi = self.csi?;
        let traits = VolumeTraits {
            fs_type: csi.fs_type,
            read_only: csi.read_only,
            attributes: csi.volume_attributes.into_iter().map(attribute).collect(),
            mount_options: self.mount_options,
            access_modes: self.access_modes.interned(),
            mode: self.volume_mode,
            publish_secret: csi.controller_publish_secret_ref,
            expand_secret: csi.controller_expand_secret_ref,
        };
        Some(CsiVolume { handle: csi.volume_handle, traits: Arc::new(traits).interned() })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WireCsi {
    pub driver: SmolStr,
    pub volume_handle: SmolStr,
    pub read_only: bool,
    pub fs_type: SmolStr,
    pub volume_attributes: BTreeMap<SmolStr, SmolStr>,
    pub controller_publish_secret_ref: Option<Box<ObjectKey>>,
    pub controller_expand_secret_ref: Option<Box<ObjectKey>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WireAffinity {
    pub required: NodeSelector,
}
