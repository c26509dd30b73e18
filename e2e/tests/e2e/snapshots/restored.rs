//! Contents that a backup tool has restored, with their annotations but without their status.

use std::net::TcpListener;

use super::*;

/// Restores a content that has these further IDs, and deletes it before Chandler has seen it.
async fn restore_and_discard(bed: &Bed, scene: &Scene, handles: &[&str]) -> Result<()> {
    let mut others = Vec::new();
    for handle in handles {
        scene.driver.add_snapshot(handle, GIB).await?;
        others.push(json!({"handle": handle}));
    }
    let annotations = json!({"chandler.dev/other-snapshots": json!(others).to_string()});
    let content = bed.dynamic_content("restored", "gold", &scene.volume);
    bed.create(content.with(json!({"metadata": {"annotations": annotations}}))).await?;
    bed.discard(SNAPSHOT_CONTENT, "restored").await
}

/// Has every new event fail with a 500, through a webhook that never answers.
async fn break_events(bed: &Bed, webhook: &TcpListener) -> Result<()> {
    let group = "admissionregistration.k8s.io/v1";
    let configuration = json!({
        "apiVersion": group,
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "events"},
        "webhooks": [{
            "name": "events.example.com",
            "clientConfig": {"url": format!("https://{}/", webhook.local_addr()?)},
            "rules": [{
                "apiGroups": [""], "apiVersions": ["v1"],
                "operations": ["CREATE"], "resources": ["events"],
            }],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
            "timeoutSeconds": 1,
        }],
    });
    let path = format!("/apis/{group}/validatingwebhookconfigurations");
    bed.request(http::Method::POST, &path, Some(configuration)).await?;
    let probe = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": "probe"},
        "involvedObject": {"kind": "Pod", "namespace": "default", "name": "probe"},
    });
    let dry_run = "/api/v1/namespaces/default/events?dryRun=All";
    wait("events to fail", async || {
        let result = bed.request(http::Method::POST, dry_run, Some(probe.clone())).await;
        Ok(result.is_err_and(|error| format!("{error:#}").contains("events.example.com")))
    })
    .await
}

#[test]
fn further_ids_are_kept_and_reported_unless_another_content_wants_them() -> Result<()> {
    Bed::test(async |bed| {
        let scene = Scene::new(bed).await?;
        restore_and_discard(bed, &scene, &["id-stray", "id-wanted"]).await?;
        let keep = json!({"spec": {"deletionPolicy": "Retain"}});
        bed.create(bed.imported_content("rescued", "id-wanted").with(keep)).await?;
        let _chandler = snapshotter(bed).start().await?;
        bed.gone(SNAPSHOT_CONTENT, "restored").await?;
        assert_eq!(scene.handles().await?.len(), 2);
        let event = bed.event_saying(&bed.name("restored"), "PossibleLeak", "id-stray").await?;
        ensure!(!event.text("/message").contains("id-wanted"), "{event}");
        Ok(())
    })
}

#[test]
fn a_report_that_fails_for_ever_does_not_keep_the_content() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        let scene = Scene::new(bed).await?;
        let webhook = TcpListener::bind("127.0.0.1:0")?;
        break_events(bed, &webhook).await?;
        restore_and_discard(bed, &scene, &["id-stray"]).await?;
        let chandler = snapshotter(bed).start().await?;
        bed.gone(SNAPSHOT_CONTENT, "restored").await?;
        assert_eq!(scene.handles().await?, ["id-stray"]);
        assert_eq!(chandler.metrics().await?.sum("chandler_possible_leaks_total", &[]), 1.0);
        chandler.logged("does not delete id-stray").await
    })
}
