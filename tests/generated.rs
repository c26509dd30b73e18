//! The files that come from the code are current. `make generate` rewrites them.

use std::path::Path;
use std::{env, fs};

#[test]
fn generated_files_are_current() -> anyhow::Result<()> {
    let crds = format!("# Written by `make generate`.\n{}", chandler::crds()?);
    let files = [
        ("docs/flags.md", &chandler::flags::reference()),
        ("deploy/helm/chandler/crds/crds.yaml", &crds),
        ("deploy/kustomize/crds.yaml", &crds),
        // Kustomize reads no file outside a component's own folder.
        ("deploy/kustomize/report/crds.yaml", &crds),
    ];
    for (name, expected) in files {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(name);
        if env::var_os("CHANDLER_GENERATE").is_some() {
            fs::write(&path, expected)?;
        }
        assert!(fs::read_to_string(path)? == *expected, "{name} is stale: run `make generate`");
    }
    Ok(())
}
