//! The floor: one write to provision a volume and three to attach it, with no driver behind them.

use std::collections::HashSet;

use chandler_e2e::prelude::*;
use chandler_e2e::rest::Rest;
use futures::{StreamExt, TryStreamExt, future, stream};
use tokio_util::task::AbortOnDropHandle;

use super::load::{IN_FLIGHT, Watch, attacher_finalizer, provisioned_volume};

pub async fn start(bed: &Bed) -> Result<AbortOnDropHandle<()>> {
    let account = bed.account("floor", &Rights::stock(&Sidecar::ALL)).await?;
    let rest = Rest::new(chandler_e2e::cluster::client(&account.kubeconfig).await?, &bed.namespace);
    let is_handed_over = |claim: &Value| {
        future::ready(
            claim["metadata"]["annotations"]
                .get("volume.kubernetes.io/storage-provisioner")
                .is_some(),
        )
    };
    let claims = Watch::open(&rest, CLAIM).await?.into_stream().try_filter(is_handed_over);
    let attachments = Watch::open(&rest, ATTACHMENT).await?.into_stream();
    let (template, finalizer) =
        (provisioned_volume(bed, "", &Value::Null), attacher_finalizer(bed));
    let work = async move {
        let mut seen = HashSet::new();
        let new = stream::select(claims, attachments)
            .try_filter(|object| future::ready(seen.insert(object.uid().to_owned())));
        let served = new
            .map_ok(|object| serve(&rest, &template, &finalizer, object))
            .try_buffer_unordered(IN_FLIGHT);
        if let Some(Err(error)) =
            served.filter(|result| future::ready(result.is_err())).boxed().next().await
        {
            eprintln!("the floor stopped: {error:#}");
        }
    };
    Ok(AbortOnDropHandle::new(tokio::spawn(work)))
}

async fn serve(rest: &Rest, template: &Value, finalizer: &str, object: Value) -> Result<()> {
    let hold = json!({ "metadata": { "finalizers": [finalizer] } });
    match object.text("/spec/source/persistentVolumeName") {
        "" => {
            let claim =
                json!({ "namespace": rest.namespace, "name": object.name(), "uid": object.uid() });
            let name = format!("pvc-{}", object.uid());
            rest.create(template.clone().with(json!({ "metadata": { "name": name }, "spec": { "claimRef": claim, "csi": { "volumeHandle": name } } }))).await?;
        }
        volume => {
            rest.patch(VOLUME, volume, hold.clone()).await?;
            rest.patch(ATTACHMENT, object.name(), hold).await?;
            rest.patch_status(ATTACHMENT, object.name(), json!({ "status": { "attached": true } }))
                .await?;
        }
    }
    Ok(())
}
