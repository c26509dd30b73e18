//! The finalizers and annotations that Chandler writes. Those that it reads are fields of the
//! cache's `Annotations`.

pub const VOLUME_FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
pub const CLONE_FINALIZER: &str = "provisioner.storage.kubernetes.io/cloning-protection";
pub const SNAPSHOT_FINALIZER: &str =
    "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection";
pub const CONTENT_FINALIZER: &str =
    "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection";
pub const GROUP_CONTENT_FINALIZER: &str =
    "groupsnapshot.storage.kubernetes.io/volumegroupsnapshotcontent-bound-protection";

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
pub const ALPHA_SELECTED_NODE: &str = "volume.alpha.kubernetes.io/selected-node";
pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
pub const DELETION_SECRET_NAME: &str = "volume.kubernetes.io/provisioner-deletion-secret-name";
pub const DELETION_SECRET_NAMESPACE: &str =
    "volume.kubernetes.io/provisioner-deletion-secret-namespace";
pub const MODIFY_SECRET_NAME: &str = "volume.kubernetes.io/controller-modify-secret-name";
pub const MODIFY_SECRET_NAMESPACE: &str = "volume.kubernetes.io/controller-modify-secret-namespace";
pub const NODE_ID: &str = "csi.alpha.kubernetes.io/node-id";
pub const PRE_RESIZE_CAPACITY: &str = "volume.alpha.kubernetes.io/pre-resize-capacity";
pub const NO_NODE_EXPANSION: &str = "volume.kubernetes.io/node-expansion-not-required";
pub const AZURE_RESOURCE_GROUP: &str = "kubernetes.io/azure-file-resource-group";

/// Among a PV's volume attributes: which run of the provisioner made it.
pub const IDENTITY_ATTRIBUTE: &str = "storage.kubernetes.io/csiProvisionerIdentity";

/// On a VolumeAttachment: everything that was published for it, as JSON.
pub const PUBLISHED: &str = "chandler.dev/published";
/// On a snapshot's content: what else the driver has returned under its name, as JSON.
pub const OTHER_SNAPSHOTS: &str = "chandler.dev/other-snapshots";
/// On a PV that recovery wrote with policy Retain: why it did.
pub const RECOVERED: &str = "chandler.dev/recovered";
/// On a claim that a per-node instance has handed back: what its pod needs, as JSON.
pub const REFUSAL: &str = "chandler.dev/refusal";
/// On a ProvisionJournal: the UID of the namespace that it was written in.
pub const CLUSTER: &str = "chandler.dev/cluster";
/// On a ProvisionJournal: a random ID of the last term that changed it.
pub const WRITER: &str = "chandler.dev/writer";
/// On a CSIStorageCapacity whose `maximumVolumeSize` steers the scheduler: its value otherwise.
pub const USUAL_MAXIMUM: &str = "chandler.dev/usual-maximum";
