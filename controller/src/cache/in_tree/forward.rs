//! The CSI source that an in-tree PV stands for.

use std::sync::Arc;

use k8s_openapi::api::core::v1 as core;
use percent_encoding::percent_decode_str;
use smol_str::{SmolStr, ToSmolStr, format_smolstr};

use super::handle::{Disk, UNSPECIFIED};
use super::topology::{ZONE_SEPARATOR, common_region};
use super::{Untranslatable, ZoneLabels};
use crate::base::in_tree::gce_region;
use crate::cache::meta::non_empty;
use crate::cache::volume::{WireCsi, secret};
use crate::cache::{AccessMode, WireMeta};
use crate::clients::cluster::ObjectId;

/// What the plugin puts around a storage account's name to name its secret.
pub const AZURE_SECRET_PREFIX: &str = "azure-storage-account-";
pub const AZURE_SECRET_SUFFIX: &str = "-secret";

/// A PV's in-tree source.
pub enum Source {
    AwsEbs(Box<core::AWSElasticBlockStoreVolumeSource>),
    AzureDisk(Box<core::AzureDiskVolumeSource>),
    AzureFile(Box<core::AzureFilePersistentVolumeSource>),
    Cinder(Box<core::CinderPersistentVolumeSource>),
    GcePd(Box<core::GCEPersistentDiskVolumeSource>),
    Portworx(Box<core::PortworxVolumeSource>),
    Vsphere(Box<core::VsphereVirtualDiskVolumeSource>),
}

impl Source {
    pub fn into_csi(
        self,
        metadata: &WireMeta<ZoneLabels>,
        claim: Option<&ObjectId>,
    ) -> Result<WireCsi, Untranslatable> {
        Ok(match self {
            Self::AwsEbs(disk) => csi(ebs_handle(&disk.volume_id)?, disk.fs_type, disk.read_only)
                .with("partition", Some(disk.partition.unwrap_or(0).to_string())),
            Self::AzureDisk(disk) => {
                if disk.kind.is_some_and(|kind| !kind.eq_ignore_ascii_case("Managed")) {
                    return Err(Untranslatable::UnmanagedDisk);
                }
                csi(disk.disk_uri, disk.fs_type.clone(), disk.read_only)
                    .with("kind", Some("Managed".to_owned()))
                    .with("cachingmode", disk.caching_mode)
                    .with("fstype", disk.fs_type)
            }
            Self::AzureFile(share) => {
                csi(azure_file_handle(&share, metadata, claim)?, None, share.read_only)
                    .with("sharename", Some(share.share_name))
            }
            Self::Cinder(disk) => csi(disk.volume_id, disk.fs_type, disk.read_only),
            Self::GcePd(disk) => {
                let partition = disk.partition.filter(|&partition| partition != 0);
                csi(gce_handle(&disk.pd_name, &metadata.labels)?, disk.fs_type, disk.read_only)
                    .with("partition", Some(partition.map(|it| it.to_string()).unwrap_or_default()))
            }
            Self::Portworx(disk) => {
                let annotations = &metadata.annotations;
                let secret = secret(
                    &annotations.portworx_secret_namespace,
                    &annotations.portworx_secret_name,
                );
                WireCsi {
                    controller_publish_secret_ref: secret.clone(),
                    controller_expand_secret_ref: secret,
                    ..csi(disk.volume_id, disk.fs_type, None)
                }
            }
            Self::Vsphere(disk) => csi(disk.volume_path, disk.fs_type, None).with(
                "storagepolicyname",
                disk.storage_policy_name.filter(|name| !name.is_empty()),
            ),
        })
    }

    /// GCE's plugin took any access modes, and attached a writable disk to one node all the same.
    pub fn access_modes(&self, stored: Arc<[AccessMode]>) -> Arc<[AccessMode]> {
        use AccessMode::{ReadOnlyMany, ReadWriteMany, ReadWriteOnce};
        if !matches!(self, Self::GcePd(_)) {
            return stored;
        }
        let is_writable = stored.contains(&ReadWriteOnce) || stored.contains(&ReadWriteMany);
        let is_read_only = stored.contains(&ReadOnlyMany) && !is_writable;
        Arc::new([if is_read_only { ReadOnlyMany } else { ReadWriteOnce }])
    }
}

fn csi(handle: impl Into<SmolStr>, fs_type: Option<String>, read_only: Option<bool>) -> WireCsi {
    WireCsi {
        volume_handle: handle.into(),
        fs_type: fs_type.unwrap_or_default().into(),
        read_only: read_only.unwrap_or(false),
        ..WireCsi::default()
    }
}

impl WireCsi {
    /// Adds a volume attribute, if it has a value.
    fn with(mut self, key: &str, value: Option<String>) -> Self {
        self.volume_attributes.extend(value.map(|value| (key.into(), value.into())));
        self
    }
}

pub fn ebs_handle(volume_id: &str) -> Result<SmolStr, Untranslatable> {
    let Some(url) = volume_id.strip_prefix("aws://") else { return Ok(volume_id.into()) };
    let zone_and_path = url.split(['?', '#']).next().unwrap_or_default();
    let (_, path) = zone_and_path.split_once('/').ok_or(Untranslatable::EbsVolumeId)?;
    let path = percent_decode_str(path).decode_utf8_lossy();
    let id = path.trim_matches('/');
    if !id.starts_with("vol-") || id.contains('/') {
        return Err(Untranslatable::EbsVolumeId);
    }
    Ok(id.into())
}

/// The PV has no project, and its zone counts only if a label has it.
fn gce_handle(name: &str, labels: &ZoneLabels) -> Result<SmolStr, Untranslatable> {
    let label = non_empty(labels.beta.clone()).or(non_empty(labels.ga.clone()));
    let (scope, location) = match label.as_deref() {
        Some(zones) if zones.contains(ZONE_SEPARATOR) => {
            let region = common_region(zones.split(ZONE_SEPARATOR), gce_region);
            ("regions", region.ok_or(Untranslatable::GceZones)?)
        }
        zone => ("zones", zone.unwrap_or(UNSPECIFIED)),
    };
    Ok(Disk { project: UNSPECIFIED, scope, location, name }.to_smolstr())
}

fn azure_file_handle(
    share: &core::AzureFilePersistentVolumeSource,
    metadata: &WireMeta<ZoneLabels>,
    claim: Option<&ObjectId>,
) -> Result<SmolStr, Untranslatable> {
    let namespace =
        share.secret_namespace.as_deref().or(claim.map(|claim| claim.key.namespace.as_str()));
    let namespace =
        namespace.filter(|it| !it.is_empty()).ok_or(Untranslatable::NoSecretNamespace)?;
    let account = azure_account(&share.secret_name).unwrap_or(&share.secret_name);
    let group = metadata.annotations.azure_resource_group.as_deref().unwrap_or_default();
    Ok(format_smolstr!("{group}#{account}#{}#{}#{namespace}", share.share_name, metadata.name))
}

fn azure_account(secret_name: &str) -> Option<&str> {
    let (_, rest) = secret_name.split_once(AZURE_SECRET_PREFIX)?;
    let (account, _) = rest.rsplit_once(AZURE_SECRET_SUFFIX)?;
    (!account.is_empty()).then_some(account)
}
