//! The in-tree volume plugins that Kubernetes has migrated to CSI drivers.
//!
//! This is the table of their names and rules. `cache/in_tree` translates by it.

/// One migrated plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InTreePlugin {
    /// AWS Elastic Block Store.
    AwsEbs,
    /// Azure Disk.
    AzureDisk,
    /// Azure File.
    AzureFile,
    /// OpenStack Cinder.
    Cinder,
    /// GCE Persistent Disk.
    GcePd,
    /// Portworx.
    Portworx,
    /// vSphere.
    Vsphere,
}

/// One row of the table.
#[derive(Clone, Copy)]
pub(crate) struct Rules {
    pub driver: &'static str,
    pub provisioner: &'static str,
    /// The field of a PV's spec that holds its source.
    pub field: &'static str,
    /// The driver's topology key for zones.
    pub zone_key: Option<&'static str>,
    /// Whether a class's `fstype` becomes the sidecars' own parameter.
    pub moves_fs_type: bool,
    /// Whether a class's `zone` and `zones` become its `allowedTopologies`.
    pub has_zone_parameters: bool,
    pub affinity: Affinity,
}

/// How an in-tree PV says where its volume is.
#[derive(Clone, Copy)]
pub(crate) enum Affinity {
    /// With the driver's own keys.
    AsReported,
    /// With Kubernetes' zone key.
    Zone,
    /// With that, and the region that this function finds in the zone's name.
    RegionInZone(fn(&str) -> Option<&str>),
    /// With that, and the region that the driver reports under this key.
    RegionKey(&'static str),
}

impl InTreePlugin {
    pub(crate) const ALL: [Self; 7] = [
        Self::AwsEbs,
        Self::AzureDisk,
        Self::AzureFile,
        Self::Cinder,
        Self::GcePd,
        Self::Portworx,
        Self::Vsphere,
    ];

    /// The plugin that `driver` took over from.
    pub fn migrated_to(driver: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|plugin| plugin.rules().driver == driver)
    }

    /// The name that its StorageClasses give as `provisioner`.
    pub fn provisioner(self) -> &'static str {
        self.rules().provisioner
    }

    /// The field of a PV's spec that holds its source.
    pub fn source_field(self) -> &'static str {
        self.rules().field
    }

    pub(crate) fn rules(self) -> Rules {
        match self {
            Self::AwsEbs => Rules {
                driver: "ebs.csi.aws.com",
                provisioner: "kubernetes.io/aws-ebs",
                field: "awsElasticBlockStore",
                zone_key: Some("topology.ebs.csi.aws.com/zone"),
                moves_fs_type: true,
                has_zone_parameters: true,
                affinity: Affinity::RegionInZone(aws_region),
            },
            Self::AzureDisk => Rules {
                driver: "disk.csi.azure.com",
                provisioner: "kubernetes.io/azure-disk",
                field: "azureDisk",
                zone_key: Some("topology.disk.csi.azure.com/zone"),
                moves_fs_type: false,
                has_zone_parameters: true,
                affinity: Affinity::AsReported,
            },
            Self::AzureFile => Rules {
                driver: "file.csi.azure.com",
                provisioner: "kubernetes.io/azure-file",
                field: "azureFile",
                zone_key: None,
                moves_fs_type: false,
                has_zone_parameters: false,
                affinity: Affinity::AsReported,
            },
            Self::Cinder => Rules {
                driver: "cinder.csi.openstack.org",
                provisioner: "kubernetes.io/cinder",
                field: "cinder",
                zone_key: Some("topology.cinder.csi.openstack.org/zone"),
                moves_fs_type: true,
                has_zone_parameters: false,
                affinity: Affinity::Zone,
            },
            Self::GcePd => Rules {
                driver: "pd.csi.storage.gke.io",
                provisioner: "kubernetes.io/gce-pd",
                field: "gcePersistentDisk",
                zone_key: Some("topology.gke.io/zone"),
                moves_fs_type: true,
                has_zone_parameters: true,
                affinity: Affinity::RegionInZone(gce_region),
            },
            Self::Portworx => Rules {
                driver: "pxd.portworx.com",
                provisioner: "kubernetes.io/portworx-volume",
                field: "portworxVolume",
                zone_key: None,
                moves_fs_type: false,
                has_zone_parameters: false,
                affinity: Affinity::AsReported,
            },
            Self::Vsphere => Rules {
                driver: "csi.vsphere.vmware.com",
                provisioner: "kubernetes.io/vsphere-volume",
                field: "vsphereVolume",
                zone_key: Some("topology.csi.vmware.com/zone"),
                moves_fs_type: true,
                has_zone_parameters: false,
                affinity: Affinity::RegionKey("topology.csi.vmware.com/region"),
            },
        }
    }
}

/// An ordinary zone is its region and a letter. Local and Wavelength Zones add whole parts.
fn aws_region(zone: &str) -> Option<&str> {
    let parts: Vec<_> = zone.split('-').collect();
    match parts[..] {
        [_, _, last] | [_, _, _, last] if last.len() == 2 => zone.get(..zone.len() - 1),
        [a, b, c, _, _] | [a, b, c, _, _, _, _] => zone.get(..a.len() + b.len() + c.len() + 2),
        _ => None,
    }
}

pub(crate) fn gce_region(zone: &str) -> Option<&str> {
    let (region, _) = zone.rsplit_once('-')?;
    (region.matches('-').count() == 1).then_some(region)
}
