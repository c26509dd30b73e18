//! The in-tree volume plugins that Kubernetes has migrated to CSI drivers.
//!
//! Chandler does not convert their classes and PVs. It recognises them, so that it can say so.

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

impl InTreePlugin {
    /// The plugin that `driver` took over from.
    pub fn migrated_to(driver: &str) -> Option<Self> {
        Some(match driver {
            "ebs.csi.aws.com" => Self::AwsEbs,
            "disk.csi.azure.com" => Self::AzureDisk,
            "file.csi.azure.com" => Self::AzureFile,
            "cinder.csi.openstack.org" => Self::Cinder,
            "pd.csi.storage.gke.io" => Self::GcePd,
            "pxd.portworx.com" => Self::Portworx,
            "csi.vsphere.vmware.com" => Self::Vsphere,
            _ => return None,
        })
    }

    /// The name that its StorageClasses give as `provisioner`.
    pub fn provisioner(self) -> &'static str {
        match self {
            Self::AwsEbs => "kubernetes.io/aws-ebs",
            Self::AzureDisk => "kubernetes.io/azure-disk",
            Self::AzureFile => "kubernetes.io/azure-file",
            Self::Cinder => "kubernetes.io/cinder",
            Self::GcePd => "kubernetes.io/gce-pd",
            Self::Portworx => "kubernetes.io/portworx-volume",
            Self::Vsphere => "kubernetes.io/vsphere-volume",
        }
    }
}
