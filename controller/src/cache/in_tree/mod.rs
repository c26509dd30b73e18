//! Translates between an in-tree plugin's objects and its CSI driver's, as pure functions.
//!
//! A class and a PV go *forward* as they enter the cache, so that the parts see only CSI forms.
//! A new PV goes *back* before it is stored. The kubelet translates that PV forward again with
//! Kubernetes' own library, so both directions must agree with that library, oddities included.

mod back;
mod class;
mod forward;
pub mod handle;
#[cfg(test)]
mod tests;
mod topology;

use chandler_crds::Reason;

pub use self::back::translate_back;
pub(super) use self::class::translate_class;
pub(super) use self::forward::Source;
pub(super) use self::topology::{ZoneLabels, is_in_reach};

/// What became of a PV's in-tree source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Translation {
    /// It has none of this driver's plugin.
    Unneeded,
    /// It is translated, and Kubernetes has marked the PV as migrated to this driver.
    Marked,
    /// It is translated, and the PV lacks that mark, as a static one does.
    Unmarked,
    Failed(Untranslatable),
}

/// Why an in-tree PV has no CSI form. Each text goes on from the PV's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Untranslatable {
    #[error("is in-tree, and --ignore-in-tree-volumes is set")]
    Ignored,
    #[error("has a volumeID that is not of the form aws://ZONE/vol-ID")]
    EbsVolumeId,
    #[error("has a zone label whose zones are not those of one region")]
    GceZones,
    #[error("has an azureDisk.kind other than Managed, which the CSI driver does not serve")]
    UnmanagedDisk,
    #[error("has neither an azureFile.secretNamespace nor a claimRef")]
    NoSecretNamespace,
}

impl Untranslatable {
    pub fn reason(self) -> Reason {
        if self == Self::Ignored { Reason::InTreeVolume } else { Reason::InvalidVolume }
    }
}
