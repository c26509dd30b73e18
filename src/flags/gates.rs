//! The feature gates.

use std::collections::BTreeMap;

use chandler_controller::config::Gates;

use super::settings::Note;

/// What the gates decide.
pub(super) struct Gated {
    pub gates: Gates,
    pub release_on_exit: bool,
    pub group_snapshots: Option<bool>,
}

pub(super) struct Gate {
    pub name: &'static str,
    pub default: &'static str,
    pub help: &'static str,
    set: fn(&mut Gated, bool),
}

/// Later rows win, so a gate that is named beats `AllAlpha` and `AllBeta`.
pub(super) const GATES: &[Gate] = &[
    Gate {
        name: "AllAlpha",
        default: "off",
        help: "Sets CrossNamespaceVolumeDataSource.",
        set: |g, on| g.gates.cross_namespace_sources = on,
    },
    Gate {
        name: "AllBeta",
        default: "on",
        help: "Sets AnnotateFsResize.",
        set: |g, on| g.gates.annotate_fs_resize = on,
    },
    Gate {
        name: "AnnotateFsResize",
        default: "on",
        help: "Notes the old size on a PV whose file system has yet to grow.",
        set: |g, on| g.gates.annotate_fs_resize = on,
    },
    Gate {
        name: "CSIVolumeGroupSnapshot",
        default: "on where served",
        help: "Has the snapshotter take group snapshots, if the driver can.",
        set: |g, on| g.group_snapshots = Some(on),
    },
    Gate {
        name: "CrossNamespaceVolumeDataSource",
        default: "off",
        help: "Allows a data source in another namespace, under a ReferenceGrant.",
        set: |g, on| g.gates.cross_namespace_sources = on,
    },
    Gate {
        name: "MutableCSINodeAllocatableCount",
        default: "on",
        help: "Records the gRPC code of a failed attach.",
        set: |g, on| g.gates.attach_error_code = on,
    },
    Gate {
        name: "RecoverVolumeExpansionFailure",
        default: "on",
        help: "Lets a failed expansion be retried at a smaller size.",
        set: |g, on| g.gates.recover_expansion_failure = on,
    },
    Gate {
        name: "ReleaseLeaderElectionOnExit",
        default: "on",
        help: "Frees the Leases on a clean exit.",
        set: |g, on| g.release_on_exit = on,
    },
    Gate {
        name: "Topology",
        default: "on",
        help: "Sends topology to a driver that supports it.",
        set: |g, on| g.gates.topology = on,
    },
    Gate {
        name: "VolumeAttributesClass",
        default: "on where served",
        help: "Creates and modifies volumes by VolumeAttributesClass.",
        set: |g, on| g.gates.volume_attributes_class = Some(on),
    },
];

pub(super) fn resolve(given: &BTreeMap<String, bool>, notes: &mut Vec<Note>) -> Gated {
    let mut gated = Gated { gates: Gates::default(), release_on_exit: true, group_snapshots: None };
    for gate in GATES {
        if let Some(on) = given.get(gate.name) {
            (gate.set)(&mut gated, *on);
        }
    }
    let unknown = given.keys().filter(|name| GATES.iter().all(|gate| gate.name != *name));
    notes.extend(
        unknown.map(|name| Note::Warning(format!("unknown feature gate {name} is ignored"))),
    );
    gated
}
