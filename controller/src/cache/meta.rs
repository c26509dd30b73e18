//! The metadata that every record has.

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use smol_str::SmolStr;

use super::intern::Intern;
use super::settings::Settings;
use crate::base::names;
use crate::clients::cluster::{Listed, ObjectId, ObjectKey, Uid, Version};

/// An object as kube-apiserver sends it, cut down to what is read.
pub trait Wire: DeserializeOwned + Send {
    fn version_text(&self) -> &str;
}

impl<W: Wire> Listed for W {
    fn resource_version(&self) -> &str {
        self.version_text()
    }
}

/// Implements [`Wire`] for a type whose `metadata` is a [`WireMeta`].
macro_rules! wire {
    ($name:ty) => {
        impl $crate::cache::Wire for $name {
            fn version_text(&self) -> &str {
                &self.metadata.resource_version
            }
        }
    };
}
pub(crate) use wire;

/// `metadata` on the wire. Labels are skipped unless `L` names a type for them.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WireMeta<L: Default = IgnoredAny> {
    pub name: SmolStr,
    pub namespace: SmolStr,
    pub uid: Uid,
    pub resource_version: SmolStr,
    pub creation_timestamp: Option<SmolStr>,
    pub deletion_timestamp: Option<SmolStr>,
    pub finalizers: Vec<SmolStr>,
    pub annotations: Annotations,
    pub labels: L,
}

/// An object of which only the metadata matters.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct MetadataOnly {
    pub metadata: WireMeta,
}
wire!(MetadataOnly);

/// Every annotation that a decision reads. The others are skipped without being copied.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Annotations {
    #[serde(rename = "volume.kubernetes.io/storage-provisioner")]
    pub provisioner: Option<SmolStr>,
    #[serde(rename = "volume.beta.kubernetes.io/storage-provisioner")]
    pub beta_provisioner: Option<SmolStr>,
    #[serde(rename = "volume.beta.kubernetes.io/storage-class")]
    pub beta_class: Option<SmolStr>,
    #[serde(rename = "volume.kubernetes.io/selected-node")]
    pub selected_node: Option<SmolStr>,
    #[serde(rename = "volume.alpha.kubernetes.io/selected-node")]
    pub alpha_selected_node: Option<SmolStr>,
    #[serde(rename = "pv.kubernetes.io/provisioned-by")]
    pub provisioned_by: Option<SmolStr>,
    #[serde(rename = "pv.kubernetes.io/migrated-to")]
    pub migrated_to: Option<SmolStr>,
    #[serde(rename = "volume.kubernetes.io/storage-resizer")]
    pub resizer: Option<SmolStr>,
    #[serde(rename = "kubernetes.io/azure-file-resource-group")]
    pub azure_resource_group: Option<SmolStr>,
    #[serde(rename = "openstorage.io/auth-secret-name")]
    pub portworx_secret_name: Option<SmolStr>,
    #[serde(rename = "openstorage.io/auth-secret-namespace")]
    pub portworx_secret_namespace: Option<SmolStr>,
    #[serde(rename = "volume.kubernetes.io/provisioner-deletion-secret-name")]
    pub deletion_secret_name: Option<SmolStr>,
    #[serde(rename = "volume.kubernetes.io/provisioner-deletion-secret-namespace")]
    pub deletion_secret_namespace: Option<SmolStr>,
    #[serde(rename = "volume.kubernetes.io/controller-modify-secret-name")]
    pub modify_secret_name: Option<SmolStr>,
    #[serde(rename = "volume.kubernetes.io/controller-modify-secret-namespace")]
    pub modify_secret_namespace: Option<SmolStr>,
    #[serde(rename = "volume.alpha.kubernetes.io/pre-resize-capacity")]
    pub pre_resize_capacity: Option<IgnoredAny>,
    #[serde(rename = "csi.alpha.kubernetes.io/node-id")]
    pub node_id: Option<SmolStr>,
    #[serde(rename = "snapshot.storage.kubernetes.io/allow-volume-mode-change")]
    pub allow_volume_mode_change: Option<SmolStr>,
    #[serde(rename = "snapshot.storage.kubernetes.io/volumesnapshot-being-created")]
    pub snapshot_creating: Option<IgnoredAny>,
    #[serde(rename = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted")]
    pub snapshot_released: Option<IgnoredAny>,
    #[serde(rename = "snapshot.storage.kubernetes.io/deletion-secret-name")]
    pub snapshot_secret_name: Option<SmolStr>,
    #[serde(rename = "snapshot.storage.kubernetes.io/deletion-secret-namespace")]
    pub snapshot_secret_namespace: Option<SmolStr>,
    #[serde(rename = "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-being-created")]
    pub group_creating: Option<IgnoredAny>,
    #[serde(rename = "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-being-deleted")]
    pub group_released: Option<IgnoredAny>,
    #[serde(rename = "groupsnapshot.storage.kubernetes.io/deletion-secret-name")]
    pub group_secret_name: Option<SmolStr>,
    #[serde(rename = "groupsnapshot.storage.kubernetes.io/deletion-secret-namespace")]
    pub group_secret_namespace: Option<SmolStr>,
    #[serde(rename = "groupsnapshot.storage.k8s.io/volumeGroupSnapshotHandle")]
    pub member_of: Option<IgnoredAny>,
    #[serde(rename = "chandler.dev/other-snapshots")]
    pub other_snapshots: Option<String>,
    #[serde(rename = "chandler.dev/published")]
    pub published: Option<String>,
    #[serde(rename = "chandler.dev/recovered")]
    pub recovered: Option<IgnoredAny>,
    #[serde(rename = "chandler.dev/capacity-pool")]
    pub capacity_pool: Option<SmolStr>,
    #[serde(rename = "chandler.dev/template-capacity")]
    pub template_capacity: Option<SmolStr>,
    #[serde(rename = "chandler.dev/usual-maximum")]
    pub usual_maximum: Option<SmolStr>,
    #[serde(rename = "chandler.dev/refusal")]
    pub refusal: Option<String>,
    #[serde(rename = "chandler.dev/cluster")]
    pub cluster: Option<Uid>,
    #[serde(rename = "chandler.dev/abandon")]
    pub abandon: Option<String>,
}

/// What every record keeps of its metadata.
#[derive(Clone, Debug, PartialEq)]
pub struct Meta {
    pub id: ObjectId,
    pub version: Version,
    /// Seconds since the Unix epoch.
    created: u32,
    pub terminating: bool,
    /// The [`Finalizer::bit`] of each that it has, and [`OTHER_FINALIZERS`].
    finalizers: u8,
}

/// Stands for all finalizers that decisions do not tell apart.
const OTHER_FINALIZERS: u8 = 1 << Finalizer::ALL.len();

/// The finalizers that decisions tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Finalizer {
    Provisioner,
    Attacher,
    CloneSource,
    SnapshotSource,
    Content,
    GroupContent,
}

/// Whose object this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Us,
    /// The in-tree plugin that this driver replaces.
    InTree,
    Other,
}

impl Finalizer {
    const ALL: [Self; 6] = [
        Self::Provisioner,
        Self::Attacher,
        Self::CloneSource,
        Self::SnapshotSource,
        Self::Content,
        Self::GroupContent,
    ];

    fn bit(self) -> u8 {
        1 << self as u8
    }

    pub fn name(self, settings: &Settings) -> &str {
        match self {
            Self::Provisioner => names::VOLUME_FINALIZER,
            Self::Attacher => &settings.attacher_finalizer,
            Self::CloneSource => names::CLONE_FINALIZER,
            Self::SnapshotSource => names::SNAPSHOT_FINALIZER,
            Self::Content => names::CONTENT_FINALIZER,
            Self::GroupContent => names::GROUP_CONTENT_FINALIZER,
        }
    }
}

impl Owner {
    /// The owner that a provisioner's name stands for.
    pub fn of(provisioner: &str, settings: &Settings) -> Self {
        if provisioner == settings.driver {
            Self::Us
        } else if settings.in_tree.is_some_and(|plugin| plugin.provisioner() == provisioner) {
            Self::InTree
        } else {
            Self::Other
        }
    }
}

impl<L: Default> WireMeta<L> {
    pub fn version(&self) -> Version {
        self.resource_version.as_str().into()
    }

    pub fn fold(&self, settings: &Settings) -> Meta {
        let mut finalizers = 0;
        for name in &self.finalizers {
            let known = Finalizer::ALL.into_iter().find(|known| known.name(settings) == name);
            finalizers |= known.map_or(OTHER_FINALIZERS, Finalizer::bit);
        }
        let created = self
            .creation_timestamp
            .as_ref()
            .and_then(|text| text.parse::<k8s_openapi::jiff::Timestamp>().ok());
        Meta {
            id: ObjectId {
                key: ObjectKey::new(self.namespace.clone().interned(), self.name.clone()),
                uid: self.uid.clone(),
            },
            version: self.version(),
            created: created.and_then(|time| time.as_second().try_into().ok()).unwrap_or(0),
            terminating: self.deletion_timestamp.is_some(),
            finalizers,
        }
    }
}

impl Meta {
    pub fn key(&self) -> &ObjectKey {
        &self.id.key
    }

    pub fn name(&self) -> &SmolStr {
        &self.id.key.name
    }

    pub fn created(&self) -> k8s_openapi::jiff::Timestamp {
        k8s_openapi::jiff::Timestamp::from_second(self.created.into()).unwrap_or_default()
    }

    pub fn has(&self, finalizer: Finalizer) -> bool {
        self.finalizers & finalizer.bit() != 0
    }

    /// Whether the object would outlast the removal of `finalizer`.
    pub fn outlasts(&self, finalizer: Finalizer) -> bool {
        !self.terminating || self.finalizers & !finalizer.bit() != 0
    }
}

/// Kubernetes treats an empty string as unset.
pub(super) fn non_empty(text: Option<SmolStr>) -> Option<SmolStr> {
    text.filter(|text| !text.is_empty())
}

/// A resource list, of which only `storage` matters.
#[derive(Debug, Deserialize)]
pub(super) struct Storage<T = SmolStr> {
    pub storage: Option<T>,
}

impl<T> Default for Storage<T> {
    fn default() -> Self {
        Self { storage: None }
    }
}

impl Storage {
    pub fn bytes(&self) -> Option<i64> {
        chandler_crds::quantity::parse(self.storage.as_ref()?).ok()
    }
}
