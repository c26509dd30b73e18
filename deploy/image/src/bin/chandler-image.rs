//! Writes Chandler's five images as archives.

use std::path::PathBuf;

use anyhow::{Context, Result};
use chandler_deploy::multi_architecture_images;
use clap::Parser;

/// Writes Chandler's five images as archives.
#[derive(Parser)]
struct Flags {
    /// The statically linked chandler binary; give one for each architecture
    #[arg(long, required = true)]
    binary: Vec<PathBuf>,
    /// The main image's name; the others add -provisioner, -attacher, -resizer and -snapshotter
    #[arg(long)]
    repository: String,
    /// The images' tag
    #[arg(long, default_value = env!("CARGO_PKG_VERSION"))]
    tag: String,
    /// The folder for the archives
    #[arg(long)]
    output: PathBuf,
}

fn main() -> Result<()> {
    let Flags { binary, repository, tag, output } = Flags::parse();
    std::fs::create_dir_all(&output)
        .with_context(|| format!("cannot make {}", output.display()))?;
    for (name, archive) in multi_architecture_images(&binary, &repository, &tag, &output)? {
        println!("{}\t{name}", archive.display());
    }
    Ok(())
}
