//! Reads what a check needs from a cluster. Nothing that it sends is stored.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use http::Request;
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};

use super::manifest::{self, KINDS, items, text};
use super::rights::{Right, Verdict};
use super::workload::Workload;

const PAGE: usize = 500;
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct ClusterReader(pub kube::Client);

impl ClusterReader {
    pub async fn workloads(&self, namespace: &str) -> Result<Vec<Value>> {
        let mut workloads = Vec::new();
        for kind in KINDS {
            let plural = format!("{}s", kind.to_ascii_lowercase());
            let path = format!("/apis/apps/v1/namespaces/{namespace}/{plural}");
            for mut workload in self.list(&path, |_| true).await? {
                workload["kind"] = kind.into();
                workloads.push(workload);
            }
        }
        Ok(workloads)
    }

    /// `None` when the CRD is not installed.
    pub async fn journals(&self, namespace: &str) -> Result<Option<Vec<Value>>> {
        let path = format!("/apis/chandler.dev/v1alpha1/namespaces/{namespace}/provisionjournals");
        match self.list(&path, |_| true).await {
            Err(error) if error.is::<NotServed>() => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// The names of the Leases that the workload's pods hold.
    pub async fn leases(&self, workload: &Workload) -> Result<Vec<String>> {
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", workload.namespace);
        let pods = format!("{}-", workload.name);
        let held = self.list(&path, |l| text(l, "/spec/holderIdentity").starts_with(&pods)).await?;
        Ok(held.iter().map(|lease| manifest::name(lease).to_owned()).collect())
    }

    /// The objects that `keep` accepts, read a page at a time.
    pub async fn list(&self, path: &str, keep: impl Fn(&Value) -> bool) -> Result<Vec<Value>> {
        let (mut objects, mut token) = (Vec::new(), String::new());
        loop {
            let request = Request::get(format!("{path}?limit={PAGE}&continue={token}"));
            let page = self.send(request.body(Vec::new())?).await.with_context(|| {
                format!("cannot list {}", path.rsplit('/').next().unwrap_or_default())
            })?;
            objects.extend(items(&page, "/items").iter().filter(|o| keep(o)).cloned());
            text(&page, "/metadata/continue").clone_into(&mut token);
            if token.is_empty() {
                return Ok(objects);
            }
        }
    }

    /// Fails with [`Forbidden`] if the user may not ask.
    pub async fn verdict(&self, workload: &Workload, right: &Right, verb: &str) -> Result<Verdict> {
        let (resource, subresource) =
            right.resource.split_once('/').unwrap_or((right.resource, ""));
        let review = json!({"spec": {
            "user": workload.user(),
            "groups": workload.groups(),
            "resourceAttributes": {
                "verb": verb,
                "group": right.group,
                "resource": resource,
                "subresource": subresource,
                "namespace": right.namespace,
                "name": right.name,
            },
        }});
        let request = Request::post("/apis/authorization.k8s.io/v1/subjectaccessreviews")
            .header(CONTENT_TYPE, "application/json")
            .body(review.to_string().into_bytes())?;
        let reply = self.send(request).await.context("cannot ask about the account's rights")?;
        Ok(verdict_in(&reply["status"]))
    }

    async fn send(&self, request: Request<Vec<u8>>) -> Result<Value> {
        let reply = tokio::time::timeout(PATIENCE, self.0.request(request)).await;
        reply.context("kube-apiserver does not answer")?.map_err(|error| match error {
            kube::Error::Api(status) if status.code == 404 => NotServed.into(),
            kube::Error::Api(status) if status.code == 403 => Forbidden(status.message).into(),
            kube::Error::Api(status) => anyhow!("{}", status.message),
            other => anyhow!("cannot reach kube-apiserver: {}", anyhow!(other).root_cause()),
        })
    }
}

/// An authorizer that failed, such as a webhook, might have allowed it.
pub(super) fn verdict_in(status: &Value) -> Verdict {
    if status["allowed"] == true {
        Verdict::Granted
    } else if status["denied"] == true || text(status, "/evaluationError").is_empty() {
        Verdict::Missing
    } else {
        Verdict::Unknown
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Forbidden(String);

#[derive(Debug, thiserror::Error)]
#[error("the cluster does not serve them")]
struct NotServed;
