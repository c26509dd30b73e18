//! Kubernetes access modes and volume modes as CSI volume capabilities.

use chandler_csi::volume_capability::{self, AccessType, BlockVolume, MountVolume};
use chandler_csi::{AccessMode as CsiMode, VolumeCapability};
use smol_str::SmolStr;

use super::{AccessMode, CsiVolume, VolumeMode};
use crate::clients::driver::Capabilities;

/// The CSI mode that one Kubernetes mode asks for.
pub fn csi_mode(mode: AccessMode, driver: Capabilities) -> Result<CsiMode, &'static str> {
    Ok(match (mode, driver.single_node_multi_writer) {
        (AccessMode::ReadWriteOnce | AccessMode::ReadWriteOncePod, false) => {
            CsiMode::SingleNodeWriter
        }
        (AccessMode::ReadWriteOnce, true) => CsiMode::SingleNodeMultiWriter,
        (AccessMode::ReadWriteOncePod, true) => CsiMode::SingleNodeSingleWriter,
        (AccessMode::ReadOnlyMany, _) => CsiMode::MultiNodeReaderOnly,
        (AccessMode::ReadWriteMany, _) => CsiMode::MultiNodeMultiWriter,
        (AccessMode::Unrecognised, _) => {
            return Err("spec.accessModes has a mode that this version does not know");
        }
    })
}

/// `csi_mode` is the mode's number in the CSI specification.
pub fn capability(
    csi_mode: i32,
    mode: VolumeMode,
    fs_type: &str,
    mount_flags: &[SmolStr],
) -> VolumeCapability {
    let access_type = match mode {
        VolumeMode::Block => AccessType::Block(BlockVolume {}),
        VolumeMode::Filesystem => AccessType::Mount(MountVolume {
            fs_type: fs_type.to_owned(),
            mount_flags: mount_flags.iter().map(ToString::to_string).collect(),
        }),
    };
    VolumeCapability {
        access_type: Some(access_type),
        access_mode: Some(volume_capability::AccessMode { mode: csi_mode }),
    }
}

/// The one capability with which an existing volume is published or expanded.
pub fn of_volume(
    CsiVolume { traits: volume, .. }: &CsiVolume,
    default_fs_type: &str,
    driver: Capabilities,
) -> Result<VolumeCapability, &'static str> {
    let mode = csi_mode(folded(&volume.access_modes)?, driver)?;
    let fs_type = if volume.fs_type.is_empty() { default_fs_type } else { &volume.fs_type };
    Ok(capability(mode.into(), volume.mode, fs_type, &volume.mount_options))
}

fn folded(modes: &[AccessMode]) -> Result<AccessMode, &'static str> {
    let first = *modes.first().ok_or("spec.accessModes is empty")?;
    if modes.iter().all(|&mode| mode == first) {
        Ok(first)
    } else if modes.contains(&AccessMode::ReadWriteOncePod) {
        Err("spec.accessModes has ReadWriteOncePod with another mode")
    } else if modes.contains(&AccessMode::ReadWriteMany) {
        Ok(AccessMode::ReadWriteMany)
    } else {
        Err("spec.accessModes has both ReadOnlyMany and ReadWriteOnce, which no CSI mode expresses")
    }
}

#[cfg(test)]
mod tests {
    use super::AccessMode::*;
    use super::*;

    #[test]
    fn a_volumes_modes_fold_into_one() {
        assert_eq!(folded(&[ReadWriteOnce, ReadWriteOnce]), Ok(ReadWriteOnce));
        assert_eq!(folded(&[ReadOnlyMany, ReadWriteOnce, ReadWriteMany]), Ok(ReadWriteMany));
        for modes in [&[][..], &[ReadOnlyMany, ReadWriteOnce], &[ReadWriteOncePod, ReadWriteMany]] {
            assert!(folded(modes).is_err(), "{modes:?}");
        }
    }

    #[test]
    fn single_node_modes_follow_the_drivers_capability() {
        let modes = |single_node_multi_writer| {
            [ReadWriteOnce, ReadWriteOncePod].map(|mode| {
                csi_mode(mode, Capabilities { single_node_multi_writer, ..Capabilities::default() })
                    .unwrap()
            })
        };
        assert_eq!(modes(false), [CsiMode::SingleNodeWriter; 2]);
        assert_eq!(modes(true), [CsiMode::SingleNodeMultiWriter, CsiMode::SingleNodeSingleWriter]);
    }
}
