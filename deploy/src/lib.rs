//! Builds Chandler's images and checks its manifests.
