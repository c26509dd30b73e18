//! Why an operation stands where it does, and what to do about it.
//!
//! Advice reaches tenants, in namespaced rows and in events, and the API may be off. So it is
//! something that a tenant can do, or it says whom to ask.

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
        => "Ask for less, delete claims that you no longer need, or ask an administrator to add storage.",
    CapacityUnknown: "The driver does not report how much is free."
        => "Ask an administrator to read the errors in kubectl get capacity -o wide, and the driver's log.",
    NoSegment: "The class matches no topology segment."
        => "Use another class, or ask an administrator to check the class's allowedTopologies against kubectl get segments, and that the driver runs on those nodes.",
    AwaitingNode: "In per-node mode, no node has taken the claim yet."
        => "If this lasts, no node that the class allows has room: ask for less, or ask an administrator to add storage.",
    NotHandedOver: "kube-controller-manager has not handed the claim to the driver yet."
        => "Wait; if this lasts, ask an administrator to check kube-controller-manager.",
    ClassMissing: "The StorageClass does not exist."
        => "Create the claim again with a class that exists, or ask an administrator to create this one.",
    SecretMissing: "A secret cannot be read."
        => "If the class expects a secret in your namespace, create it. Otherwise ask an administrator to create it or let the driver read it; Chandler's log has its name.",
    SourceMissing: "The snapshot or claim to copy does not exist."
        => "Create the source, or create the claim again with a source that exists.",
    SourceNotReady: "The snapshot or claim to copy is not ready."
        => "Wait for the source; if it stays so, run kubectl describe on it.",
    SourceNotGranted: "No ReferenceGrant allows the source in another namespace."
        => "Ask the owner of that namespace for a ReferenceGrant.",
    SourceInvalid: "The source cannot be used for this claim."
        => "Create the claim again so that it matches its source.",
    AwaitingPopulator: "A volume populator makes this kind of volume."
        => "Wait; if this lasts, ask an administrator whether the populator for the source's kind is installed.",
    AttributesMissing: "The VolumeAttributesClass does not exist."
        => "Name another VolumeAttributesClass in the claim, or ask an administrator to create this one.",
    NodeLacksDriver: "The driver is not registered on the node."
        => "Ask an administrator to check that the driver's node plugin runs on that node.",
    InvalidClaim: "The claim asks for something that cannot be provisioned."
        => "Create the claim again without the fault that the message names.",
    InvalidClass: "The StorageClass has a fault."
        => "Use another class, or ask an administrator to create this one again without the fault that the message names.",
    InvalidVolume: "The PersistentVolume or its attachment has a fault."
        => "Ask an administrator to correct the field that the message names.",
    Unsupported: "The driver lacks a capability that the operation needs."
        => "Do without it, or ask an administrator for a class whose driver has the capability.",
    InTreeVolume: "The claim asks for what an in-tree volume cannot have, or in-tree volumes are ignored."
        => "Use a class that names the CSI driver, or ask an administrator to remove --ignore-in-tree-volumes if the message names it.",
    VolumeMissing: "The PersistentVolume does not exist or is being deleted."
        => "Delete the pod that uses the volume, or ask an administrator to restore the PersistentVolume.",
    StillAttached: "The volume is still attached to a node."
        => "Stop the pods that use it; kubectl get volumeoperations shows a detach that is stuck.",
    VolumeInUse: "The driver expands this volume only while it is not in use."
        => "Stop the pods that use the claim; the expansion then goes on by itself.",
    Infeasible: "The driver refuses the request as it stands."
        => "Change the request to one that the driver accepts.",
    AwaitingWorker: "Other operations are ahead in the queue."
        => "Wait; if this lasts, ask an administrator to look at the backlog in kubectl get workqueues.",
    CallingDriver: "A driver call is running."
        => "Wait; if the call times out, the operation is tried again.",
    UpdatingCluster: "Chandler is reading or writing the operation's objects."
        => "Wait; if this lasts, ask an administrator to check kube-apiserver.",
    DriverError: "The driver's last call failed."
        => "The call is tried again by itself. If this lasts, ask an administrator to read the error and the driver's log.",
    DriverUnavailable: "The driver does not answer on its socket."
        => "Chandler reconnects by itself. If this lasts, ask an administrator to check the driver's container.",
    BadDriverReply: "The driver's reply breaks the CSI specification."
        => "Ask an administrator to report the message to the driver's maintainers.",
    ClusterError: "A request to kube-apiserver failed."
        => "The request is tried again by itself. If this lasts, ask an administrator to read the error, and to grant any right that it names.",
    InternalError: "Chandler hit a bug in this operation."
        => "The operation is tried again by itself. Ask an administrator to report the bug with Chandler's log.",
    AwaitingTakeover: "An unanswered call or write, as a rule of the previous leader, may still take effect."
        => "Wait; this takes 35 seconds at most, or one call timeout for a volume that was being deleted.",
    AwaitingJournal: "The volume's journal entry is not closed yet."
        => "Wait; if this lasts, ask an administrator to check Chandler's rights on provisionjournals.",
    AwaitingBinder: "The volume exists, and kube-controller-manager has yet to bind it."
        => "Wait; if this lasts, ask an administrator to check kube-controller-manager.",
    RetainedVolume: "A recovered volume was kept, because it may hold data."
        => "Inspect the PersistentVolume, then set its reclaim policy to Delete or remove its chandler.dev/recovered annotation.",
    UnreadableJournal: "This version cannot read a journal object, and leaves it alone."
        => "Run the version of Chandler that wrote it until the object is gone.",
    PodBypassesScheduler: "The claim's pod sets spec.nodeName, so no scheduler chooses a node for the claim."
        => "Create the pod again with a nodeSelector for kubernetes.io/hostname in place of spec.nodeName, or use a class with Immediate binding.",
    AwaitingDetach: "Another attachment of the volume has to be detached first."
        => "Wait; if this lasts, ask an administrator to look for that detach in kubectl get volumeoperations.",
    StillCopying: "A snapshot or claim is being deleted while another claim is to be copied from it."
        => "Wait until that claim is bound, or delete it.",
    SourceInUse: "A snapshot or claim is kept while the request of a deleted copy is settled."
        => "Wait; this ends within a minute.",
    PossibleLeak: "A CreateVolume request was given up, and may have left a volume in the backend."
        => "Look for it in the backend, and delete it only if no PersistentVolume in any cluster uses it. This row goes by itself.",
    AwaitingTrial: "The figures cannot tell whether all of a pod's claims fit, so the driver is asked for all before any gets a PersistentVolume."
        => "Wait; the trial ends by itself, and the pod's other claims take part in it.",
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
        => "Delete the snapshot too. If it is gone already, ask an administrator to release the content with the annotation that the message names.",
    NoClass: "The claim names no StorageClass, the cluster has no default, and no PersistentVolume matches."
        => "Create the claim again with a class, or ask an administrator which classes there are, or to mark one as the default.",
    NoMatchingVolume: "The claim can only bind an existing PersistentVolume, and none matches."
        => "Ask an administrator for a PersistentVolume that matches, or create the claim again with a class that makes volumes.",
    DriverNotInstalled: "Nothing in the cluster shows that the class's driver is installed."
        => "Ask an administrator to install the driver or correct the class, or create the claim again with another class.",
    ProvisionerError: "A provisioner that does not report to this API has written a warning on the claim."
        => "Run kubectl describe on the claim for its other events, and ask an administrator about them if the fault is not in the claim.",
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Only VolumeOperations, which are cluster-scoped, give this advice.
    const FOR_ADMINISTRATORS: [Reason; 4] = [
        Reason::StillAttached,
        Reason::RetainedVolume,
        Reason::UnreadableJournal,
        Reason::PossibleLeak,
    ];

    #[test]
    fn advice_names_what_a_tenant_cannot_reach_only_after_saying_whom_to_ask() {
        let out_of_reach = [
            "kubectl get",
            "kube-apiserver",
            "kube-controller-manager",
            "persistentvolume",
            "the class's",
            "create the class",
            "add storage",
            "container",
            "plugin",
            "install",
            "grant ",
            "rights",
            " log",
            "--",
        ];
        for reason in Reason::ALL.iter().filter(|reason| !FOR_ADMINISTRATORS.contains(reason)) {
            let advice = reason.advice().to_lowercase();
            // SnapshotOperations are namespaced, and are part of `view`.
            let advice = advice.replace("kubectl get snapshotoperations", "");
            let own_part = advice.split("ask an administrator").next().unwrap();
            for words in out_of_reach {
                assert!(!own_part.contains(words), "{reason} sends a tenant to {words:?}");
            }
        }
    }
}
