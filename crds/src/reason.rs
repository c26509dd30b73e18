//! Why an operation stands where it does, and what to do about it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Defines [`Reason`] from one list, so that no reason can lack its advice.
macro_rules! reasons {
    ($($name:ident: $meaning:literal => $advice:literal,)*) => {
        /// Why an operation is in its phase.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        pub enum Reason {
            $(#[doc = $meaning] $name,)*
        }

        impl Reason {
            /// Every reason.
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            /// The name that the API shows.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)* }
            }

            /// What the reason means.
            pub fn meaning(self) -> &'static str {
                match self { $(Self::$name => $meaning,)* }
            }

            /// What to do next.
            pub fn advice(self) -> &'static str {
                match self { $(Self::$name => $advice,)* }
            }
        }
    };
}

reasons! {
    NoPod: "No pod uses the claim yet."
        => "Create a pod that uses the claim.",
    AwaitingScheduler: "The scheduler has not chosen a node for the claim."
        => "If this lasts, run kubectl describe on the pod to see what the scheduler objects to.",
    NoCapacity: "No segment has room for the claim."
        => "Ask for less, free some space or add storage; kubectl get capacity shows what is free.",
    CapacityUnknown: "The driver does not report how much is free."
        => "Look at the errors in kubectl get capacity -o wide, and at the driver's log.",
    NoSegment: "The class matches no topology segment."
        => "Check the class's allowedTopologies against kubectl get segments, and that the driver runs on those nodes.",
    AwaitingNode: "In per-node mode, no node has taken the claim yet."
        => "If this lasts, no node that the class allows has room.",
    NotHandedOver: "kube-controller-manager has not handed the claim to the driver yet."
        => "If this lasts, run kubectl describe on the claim and check kube-controller-manager.",
    ClassMissing: "The StorageClass does not exist."
        => "Create the class, or create the claim again with a class that exists.",
    SecretMissing: "A secret cannot be read."
        => "Create the secret that the class, volume or snapshot names, or grant the driver's service account get on it; Chandler's log has its name.",
    SourceMissing: "The snapshot or claim to copy does not exist."
        => "Create the source, or create the claim again with a source that exists.",
    SourceNotReady: "The snapshot or claim to copy is not ready."
        => "Wait for the source; if it stays so, run kubectl describe on it.",
    SourceNotGranted: "No ReferenceGrant allows the source in another namespace."
        => "Ask the owner of that namespace for a ReferenceGrant.",
    SourceInvalid: "The source cannot be used for this claim."
        => "Create the claim again so that it matches its source.",
    AwaitingPopulator: "A volume populator makes this kind of volume."
        => "If this lasts, check that the populator for the source's kind is installed.",
    AttributesMissing: "The VolumeAttributesClass does not exist."
        => "Create the VolumeAttributesClass, or name another in the claim.",
    NodeLacksDriver: "The driver is not registered on the node."
        => "Check that the driver's node plugin runs on that node.",
    InvalidClaim: "The claim asks for something that cannot be provisioned."
        => "Create the claim again without the fault that the message names.",
    InvalidClass: "The StorageClass has a fault."
        => "Create the class again without the fault that the message names.",
    InvalidVolume: "The PersistentVolume or its attachment has a fault."
        => "Correct the field that the message names.",
    Unsupported: "The driver lacks a capability that the operation needs."
        => "Use a driver, or a version of it, that has the capability.",
    InTreeVolume: "The claim asks for what an in-tree volume cannot have, or in-tree volumes are ignored."
        => "Use a class that names the CSI driver, or have --ignore-in-tree-volumes removed if the message names it.",
    VolumeMissing: "The PersistentVolume does not exist or is being deleted."
        => "Restore the PersistentVolume, or delete the pod that uses it.",
    StillAttached: "The volume is still attached to a node."
        => "Stop the pods that use it; kubectl get volumeoperations shows a detach that is stuck.",
    VolumeInUse: "The driver expands this volume only while it is not in use."
        => "Stop the pods that use the claim; the expansion then goes on by itself.",
    Infeasible: "The driver refuses the request as it stands."
        => "Change the request to one that the driver accepts.",
    AwaitingWorker: "Other operations are ahead in the queue."
        => "Wait; kubectl get workqueues shows the backlog.",
    CallingDriver: "A driver call is running."
        => "Wait; if the call times out, the operation is tried again.",
    UpdatingCluster: "Chandler is reading or writing the operation's objects."
        => "Wait; if this lasts, check kube-apiserver.",
    DriverError: "The driver's last call failed."
        => "Read the error and the driver's log; the call is tried again by itself.",
    DriverUnavailable: "The driver does not answer on its socket."
        => "Check the driver's container; Chandler reconnects by itself.",
    BadDriverReply: "The driver's reply breaks the CSI specification."
        => "Report the message to the driver's maintainers.",
    ClusterError: "A request to kube-apiserver failed."
        => "Read the error; if it names a missing right, grant it.",
    InternalError: "Chandler hit a bug in this operation."
        => "Report it with Chandler's log; the operation is tried again by itself.",
    AwaitingTakeover: "An unanswered call or write, as a rule of the previous leader, may still take effect."
        => "Wait until the next retry time; that is 35 seconds at most, or one call timeout for a volume that was being deleted.",
    AwaitingJournal: "The volume's journal entry is not closed yet."
        => "If this lasts, check Chandler's rights on provisionjournals.",
    AwaitingBinder: "The volume exists, and kube-controller-manager has yet to bind it."
        => "If this lasts, check kube-controller-manager.",
    RetainedVolume: "A recovered volume was kept, because it may hold data."
        => "Inspect the PersistentVolume, then set its reclaim policy to Delete or remove its chandler.dev/recovered annotation.",
    UnreadableJournal: "This version cannot read a journal object, and leaves it alone."
        => "Run the version of Chandler that wrote it until the object is gone.",
    PodBypassesScheduler: "The claim's pod sets spec.nodeName, so no scheduler chooses a node for the claim."
        => "Create the pod again with a nodeSelector for kubernetes.io/hostname in place of spec.nodeName, or use a class with Immediate binding.",
    AwaitingDetach: "Another attachment of the volume has to be detached first."
        => "Wait; kubectl get volumeoperations shows that detach.",
    StillCopying: "A snapshot or claim is being deleted while another claim is to be copied from it."
        => "Wait until that claim is bound, or delete it.",
    SourceInUse: "A snapshot or claim is kept while the request of a deleted copy is settled."
        => "Wait; this ends within a minute.",
    PossibleLeak: "A CreateVolume request was given up, and may have left a volume in the backend."
        => "Look for it in the backend, and delete it only if no PersistentVolume in any cluster uses it. This row goes by itself.",
    AwaitingTrial: "The figures cannot tell whether all of a pod's claims fit, so the driver is asked for all before any gets a PersistentVolume."
        => "Wait until the next retry time; kubectl get provisions shows the pod's other claims.",
    SnapshotClassMissing: "The snapshot's class does not exist."
        => "Ask an administrator to create the class, or take the snapshot again with a class that exists.",
    InvalidSnapshot: "The snapshot's class or content has a fault."
        => "Ask an administrator to correct what the message names, or take the snapshot again with another class.",
    SnapshotMissing: "The driver does not find the snapshot."
        => "Ask an administrator to compare the content's handle with the backend.",
    Uploading: "The snapshot has been taken, and the driver is still processing it."
        => "Wait; the driver is asked again at the next retry time.",
    AwaitingGroup: "The snapshot belongs to a group snapshot that is not ready."
        => "Wait; kubectl get snapshotoperations shows the group. If it does not, ask an administrator to check the snapshot controller.",
    AwaitingRelease: "The content is being deleted, and the snapshot controller has not released it."
        => "Delete the snapshot too. If it is gone already, an administrator can release the content with the annotation that the message names.",
    NoClass: "The claim names no StorageClass, the cluster has no default, and no PersistentVolume matches."
        => "Create the claim again with a class from kubectl get storageclass, or ask an administrator to mark one as the default.",
    NoMatchingVolume: "The claim can only bind an existing PersistentVolume, and none matches."
        => "Ask an administrator for a PersistentVolume that matches, or create the claim again with a class that makes volumes.",
    DriverNotInstalled: "Nothing in the cluster shows that the class's driver is installed."
        => "Ask an administrator to install the driver or correct the class, or create the claim again with another class.",
    ProvisionerError: "A provisioner that does not report to this API has written a warning on the claim."
        => "Run kubectl describe on the claim for its other events, and show them to an administrator if the fault is not in the claim.",
    NotServed: "No Chandler instance that this API hears from serves the claim."
        => "Another provisioner may still serve it. If this lasts, ask an administrator to check the driver's controller.",
    AwaitingReport: "The instance that serves the claim has yet to report it."
        => "Wait; if this lasts, ask an administrator to read that instance's log.",
    ControllerSilent: "The instance that runs the operation no longer reports."
        => "The work may be going on all the same. If this lasts, ask an administrator to check kubectl get storagecontrollers.",
    Unrecognized: "A newer instance has reported a reason that this API's version does not have."
        => "Read the message, and ask an administrator to upgrade the instance that serves the API.",
}

impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.as_str())
    }
}
