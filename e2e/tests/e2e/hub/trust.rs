//! A report is taken only for its sender's own driver and node, and within the limits.

use chandler_e2e::rest::status_code;

use super::*;
use crate::api::direct::Reply;

/// A client, and the driver and node for which it reports.
struct Sender<'a> {
    bed: &'a Bed,
    client: Direct,
    driver: String,
    node: Option<String>,
}

impl<'a> Sender<'a> {
    /// Has the right to one subresource for the bed's driver, and a token of a pod on node `a`.
    async fn granted(bed: &'a Bed, subresource: &str) -> Result<Self> {
        let rights = Rights::default().with("", "nodes", "get");
        let account = bed.account(subresource, &rights).await?;
        let rules = json!([{
            "apiGroups": [bed.api_group],
            "resources": [format!("storagecontrollers/{subresource}")],
            "resourceNames": [bed.driver_name],
            "verbs": ["create", "watch"],
        }]);
        bed.patch(
            CLUSTER_ROLE,
            &format!("{}-{subresource}", bed.namespace),
            json!({"rules": rules}),
        )
        .await?;
        let spec = json!({"nodeName": bed.name("a"), "serviceAccountName": account.name});
        bed.create(bed.pod(subresource, &[]).with(json!({"spec": spec}))).await?;
        let bound = json!({"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": subresource}}});
        let path = format!("{}/{}/token", bed.path(SERVICE_ACCOUNT), account.name);
        let token = bed.request(http::Method::POST, &path, Some(bound)).await?;
        let client =
            Direct::new(bed, bed.cluster.port, Credential::Token(token.text("/status/token")))
                .await?;
        let node = (subresource == "nodereport").then(|| bed.name("a"));
        let sender = Self { bed, client, driver: bed.driver_name.clone(), node };
        wait("the role to take effect", async || Ok(sender.post("{").await?.code == 400)).await?;
        Ok(sender)
    }

    async fn post(&self, body: &str) -> Result<Reply> {
        let target = match &self.node {
            Some(node) => format!("nodereport?process=p&node={node}"),
            None => "report?process=p".to_owned(),
        };
        let path = everywhere(self.bed, &format!("storagecontrollers/{}/{target}", self.driver));
        self.client.send("POST", &path, body).await
    }

    /// A whole list, so that each report stands by itself.
    async fn report(&self, sequence: u64, changes: &[Value]) -> Result<Reply> {
        let controller =
            json!({"driver": self.driver, "nodeName": self.node, "parts": ["provisioner"]});
        let report = json!({"sequence": sequence, "beginsList": true, "endsList": true, "epoch": 1, "controller": controller, "changes": changes});
        self.post(&report.to_string()).await
    }

    async fn refused(&self, changes: &[Value], code: u16, text: &str) -> Result<()> {
        let reply = self.report(1000, changes).await?;
        ensure!(reply.code == code && reply.text.contains(text), "{}: {}", reply.code, reply.text);
        Ok(())
    }
}

fn queue(driver: &str, name: &str, queue: &str) -> Value {
    let status = json!({"queued": 0, "inFlight": 0, "backingOff": 0, "blocked": 0});
    let spec = json!({"driver": driver, "queue": queue, "workers": 1});
    json!({"kind": "WorkQueue", "name": name, "row": {"metadata": {"finalizers": ["x"]}, "spec": spec, "status": status}})
}

/// A copy of a served Provision, under a driver's name.
fn provision(row: &Value, change: Value) -> Value {
    json!({"kind": "Provision", "namespace": row["metadata"]["namespace"], "name": row.name(), "row": row.clone().with(change)})
}

#[test]
fn a_report_for_another_driver_node_or_claim_or_past_a_limit_changes_nothing() -> Result<()> {
    Bed::test(async |bed| {
        let hub = serving(bed, bed.hub()).await?;
        bed.add_node("a", "a").await?;
        bed.create(bed.class("theirs").with(json!({"provisioner": "other.example.com"}))).await?;
        bed.create(bed.claim("theirs", "theirs", "1Gi")).await?;
        bed.until(CLAIM, "theirs", |claim| {
            claim.annotation("volume.kubernetes.io/storage-provisioner").is_some()
        })
        .await?;
        let theirs = pending(bed, "theirs", Phase::Blocked, Reason::DriverNotInstalled).await?;
        let (driver, mut central) = (&bed.driver_name, Sender::granted(bed, "report").await?);

        let good = queue(driver, "good", "a\u{1b}[2Jb\nc");
        assert_eq!(central.report(1, std::slice::from_ref(&good)).await?.code, 200);
        let before = bed.rows("workqueues").await?;
        assert!(
            !before[0].text("/spec/queue").contains(char::is_control)
                && before[0].finalizers().is_empty()
        );

        // Each refused report also has a good row, which must not get in.
        let with_good = |bad: Value| [queue(driver, "more", "q"), bad];
        central
            .refused(
                &with_good(queue("other.example.com", "x", "q")),
                403,
                "cannot report for driver",
            )
            .await?;
        let stolen = provision(&theirs, json!({"spec": {"driver": driver}}));
        eventually("the hub to see whose claim it is", async || {
            central.refused(&[stolen.clone(), queue(driver, "../x", "q")], 400, "name").await?;
            central
                .refused(&with_good(stolen.clone()), 403, "belongs to driver other.example.com")
                .await
        })
        .await?;
        central
            .refused(
                &with_good(json!({"kind": "WorkQueue", "name": "x", "row": 7})),
                400,
                "this is no row",
            )
            .await?;
        central
            .refused(
                &with_good(queue(driver, "x", &"q".repeat(20_000))),
                413,
                "16384 bytes in a row",
            )
            .await?;
        central
            .refused(
                &vec![queue(driver, "x", &"q".repeat(10_000)); 30],
                413,
                "262144 bytes in a report",
            )
            .await?;
        // kube-apiserver lets this through on the right to watch alone.
        let target = format!("storagecontrollers/{driver}/report?process=p");
        let disguised = everywhere(bed, &format!("watch/namespaces/kube-system/{target}"));
        assert_eq!(central.client.send("POST", &disguised, "{}").await?.code, 405);
        let anonymous = Direct::new(bed, hub.secure_port, Credential::None).await?;
        assert_eq!(anonymous.send("POST", &everywhere(bed, &target), "{}").await?.code, 403);
        central.driver = "other.example.com".to_owned();
        central.refused(&[], 403, "cannot create resource").await?;

        let mut local = Sender::granted(bed, "nodereport").await?;
        let elsewhere =
            provision(&theirs, json!({"spec": {"driver": driver, "selectedNode": "b"}}));
        local.refused(&[elsewhere], 403, "cannot report for node b").await?;
        local.node = None;
        local.refused(&[], 403, "cannot create resource").await?;
        // kube-apiserver names a token's node from 1.30 on.
        local.node = Some(bed.name("b"));
        local.refused(&[], 403, &format!("a caller on node {}", bed.name("a"))).await?;

        assert_eq!(bed.rows("workqueues").await?, before);
        assert_eq!(source(&bed.rows("provisions").await?[0]), "cluster");
        let written = bed
            .request(http::Method::POST, &everywhere(bed, "storagecontrollers"), Some(json!({})))
            .await;
        assert_eq!(written.as_ref().err().and_then(status_code), Some(405));
        Ok(())
    })
}
