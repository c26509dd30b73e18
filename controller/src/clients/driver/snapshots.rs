//! The calls about snapshots and group snapshots.

use std::time::Duration;

use chandler_csi as csi;

use super::{Driver, DriverError};

/// What a driver that takes snapshots may be able to do besides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SnapshotCapabilities {
    /// ListSnapshots.
    pub list: bool,
    /// The GroupController service.
    pub groups: bool,
}

macro_rules! calls {
    ($($name:ident = $method:literal ($request:ident) -> $reply:ident;)*) => {$(
        pub(crate) async fn $name(
            &self,
            request: csi::$request,
            timeout: Duration,
        ) -> Result<csi::$reply, DriverError> {
            self.call(concat!("/csi.v1.", $method), &request, timeout).await
        }
    )*};
}

impl Driver {
    /// As the driver reported them at the start.
    pub(crate) fn snapshot_capabilities(&self) -> SnapshotCapabilities {
        self.shared.snapshot_capabilities
    }

    calls! {
        create_snapshot = "Controller/CreateSnapshot" (CreateSnapshotRequest)
            -> CreateSnapshotResponse;
        delete_snapshot = "Controller/DeleteSnapshot" (DeleteSnapshotRequest)
            -> DeleteSnapshotResponse;
        list_snapshots = "Controller/ListSnapshots" (ListSnapshotsRequest) -> ListSnapshotsResponse;
        create_group = "GroupController/CreateVolumeGroupSnapshot"
            (CreateVolumeGroupSnapshotRequest) -> CreateVolumeGroupSnapshotResponse;
        delete_group = "GroupController/DeleteVolumeGroupSnapshot"
            (DeleteVolumeGroupSnapshotRequest) -> DeleteVolumeGroupSnapshotResponse;
        get_group = "GroupController/GetVolumeGroupSnapshot"
            (GetVolumeGroupSnapshotRequest) -> GetVolumeGroupSnapshotResponse;
    }
}
