//! Writes container images as archives, with no daemon and no registry.
//!
//! An archive is an OCI image layout with Docker's `manifest.json` beside it, so containerd,
//! Docker, Podman and skopeo all load it. It holds no times: one binary always gives the same bytes.

mod elf;
mod image;

pub use image::{Layer, chandler_images};

/// The roles that grant every right that Chandler uses, as YAML.
pub const ROLES: &str = include_str!("../roles.yaml");
