//! gRPC bindings for the part of the Container Storage Interface that Chandler uses.
//!
//! The types are generated from `proto/csi.proto`. `Debug` never shows a secret's value; the `serde`
//! feature, with which the test driver records its calls, does serialize them.

mod redact;

#[allow(missing_docs, reason = "generated; the CSI specification defines each field")]
mod generated {
    tonic::include_proto!("csi.v1");
}

pub use generated::{
    controller_service_capability::rpc::Type as ControllerRpc,
    node_service_capability::rpc::Type as NodeRpc,
    plugin_capability::service::Type as PluginService,
    volume_capability::access_mode::Mode as AccessMode, *,
};
pub use redact::SecretValues;

// These two are plain numbers because the enums that they belong to were released without them.

/// The controller capability `LIST_SNAPSHOTS`.
pub const LIST_SNAPSHOTS: i32 = 6;
/// The plugin service `GROUP_CONTROLLER_SERVICE`.
pub const GROUP_CONTROLLER_SERVICE: i32 = 3;
