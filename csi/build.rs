//! Generates the bindings, with no need for `protoc`.

/// These get their `Debug` from `src/redact.rs`.
const CARRY_SECRETS: [&str; 6] = [
    ".csi.v1.CreateVolumeRequest",
    ".csi.v1.DeleteVolumeRequest",
    ".csi.v1.ControllerPublishVolumeRequest",
    ".csi.v1.ControllerUnpublishVolumeRequest",
    ".csi.v1.ControllerExpandVolumeRequest",
    ".csi.v1.ControllerModifyVolumeRequest",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    tonic_prost_build::configure()
        .btree_map(".")
        .skip_debug(CARRY_SECRETS)
        .build_transport(false)
        .type_attribute(
            ".",
            r#"#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]"#,
        )
        .compile_fds(protox::compile(["csi.proto"], ["proto"])?)?;
    Ok(())
}
