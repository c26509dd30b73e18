//! Writes container images as archives, with no daemon and no registry.
//!
//! An archive is an OCI image layout. One for a single architecture has Docker's `manifest.json`
//! too, so containerd, Docker, Podman and skopeo all load it. It holds no times: the same binaries
//! always give the same bytes.

mod elf;
mod image;

pub use image::{Layer, chandler_images, multi_architecture_images};

/// The roles that grant every right that Chandler uses, as YAML.
pub const ROLES: &str = include_str!("../roles.yaml");
