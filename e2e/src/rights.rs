//! Sets of RBAC rights: Chandler's documented ones, the stock sidecars', and narrower ones.

use std::collections::BTreeSet;

use chandler_crds::DEFAULT_GROUP;
use k8s_openapi::api::rbac::v1::PolicyRule;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;

const READ: &str = "get list watch";
const EVENTS: &str = "list watch create update patch";
const STORAGE: &str = "storage.k8s.io";
const GROUPS: &str = "groupsnapshot.storage.k8s.io";
const SNAPSHOTS: &str = "snapshot.storage.k8s.io";

/// One of the Go sidecars, or Chandler under its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sidecar {
    /// external-provisioner.
    Provisioner,
    /// external-attacher.
    Attacher,
    /// external-resizer.
    Resizer,
    /// external-snapshotter.
    Snapshotter,
}

impl Sidecar {
    /// The three that Chandler runs by default.
    pub const ALL: [Self; 3] = [Self::Provisioner, Self::Attacher, Self::Resizer];

    /// Those three and the snapshotter.
    pub const WITH_SNAPSHOTTER: [Self; 4] =
        [Self::Provisioner, Self::Attacher, Self::Resizer, Self::Snapshotter];

    /// The executable's name.
    pub fn program(self) -> &'static str {
        match self {
            Self::Provisioner => "csi-provisioner",
            Self::Attacher => "csi-attacher",
            Self::Resizer => "csi-resizer",
            Self::Snapshotter => "csi-snapshotter",
        }
    }
}

/// Where a right holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub enum Reach {
    /// Everywhere.
    #[serde(rename = "ClusterRole")]
    Cluster,
    /// In the account's own namespace.
    #[serde(rename = "Role")]
    Namespace,
}

/// One verb on one resource.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Right {
    /// Where it holds.
    pub reach: Reach,
    /// The API group.
    pub group: String,
    /// The resource, with its subresource if any.
    pub resource: String,
    /// The verb.
    pub verb: String,
}

/// A set of rights. The default is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rights(pub BTreeSet<Right>);

impl Rights {
    /// A controller's roles in `deploy/rbac/roles.yaml`, the one for secrets included.
    pub fn documented() -> Self {
        Self::default().with_roles(&["chandler", "chandler-secrets"], DEFAULT_GROUP)
    }

    /// All that a hub needs, given its certificate.
    pub fn hub() -> Self {
        Self::default().with_roles(&["chandler-hub"], DEFAULT_GROUP).cluster_wide()
    }

    /// Adds what `--cluster-wide` needs.
    #[must_use]
    pub fn cluster_wide(self) -> Self {
        self.with_roles(&["chandler-cluster-wide"], DEFAULT_GROUP)
    }

    /// Adds the right to report to a group, for any driver, centrally or from a node.
    #[must_use]
    pub fn reporting(self, api_group: &str) -> Self {
        self.with_roles(&["chandler-report", "chandler-node-report"], api_group)
    }

    /// Adds the roles of these names in `deploy/rbac/roles.yaml`, whatever objects a rule names.
    fn with_roles(mut self, names: &[&str], api_group: &str) -> Self {
        #[derive(Deserialize)]
        struct Role {
            kind: Reach,
            metadata: ObjectMeta,
            rules: Vec<PolicyRule>,
        }
        let text = chandler_deploy::ROLES.replace(DEFAULT_GROUP, api_group);
        #[expect(clippy::expect_used, reason = "the file is compiled in, and every test reads it")]
        let roles: Vec<Role> = serde_saphyr::from_multiple(&text).expect("valid roles");
        for Role { kind, metadata, rules } in roles {
            if !names.contains(&metadata.name.unwrap_or_default().as_str()) {
                continue;
            }
            for rule in rules {
                let resources = rule.resources.unwrap_or_default().join(" ");
                for group in rule.api_groups.unwrap_or_default() {
                    self = self.grant(kind, &group, &resources, &rule.verbs.join(" "));
                }
            }
        }
        self
    }

    /// Adds the snapshotter's role.
    #[must_use]
    pub fn snapshotter(self) -> Self {
        self.with_roles(&["chandler-snapshotter"], DEFAULT_GROUP)
    }

    /// What the sample roles of these sidecars grant, without their opt-in rules.
    pub fn stock(sidecars: &[Sidecar]) -> Self {
        let leases = "get list watch create update delete";
        let mut common = Self::default().with_local("coordination.k8s.io", "leases", leases);
        if sidecars != [Sidecar::Snapshotter] {
            common = common.with("", "persistentvolumes", "get list watch patch");
        }
        sidecars.iter().fold(common, |rights, sidecar| match sidecar {
            Sidecar::Provisioner => rights
                .with("", "persistentvolumes", "create delete")
                .with("", "persistentvolumeclaims", "get list watch update")
                .with("", "nodes", READ)
                .with("", "events", EVENTS)
                .with(STORAGE, "storageclasses csinodes volumeattachments", READ)
                .with(SNAPSHOTS, "volumesnapshots", "get list watch update")
                .with(SNAPSHOTS, "volumesnapshotcontents", "get list")
                .with_local(STORAGE, "csistoragecapacities", READ)
                .with_local(STORAGE, "csistoragecapacities", "create update patch delete")
                .with_local("", "pods", "get")
                .with_local("apps", "replicasets", "get"),
            Sidecar::Attacher => rights.with(STORAGE, "csinodes volumeattachments", READ).with(
                STORAGE,
                "volumeattachments volumeattachments/status",
                "patch",
            ),
            Sidecar::Resizer => rights
                .with("", "persistentvolumeclaims pods", READ)
                .with("", "persistentvolumeclaims/status", "patch")
                .with("", "events", EVENTS)
                .with(STORAGE, "volumeattributesclasses", READ),
            Sidecar::Snapshotter => rights
                .with("", "events", EVENTS)
                .with(SNAPSHOTS, "volumesnapshotclasses volumesnapshotcontents", READ)
                .with(
                    SNAPSHOTS,
                    "volumesnapshotcontents volumesnapshotcontents/status",
                    "update patch",
                )
                .with(GROUPS, "volumegroupsnapshotclasses volumegroupsnapshotcontents", READ)
                .with(GROUPS, "volumegroupsnapshotcontents", "update patch")
                .with(GROUPS, "volumegroupsnapshotcontents/status", "update patch"),
        })
    }

    /// Adds what the sample roles leave for the operator to switch on, and the right to read
    /// the account's own namespace, whose UID marks the journal.
    #[must_use]
    pub fn with_opt_ins(self) -> Self {
        self.with("", "secrets", "get")
            .with(STORAGE, "volumeattributesclasses", "get")
            .with("gateway.networking.k8s.io", "referencegrants", READ)
            .with_local("", "namespaces", "get")
    }

    /// Adds cluster-wide rights. `resources` and `verbs` are separated by spaces.
    #[must_use]
    pub fn with(self, group: &str, resources: &str, verbs: &str) -> Self {
        self.grant(Reach::Cluster, group, resources, verbs)
    }

    /// Adds rights in the account's own namespace.
    #[must_use]
    pub fn with_local(self, group: &str, resources: &str, verbs: &str) -> Self {
        self.grant(Reach::Namespace, group, resources, verbs)
    }

    /// Takes away every verb on a resource.
    #[must_use]
    pub fn without(mut self, resource: &str) -> Self {
        self.0.retain(|right| right.resource != resource);
        self
    }

    /// Takes away one verb on a resource.
    #[must_use]
    pub fn without_verb(mut self, resource: &str, verb: &str) -> Self {
        self.0.retain(|right| right.resource != resource || right.verb != verb);
        self
    }

    fn grant(mut self, reach: Reach, group: &str, resources: &str, verbs: &str) -> Self {
        for resource in resources.split_whitespace() {
            self.0.extend(verbs.split_whitespace().map(|verb| Right {
                reach,
                group: group.to_owned(),
                resource: resource.to_owned(),
                verb: verb.to_owned(),
            }));
        }
        self
    }
}
