//! The client tools: `chandler why`, and `chandler ui` in a real browser.

mod page;
mod plugin;
mod why;

use std::path::Path;

use chandler_e2e::prelude::*;

use crate::api::live::Live;

const QUICK: [&str; 3] =
    ["--retry-interval-start=200ms", "--retry-interval-max=1s", "--capacity-poll-interval=500ms"];

/// An account with the cluster's own `view` role in the bed's namespace, and what an install adds to that.
async fn tenant(bed: &Bed) -> Result<Account> {
    let account = bed.account("tenant", &Rights::default()).await?;
    let aggregated = json!({
        "metadata": {"labels": {"rbac.authorization.k8s.io/aggregate-to-view": "true"}},
        "rules": [{"apiGroups": [bed.api_group], "resources": ["*"], "verbs": ["get", "list", "watch"]}],
    });
    bed.create(CLUSTER_ROLE.named(&bed.name("view")).with(aggregated)).await?;
    bed.create(ROLE_BINDING.named("view").with(json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"},
        "subjects": [{"kind": "ServiceAccount", "namespace": bed.namespace, "name": account.name}],
    })))
    .await?;
    let rows = format!("provisions.{}", bed.api_group);
    let can_list = ["auth", "can-i", "list", &rows, "--as", &account.user];
    eventually("the role to take effect", async || bed.kubectl(can_list).await).await?;
    Ok(account)
}

/// What a command prints on both streams, and its exit code.
async fn outcome(command: std::process::Command) -> Result<(Option<i32>, String)> {
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await?;
    Ok((output.status.code(), String::from_utf8([output.stdout, output.stderr].concat())?))
}

fn admin(bed: &Bed) -> &Path {
    &bed.cluster.kubeconfig
}
