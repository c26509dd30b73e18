//! The CRDs of a test cluster: Chandler's own, and stand-ins for those of other projects.

use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result};
use http::Method;
use serde_json::{Value, json};

use super::ClusterOptions;
use crate::kind::*;
use crate::object::Object;
use crate::rest::Rest;
use crate::wait::eventually;

/// Names a folder with external-snapshotter's CRD files, to be used in place of the stand-ins.
pub const REAL_SNAPSHOT_CRDS: &str = "CHANDLER_SNAPSHOT_CRDS";

pub(super) async fn install(rest: &Rest, options: &ClusterOptions) -> Result<()> {
    if options.journal {
        for definition in chandler_crds::journal::definitions() {
            rest.create(serde_json::to_value(definition)?).await?;
        }
        served(rest, JOURNAL).await?;
    }
    if !options.snapshots {
        return Ok(());
    }
    let kinds =
        [SNAPSHOT, SNAPSHOT_CONTENT, SNAPSHOT_CLASS, GROUP_SNAPSHOT, GROUP_CONTENT, GROUP_CLASS];
    for kind in kinds {
        let definition = match env::var_os(REAL_SNAPSHOT_CRDS) {
            Some(folder) => read(Path::new(&folder), kind)?,
            None => stand_in(kind),
        };
        rest.create(definition).await?;
    }
    rest.create(stand_in(REFERENCE_GRANT)).await?;
    for kind in kinds.into_iter().chain([REFERENCE_GRANT]) {
        served(rest, kind).await?;
    }
    Ok(())
}

/// Installs a stand-in for another project's CRD, and waits until it is served.
pub async fn add(rest: &Rest, kind: Kind) -> Result<()> {
    rest.create(stand_in(kind)).await?;
    served(rest, kind).await
}

async fn served(rest: &Rest, kind: Kind) -> Result<()> {
    let path = rest.path(kind);
    eventually(kind.plural, async || rest.request(Method::GET, &path, None).await.map(drop)).await
}

fn read(folder: &Path, kind: Kind) -> Result<Value> {
    let (group, _) = kind.api_version.split_once('/').unwrap_or_default();
    let path = folder.join(format!("{group}_{}.yaml", kind.plural));
    let text = fs::read_to_string(&path).with_context(|| format!("read {}", path.display()))?;
    Ok(serde_saphyr::from_str(&text)?)
}

/// It takes any fields. Only a content's status is a subresource, and the others' is written with the rest.
fn stand_in(kind: Kind) -> Value {
    let (group, version) = kind.api_version.split_once('/').unwrap_or_default();
    let subresources = kind.kind.ends_with("Content").then(|| json!({"status": {}}));
    CRD.named(&format!("{}.{group}", kind.plural)).with(json!({
        "metadata": {"annotations": {"api-approved.kubernetes.io": "unapproved, for tests"}},
        "spec": {
            "group": group,
            "scope": if kind.is_namespaced() { "Namespaced" } else { "Cluster" },
            "names": {"kind": kind.kind, "plural": kind.plural},
            "versions": [{
                "name": version,
                "served": true,
                "storage": true,
                "subresources": subresources,
                "schema": {"openAPIV3Schema": {
                    "type": "object",
                    "x-kubernetes-preserve-unknown-fields": true,
                }},
            }],
        },
    }))
}
