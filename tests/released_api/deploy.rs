//! `chandler-deploy`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use chandler_deploy::{Layer, ROLES, chandler_images};

const _: &str = ROLES;
const _: fn(&Path, &str, &str, &Path) -> Result<Vec<(String, PathBuf)>> = chandler_images;
const _: fn(&Path, &str, &[String]) -> Result<Layer> = Layer::new;
const _: fn(&Layer, &str, &[&str], &Path) -> Result<()> = Layer::write_image;
