//! A driver that is installed already: first only its sidecars' images change, then the three
//! containers become one, as `docs/migration.md` shows.

use std::fs;

use chandler_e2e::deploy;
use chandler_e2e::prelude::*;

use super::images::{self, REPOSITORY, TAG};
use super::{step, workload};

const NAME: &str = "installed";

pub async fn run(bed: &Bed, from_go: bool) -> Result<()> {
    step("a wrong flag shows in the pod's status", wrong_flag(bed)).await?;
    bed.account(NAME, &Rights::stock(&Sidecar::ALL)).await?;
    bed.create(deployment(bed)).await?;
    bed.create(bed.claim("old", "immediate", "1Gi")).await?;
    let use_volume = async || {
        workload::start_pod(bed, "old").await?;
        workload::write(bed, "old", "kept").await
    };
    if from_go {
        step("the Go sidecars serve a volume", use_volume()).await?;
    }
    step("only the three images change", async {
        let mut args = ["set", "image", "deployment", NAME].map(str::to_owned).to_vec();
        args.extend(Sidecar::ALL.map(|s| format!("{}={}", s.program(), images::chandler_as(s))));
        bed.kubectl(args).await?;
        rolled_out(bed).await
    })
    .await?;
    if !from_go {
        step("with no Go sidecars given, Chandler makes the volume", use_volume()).await?;
    }
    step("the three provision, expand, detach and attach", async {
        bed.create(bed.claim("new", "immediate", "1Gi")).await?;
        bed.bound("new").await?;
        workload::grow(bed, "old", "2Gi").await?;
        workload::stop_pod(bed, "old").await?;
        workload::start_pod(bed, "old").await
    })
    .await?;
    step("chandler check and the Kustomize component swap three for one", merge(bed)).await?;
    step("that one serves the API and the old volume", async {
        workload::expect_capacity(bed, "immediate").await?;
        workload::grow(bed, "old", "3Gi").await?;
        workload::expect_text(bed, "old", "kept").await?;
        workload::stop_pod(bed, "old").await?;
        workload::delete_claims(bed).await
    })
    .await
}

async fn wrong_flag(bed: &Bed) -> Result<()> {
    let image = images::chandler_as(Sidecar::Attacher);
    let container = json!({"name": "attacher", "image": image, "args": ["--timout=1m"]});
    let spec = json!({"spec": {"restartPolicy": "Never", "containers": [container]}});
    bed.create(POD.named("mistyped").with(spec)).await?;
    let pod = bed.until(POD, "mistyped", |pod| pod["status"]["phase"] == "Failed").await?;
    let message = pod.text("/status/containerStatuses/0/state/terminated/message");
    ensure!(message.contains("did you mean --timeout?"), "its message is {message:?}");
    Ok(())
}

/// A controller as drivers' charts write it: each sidecar has an image, arguments and the socket.
fn deployment(bed: &Bed) -> Value {
    let socket = json!({"name": "socket", "mountPath": "/csi"});
    let driver = workload::driver_container(bed, &bed.driver_name);
    let mut containers = vec![workload::append(driver, "volumeMounts", [socket.clone()])];
    containers.extend(Sidecar::ALL.map(|sidecar| {
        json!({
            "name": sidecar.program(),
            "image": images::go_sidecar(sidecar),
            "imagePullPolicy": "Never",
            "args": ["--csi-address=$(ADDRESS)", "--leader-election=true", "--timeout=30s", "-v=2"],
            "env": [{"name": "ADDRESS", "value": "/csi/csi.sock"}],
            "securityContext": {"readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [socket],
        })
    }));
    let volumes = [
        workload::backend_volume(bed, &bed.driver_name),
        json!({"name": "socket", "emptyDir": {}}),
    ];
    DEPLOYMENT.named(NAME).with(json!({"metadata": {"namespace": bed.namespace}, "spec": {
        "selector": {"matchLabels": {"app": NAME}},
        "template": {
            "metadata": {"labels": {"app": NAME}},
            "spec": {"serviceAccountName": NAME, "containers": containers, "volumes": volumes},
        },
    }}))
}

async fn merge(bed: &Bed) -> Result<()> {
    let image = format!("--patch={REPOSITORY}:{TAG}");
    let patch =
        deploy::check(bed, &[NAME, "--api-service=chandler", "--cluster-wide", &image]).await?;
    let merged = bed.dir.join("merged.yaml");
    fs::write(&merged, deploy::kustomize(bed, &deployment(bed).to_string(), &patch, NAME).await?)?;
    // The Deployment was not made by `apply`, which must know the old containers to remove them.
    let original = bed.dir.join("original.json");
    fs::write(&original, deployment(bed).to_string())?;
    let file = |path: &std::path::Path| format!("--filename={}", path.display());
    bed.kubectl(["apply", "set-last-applied", "--create-annotation", &file(&original)]).await?;
    bed.kubectl(["apply", &file(&merged)]).await?;
    rolled_out(bed).await?;
    let containers = bed.get(DEPLOYMENT, NAME).await?.items("/spec/template/spec/containers").len();
    ensure!(containers == 2, "the pod has {containers} containers");
    let report = deploy::check(bed, &[NAME]).await?;
    ensure!(
        report.contains("Chandler runs with") && report.contains("No open entries"),
        "{report}"
    );
    Ok(())
}

/// Waits until no pod of an earlier template is left.
async fn rolled_out(bed: &Bed) -> Result<()> {
    bed.kubectl(["rollout", "status", "deployment", NAME, "--timeout=3m"]).await?;
    let pods = format!("{}?labelSelector=app={NAME}", bed.path(POD));
    wait("the old pod to end", async || Ok(bed.list_at(&pods).await?.len() == 1)).await
}
