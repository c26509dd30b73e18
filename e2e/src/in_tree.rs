//! The seven migrated drivers, as far as the test driver has to resemble them.

use serde_json::Value;

use crate::bed::Bed;
use crate::object::Object;

/// An in-tree plugin and its driver.
pub struct Plugin {
    /// Its classes' provisioner, after `kubernetes.io/`.
    pub name: &'static str,
    /// Its driver's name.
    pub driver: &'static str,
    /// The field of a PV's spec that holds its source.
    pub field: &'static str,
    /// The driver's topology key. One that has none gets a made-up one.
    pub zone_key: &'static str,
    /// The form of the driver's handles; see [`Config::handle`](crate::driver::Config::handle).
    pub handle: &'static str,
}

/// What the zones a, b and c start with, which suits both AWS and GCE.
pub const ZONE_PREFIX: &str = "eu-north-1";

/// AWS Elastic Block Store.
pub const EBS: Plugin = Plugin {
    name: "aws-ebs",
    driver: "ebs.csi.aws.com",
    field: "awsElasticBlockStore",
    zone_key: "topology.ebs.csi.aws.com/zone",
    handle: "{id}",
};
/// Azure Disk.
pub const AZURE_DISK: Plugin = Plugin {
    name: "azure-disk",
    driver: "disk.csi.azure.com",
    field: "azureDisk",
    zone_key: "topology.disk.csi.azure.com/zone",
    handle: "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/{id}",
};
/// Azure File.
pub const AZURE_FILE: Plugin = Plugin {
    name: "azure-file",
    driver: "file.csi.azure.com",
    field: "azureFile",
    zone_key: "file.csi.chandler.dev/zone",
    handle: "group#account#{id}###default",
};
/// OpenStack Cinder.
pub const CINDER: Plugin = Plugin {
    name: "cinder",
    driver: "cinder.csi.openstack.org",
    field: "cinder",
    zone_key: "topology.cinder.csi.openstack.org/zone",
    handle: "{id}",
};
/// GCE Persistent Disk.
pub const GCE: Plugin = Plugin {
    name: "gce-pd",
    driver: "pd.csi.storage.gke.io",
    field: "gcePersistentDisk",
    zone_key: "topology.gke.io/zone",
    handle: "projects/p/zones/{zone}/disks/{id}",
};
/// Portworx.
pub const PORTWORX: Plugin = Plugin {
    name: "portworx-volume",
    driver: "pxd.portworx.com",
    field: "portworxVolume",
    zone_key: "portworx.csi.chandler.dev/zone",
    handle: "{id}",
};
/// vSphere.
pub const VSPHERE: Plugin = Plugin {
    name: "vsphere-volume",
    driver: "csi.vsphere.vmware.com",
    field: "vsphereVolume",
    zone_key: "topology.csi.vmware.com/zone",
    handle: "{id}",
};

impl Plugin {
    /// The name that its classes give as `provisioner`.
    pub fn provisioner(&self) -> String {
        format!("kubernetes.io/{}", self.name)
    }

    /// An in-tree class with Immediate binding that allows expansion.
    pub fn class(&self, bed: &Bed, name: &str) -> Value {
        bed.class(name).with(serde_json::json!({"provisioner": self.provisioner()}))
    }

    /// A static PV of 1Gi with this in-tree source, to be retained.
    pub fn volume(&self, bed: &Bed, name: &str, source: Value) -> Value {
        let spec = serde_json::json!({"spec": {"csi": null, self.field: source}});
        bed.volume(name, "", "1Gi").with(spec)
    }
}
