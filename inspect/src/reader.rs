//! Reads from kube-apiserver, with a deadline. Nothing here can write.

use std::time::Duration;

use chandler_crds::text::sanitize;
use chandler_crds::{
    CATEGORY, DEFAULT_GROUP, Provision, Reason, SOURCE_ANNOTATION, Served, VERSION,
};
use http::header::WARNING;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::api::ListParams;
use kube::client::Body;
use kube::core::Request;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::subject::is_name;

const PATIENCE: Duration = Duration::from_secs(10);
const PAGE: u32 = 500;

/// What to tell a user whose cluster serves no Chandler API.
pub const HOW_TO_GET_AN_API: &str = "An administrator can add one, beside any driver and without changing it, by installing Chandler's Helm chart with --set hub=true.";

/// Why something could not be read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Unreadable {
    #[error("you lack the right")]
    Forbidden,
    #[error("the cluster does not serve them")]
    NotServed,
    #[error("{0}")]
    Failed(String),
}

impl Unreadable {
    pub fn from_status(code: u16, message: &str) -> Self {
        match code {
            401 => Self::Failed("the cluster does not accept your credentials".to_owned()),
            403 => Self::Forbidden,
            404 => Self::NotServed,
            _ => Self::Failed(format!("the cluster answered {code}: {}", sanitize(message, 300))),
        }
    }
}

impl From<kube::Error> for Unreadable {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::from_status(status.code, &status.message),
            kube::Error::SerdeError(error) => error.into(),
            other => {
                let cause = sanitize(&anyhow::Error::from(other).root_cause().to_string(), 300);
                Self::Failed(format!("kube-apiserver cannot be reached: {cause}"))
            }
        }
    }
}

impl From<serde_json::Error> for Unreadable {
    fn from(error: serde_json::Error) -> Self {
        let cause = sanitize(&error.to_string(), 300);
        Self::Failed(format!("this version of Chandler cannot read the reply: {cause}"))
    }
}

#[derive(Clone)]
pub struct Reader {
    pub client: kube::Client,
    /// The groups that the user has named. With none, they are discovered.
    pub named_groups: Vec<String>,
}

impl Reader {
    /// The object of this name in the collection at `path`, if there is one.
    pub async fn get<T: DeserializeOwned>(
        &self,
        path: &str,
        name: &str,
    ) -> Result<Option<T>, Unreadable> {
        // A pod may give any text as a claim's name.
        if !is_name(name) {
            return Ok(None);
        }
        let request = Request::new(path).get(name, &Default::default());
        match in_time(self.client.request(request.map_err(kube::Error::BuildRequest)?)).await {
            Err(Unreadable::NotServed) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// The objects that `keep` accepts, read a page at a time.
    pub async fn list<T: DeserializeOwned>(
        &self,
        path: &str,
        params: ListParams,
        keep: impl Fn(&T) -> bool,
    ) -> Result<Vec<T>, Unreadable> {
        #[derive(Deserialize)]
        struct Page<T> {
            metadata: ListMeta,
            items: Vec<T>,
        }
        let (mut params, mut objects) = (params.limit(PAGE), Vec::new());
        loop {
            let request = Request::new(path).list(&params).map_err(kube::Error::BuildRequest)?;
            let page: Page<T> = in_time(self.client.request(request)).await?;
            objects.extend(page.items.into_iter().filter(&keep));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(objects);
            }
        }
    }

    /// The rows of one of Chandler's kinds that a field selector picks.
    pub async fn rows<T: Served + DeserializeOwned>(
        &self,
        group: &str,
        namespace: Option<&str>,
        fields: &str,
    ) -> Result<Vec<T>, Unreadable> {
        let path = rows_path(group, namespace, T::PLURAL);
        let rows = self.list(&path, ListParams::default().fields(fields), |_| true).await?;
        Ok(rows.into_iter().map(decode_row).collect::<Result<_, _>>()?)
    }

    /// What the API says is missing from a list.
    pub async fn warnings(&self, path: &str) -> Result<Vec<String>, Unreadable> {
        let request = Request::new(path).list(&ListParams::default().limit(1));
        let request = request.map_err(kube::Error::BuildRequest)?.map(Body::from);
        let reply = in_time(self.client.send(request)).await?;
        let status = reply.status();
        if !status.is_success() {
            return Err(Unreadable::from_status(
                status.as_u16(),
                status.canonical_reason().unwrap_or_default(),
            ));
        }
        let headers = reply.headers().get_all(WARNING).iter();
        Ok(headers
            .filter_map(|header| warning_text(&String::from_utf8_lossy(header.as_bytes())))
            .collect())
    }

    /// A reader that skips discovery, whose reply can be a megabyte, unless `groups` is empty.
    pub fn knowing(&self, groups: Vec<String>) -> Self {
        Self { client: self.client.clone(), named_groups: groups }
    }

    /// The API groups in which Chandler serves rows. Each driver may have one of its own.
    pub async fn groups(&self) -> Result<Vec<String>, Unreadable> {
        if !self.named_groups.is_empty() {
            return Ok(self.named_groups.clone());
        }
        let mut groups = Vec::new();
        for group in in_time(self.client.list_api_groups_aggregated()).await?.items {
            let name = group.metadata.and_then(|metadata| metadata.name).unwrap_or_default();
            let resources = group.versions.iter().flat_map(|version| &version.resources);
            let is_ours = resources.flat_map(|it| &it.categories).any(|it| it == CATEGORY);
            // A group whose server is new or away is listed without its resources.
            if (is_ours || name == DEFAULT_GROUP) && is_name(&name) {
                groups.push(name);
            }
        }
        Ok(groups)
    }
}

pub fn rows_path(group: &str, namespace: Option<&str>, plural: &str) -> String {
    match namespace {
        Some(namespace) => format!("/apis/{group}/{VERSION}/namespaces/{namespace}/{plural}"),
        None => format!("/apis/{group}/{VERSION}/{plural}"),
    }
}

/// A newer server may give a reason that this version lacks. Its message still explains it.
pub fn decode_row<T: DeserializeOwned>(mut row: Value) -> serde_json::Result<T> {
    if let Some(reason) = row.pointer_mut("/status/reason")
        && reason.as_str().and_then(reason_named).is_none()
    {
        *reason = Reason::Unrecognized.as_str().into();
    }
    serde_json::from_value(row)
}

pub fn reason_named(name: &str) -> Option<Reason> {
    Reason::ALL.iter().copied().find(|reason| reason.as_str() == name)
}

/// Whether a hub made the row from the cluster's objects. The driver's own row knows more.
pub fn is_inferred(row: &Provision) -> bool {
    let annotations = row.metadata.annotations.as_ref();
    annotations.and_then(|all| all.get(SOURCE_ANNOTATION)).is_some_and(|source| source == "cluster")
}

/// The text of a header such as `299 - "text"`.
fn warning_text(header: &str) -> Option<String> {
    let quoted = header.split_once('"')?.1.strip_suffix('"')?;
    Some(sanitize(&quoted.replace("\\\"", "\""), 500))
}

async fn in_time<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Unreadable> {
    match tokio::time::timeout(PATIENCE, request).await {
        Ok(reply) => Ok(reply?),
        Err(_) => Err(Unreadable::Failed(format!("there was no answer in {PATIENCE:?}"))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_reason_from_a_newer_server_keeps_its_message() -> serde_json::Result<()> {
        let row: Provision = decode_row(json!({
            "metadata": {},
            "spec": {"driver": "d", "storageClassName": "fast", "volumeName": ""},
            "status": {"phase": "Blocked", "reason": "FromTheFuture", "message": "It waits.",
                "since": "2026-01-01T00:00:00Z", "attempts": 0},
        }))?;
        let status = row.status.operation;
        assert_eq!((status.reason, &*status.message), (Reason::Unrecognized, "It waits."));
        Ok(())
    }

    #[test]
    fn a_warning_loses_its_code_and_quotes() {
        assert_eq!(warning_text(r#"299 - "no \"x\" yet""#).as_deref(), Some(r#"no "x" yet"#));
        assert_eq!(warning_text("299"), None);
    }
}
