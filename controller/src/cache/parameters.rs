//! A class's parameters: which are ours to read, and which go to the driver.

use std::collections::BTreeMap;

use smol_str::SmolStr;

use super::secrets::Secrets;
use crate::clients::cluster::ObjectKey;

/// Keys under this prefix are for the sidecars, and never reach CreateVolume.
pub const RESERVED_PREFIX: &str = "csi.storage.k8s.io/";
pub(super) const FS_TYPE: &str = "csi.storage.k8s.io/fstype";

#[derive(Debug, PartialEq)]
pub struct Parameters {
    /// What CreateVolume gets.
    pub for_driver: BTreeMap<String, String>,
    pub fs_type: SmolStr,
    pub secrets: Secrets,
}

impl Parameters {
    /// The error names the key that is at fault.
    pub fn parse(all: &BTreeMap<String, String>, default_fs_type: &str) -> Result<Self, String> {
        let (reserved, for_driver): (BTreeMap<_, _>, _) =
            all.clone().into_iter().partition(|(key, _)| key.starts_with(RESERVED_PREFIX));
        if let Some(key) = reserved.keys().find(|key| *key != FS_TYPE && !Secrets::is_key(key)) {
            return Err(format!("parameter {key} is unknown, and its prefix is reserved"));
        }
        let mut fs_types =
            all.iter().filter(|(key, _)| *key == FS_TYPE || key.eq_ignore_ascii_case("fstype"));
        let fs_type = match (fs_types.next(), fs_types.next()) {
            (Some((first, _)), Some((second, _))) => {
                return Err(format!("parameters {first} and {second} both name a file system"));
            }
            (Some((_, fs_type)), None) if !fs_type.is_empty() => fs_type,
            _ => default_fs_type,
        };
        Ok(Self { for_driver, fs_type: fs_type.into(), secrets: Secrets::parse(all)? })
    }
}

/// The parameters that tell a driver the names of the claim and the PV.
pub fn name_parameters(claim: &ObjectKey, volume: &str) -> [(String, String); 3] {
    [("pvc/name", claim.name.as_str()), ("pvc/namespace", &claim.namespace), ("pv/name", volume)]
        .map(|(key, value)| (format!("{RESERVED_PREFIX}{key}"), value.to_owned()))
}

/// Whether a request tells the driver its claim's name, from which it may derive the volume.
pub fn names_claim(parameters: &BTreeMap<String, String>) -> bool {
    parameters.contains_key(&format!("{RESERVED_PREFIX}pvc/name"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(pairs: &[(&str, &str)]) -> Result<Parameters, String> {
        Parameters::parse(
            &pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect(),
            "ext4",
        )
    }

    #[test]
    fn reserved_keys_are_read_and_the_others_passed_on() {
        let parameters = parse(&[(FS_TYPE, "xfs"), ("type", "ssd")]).unwrap();
        assert_eq!(
            (parameters.fs_type.as_str(), Vec::from_iter(parameters.for_driver.keys())),
            ("xfs", vec![&"type".to_owned()])
        );
        let parameters = parse(&[("fsType", "btrfs")]).unwrap();
        assert_eq!((parameters.fs_type.as_str(), parameters.for_driver.len()), ("btrfs", 1));
        assert_eq!(parse(&[(FS_TYPE, "")]).unwrap().fs_type, "ext4");
    }

    #[test]
    fn a_fault_names_its_key() {
        assert!(
            parse(&[("csi.storage.k8s.io/fs-type", "x")])
                .unwrap_err()
                .contains("csi.storage.k8s.io/fs-type")
        );
        assert!(parse(&[(FS_TYPE, "x"), ("FSTYPE", "y")]).unwrap_err().contains("FSTYPE"));
    }
}
