//! The in-tree form in which a new PV is stored.

use k8s_openapi::api::core::v1 as core;

use super::forward::{AZURE_SECRET_PREFIX, AZURE_SECRET_SUFFIX, ebs_handle};
use super::handle::Disk;
use super::topology;
use crate::base::in_tree::InTreePlugin;
use crate::base::names::{AZURE_RESOURCE_GROUP, PROVISIONED_BY};

type Csi = core::CSIPersistentVolumeSource;

/// Translates a PV in CSI form. The error names the field of the driver's reply that is at fault.
pub fn translate_back(
    plugin: InTreePlugin,
    mut volume: core::PersistentVolume,
) -> Result<core::PersistentVolume, &'static str> {
    let spec = volume.spec.get_or_insert_default();
    let csi = spec.csi.take().unwrap_or_default();
    let annotations = volume.metadata.annotations.get_or_insert_default();
    annotations.insert(PROVISIONED_BY.to_owned(), plugin.provisioner().to_owned());
    let (volume_id, fs_type, read_only) =
        (csi.volume_handle.clone(), csi.fs_type.clone(), csi.read_only);
    let attribute = |key: &str| csi.volume_attributes.as_ref()?.get(key);
    match plugin {
        InTreePlugin::AwsEbs => {
            ebs_handle(&volume_id).map_err(|_| "its volume_id is a URL that names no volume")?;
            let partition = partition(attribute("partition"))?;
            spec.aws_elastic_block_store = Some(core::AWSElasticBlockStoreVolumeSource {
                volume_id,
                fs_type,
                read_only,
                partition,
            });
        }
        InTreePlugin::AzureDisk => spec.azure_disk = Some(azure_disk(&csi)?),
        InTreePlugin::AzureFile => {
            let (share, group) = azure_file(&csi)?;
            annotations
                .extend(group.map(|group| (AZURE_RESOURCE_GROUP.to_owned(), group.to_owned())));
            spec.azure_file = Some(share);
        }
        InTreePlugin::Cinder => {
            spec.cinder = Some(core::CinderPersistentVolumeSource {
                volume_id,
                fs_type,
                read_only,
                secret_ref: None,
            });
        }
        InTreePlugin::GcePd => {
            let disk = Disk::parse(&volume_id).ok_or("its volume_id is not the path of a disk")?;
            let pd_name = disk.name.to_owned();
            let partition = partition(attribute("partition").filter(|text| !text.is_empty()))?;
            spec.gce_persistent_disk = Some(core::GCEPersistentDiskVolumeSource {
                pd_name,
                fs_type,
                read_only,
                partition,
            });
        }
        InTreePlugin::Portworx => {
            spec.portworx_volume =
                Some(core::PortworxVolumeSource { volume_id, fs_type, read_only });
        }
        InTreePlugin::Vsphere => {
            let path = attribute("initialvolumefilepath").filter(|path| !path.is_empty());
            let volume_path =
                path.ok_or("its volume_context has no initialvolumefilepath")?.clone();
            spec.vsphere_volume = Some(core::VsphereVirtualDiskVolumeSource {
                volume_path,
                fs_type,
                ..Default::default()
            });
        }
    }
    if let Some(nodes) = spec.node_affinity.as_mut().and_then(|affinity| affinity.required.as_mut())
    {
        let labels = topology::translate_back(plugin, &mut nodes.node_selector_terms)?;
        volume.metadata.labels = (!labels.is_empty()).then_some(labels);
    }
    Ok(volume)
}

fn partition(text: Option<&String>) -> Result<Option<i32>, &'static str> {
    let number = text.map(|text| text.parse()).transpose();
    number.map_err(|_| "the partition in its volume_context is no number")
}

/// The Azure drivers take their keys in any letter case.
fn azure_attribute<'a>(csi: &'a Csi, wanted: &str) -> Option<&'a str> {
    let mut attributes = csi.volume_attributes.iter().flatten();
    let found =
        attributes.find(|(key, value)| key.eq_ignore_ascii_case(wanted) && !value.is_empty());
    found.map(|(_, value)| value.as_str())
}

fn azure_disk(csi: &Csi) -> Result<core::AzureDiskVolumeSource, &'static str> {
    let name =
        azure_disk_name(&csi.volume_handle).ok_or("its volume_id is not the URI of a disk")?;
    let fs_type = azure_attribute(csi, "fstype").or(csi.fs_type.as_deref());
    Ok(core::AzureDiskVolumeSource {
        disk_name: name.to_owned(),
        disk_uri: csi.volume_handle.clone(),
        kind: Some("Managed".to_owned()),
        caching_mode: azure_attribute(csi, "cachingmode").map(str::to_owned),
        // Written even if empty, since kube-apiserver would put ext4 in its place.
        fs_type: Some(fs_type.unwrap_or_default().to_owned()),
        read_only: csi.read_only,
    })
}

fn azure_disk_name(uri: &str) -> Option<&str> {
    let (is_well_formed, name) = if uri.starts_with("http") {
        let (account, name) = uri.rsplit_once("/vhds/")?;
        (account.contains("://"), name)
    } else {
        let (group, name) = uri.rsplit_once("/providers/Microsoft.Compute/disks/")?;
        (group.split_once("/subscriptions/")?.1.contains("/resourceGroups/"), name)
    };
    (is_well_formed && !name.is_empty()).then_some(name)
}

/// The source, and the resource group if the handle had to be read and names one.
fn azure_file(
    csi: &Csi,
) -> Result<(core::AzureFilePersistentVolumeSource, Option<&str>), &'static str> {
    let (secret, namespace) = match &csi.node_stage_secret_ref {
        Some(secret) => (secret.name.as_deref(), secret.namespace.as_deref()),
        None => (azure_attribute(csi, "secretname"), azure_attribute(csi, "secretnamespace")),
    };
    let parts: Vec<_> = csi.volume_handle.split('#').collect();
    let (share_name, secret_name, group) =
        match (azure_attribute(csi, "sharename"), secret, &parts[..]) {
            (Some(share), Some(secret), _) => (share, secret.to_owned(), None),
            (share, secret, &[group, account, share_in_handle, ..]) => {
                let usual = || format!("{AZURE_SECRET_PREFIX}{account}{AZURE_SECRET_SUFFIX}");
                let group = (!group.is_empty()).then_some(group);
                (share.unwrap_or(share_in_handle), secret.map_or_else(usual, str::to_owned), group)
            }
            _ => return Err("its volume_id is not of the form GROUP#ACCOUNT#SHARE"),
        };
    let source = core::AzureFilePersistentVolumeSource {
        share_name: share_name.to_owned(),
        secret_name,
        secret_namespace: Some(namespace.unwrap_or("default").to_owned()),
        read_only: csi.read_only,
    };
    Ok((source, group))
}
