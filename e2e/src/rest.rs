//! Reads, writes and waits on objects as JSON.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::kind::{ATTRIBUTES_CLASS, CLAIM, EVENT, Kind, Scope, VOLUME};
use crate::object::Object;
use crate::wait::eventually;

/// A client with a default namespace and a prefix for cluster-scoped names.
#[derive(Clone)]
pub struct Rest {
    /// The underlying client.
    pub client: kube::Client,
    /// Where namespaced objects go, unless they name a namespace.
    pub namespace: String,
    pub(crate) prefix: String,
    pub(crate) attributes_class_version: &'static str,
    /// The kind, namespace and name of everything that was created, for the clean-up.
    pub(crate) created: Arc<Mutex<Vec<(Kind, String, String)>>>,
}

impl Rest {
    /// A client that adds no prefix.
    pub fn new(client: kube::Client, namespace: &str) -> Self {
        Self {
            client,
            namespace: namespace.to_owned(),
            prefix: String::new(),
            attributes_class_version: ATTRIBUTES_CLASS.api_version,
            created: Arc::default(),
        }
    }

    /// The same client with another default namespace.
    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..self.clone() }
    }

    /// A cluster-wide name that no other test uses. A name that has the prefix stays as it is.
    pub fn name(&self, short: &str) -> String {
        format!("{}{}", self.prefix, short.strip_prefix(&self.prefix).unwrap_or(short))
    }

    /// The path of a kind's collection.
    pub fn path(&self, kind: Kind) -> String {
        let version = match kind {
            ATTRIBUTES_CLASS => self.attributes_class_version,
            _ => kind.api_version,
        };
        let root = if version == "v1" { "api" } else { "apis" };
        match kind.scope {
            Scope::Namespaced => {
                format!("/{root}/{version}/namespaces/{}/{}", self.namespace, kind.plural)
            }
            Scope::Cluster | Scope::Prefixed => format!("/{root}/{version}/{}", kind.plural),
        }
    }

    fn object_path(&self, kind: Kind, name: &str) -> String {
        let name = if kind.scope == Scope::Prefixed { self.name(name) } else { name.to_owned() };
        format!("{}/{name}", self.path(kind))
    }

    /// Sends any request. A PATCH is a JSON merge patch.
    pub async fn request(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value> {
        let what = format!("{method} {path}");
        let content_type = if method == Method::PATCH {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        let request = http::Request::builder().method(method).uri(path);
        let request = request.header(http::header::CONTENT_TYPE, content_type).body(body)?;
        self.client.request(request).await.context(what)
    }

    /// The body of a GET, as text.
    pub async fn get_text(&self, path: &str) -> Result<String> {
        Ok(self.client.request_text(http::Request::get(path).body(Vec::new())?).await?)
    }

    /// Creates an object and returns it as stored. A field that the kind lacks is an error.
    pub async fn create(&self, object: Value) -> Result<Value> {
        let kind = Kind::of(&object)?;
        let target = match object.text("/metadata/namespace") {
            "" => self,
            namespace => &self.in_namespace(namespace),
        };
        let path = format!("{}?fieldValidation=Strict", target.path(kind));
        let stored = self.request(Method::POST, &path, Some(object)).await?;
        self.created.lock().push((kind, target.namespace.clone(), stored.name().to_owned()));
        Ok(stored)
    }

    /// Creates an object, and then writes its status if that is a subresource.
    pub async fn create_with_status(&self, object: Value) -> Result<Value> {
        let (kind, status) = (Kind::of(&object)?, json!({"status": object["status"]}));
        match self.create(object).await? {
            stored if stored["status"].is_null() => {
                self.patch_status(kind, stored.name(), status).await
            }
            stored => Ok(stored),
        }
    }

    /// Creates an object, or patches the one that has its name.
    pub async fn apply(&self, object: Value) -> Result<Value> {
        match self.create(object.clone()).await {
            Err(error) if status_code(&error) == Some(409) => {
                self.patch(Kind::of(&object)?, object.name(), object.clone()).await
            }
            result => result,
        }
    }

    /// Reads an object.
    pub async fn get(&self, kind: Kind, name: &str) -> Result<Value> {
        self.request(Method::GET, &self.object_path(kind, name), None).await
    }

    /// Reads an object that may not exist.
    pub async fn find(&self, kind: Kind, name: &str) -> Result<Option<Value>> {
        match self.get(kind, name).await {
            Err(error) if status_code(&error) == Some(404) => Ok(None),
            result => result.map(Some),
        }
    }

    /// The items of the list at `path`.
    pub async fn list_at(&self, path: &str) -> Result<Vec<Value>> {
        Ok(self.request(Method::GET, path, None).await?.items("/items").to_vec())
    }

    /// Applies a JSON merge patch.
    pub async fn patch(&self, kind: Kind, name: &str, patch: Value) -> Result<Value> {
        self.request(Method::PATCH, &self.object_path(kind, name), Some(patch)).await
    }

    /// Applies a JSON merge patch, such as `{"status": {..}}`, to the status subresource.
    pub async fn patch_status(&self, kind: Kind, name: &str, patch: Value) -> Result<Value> {
        let path = format!("{}/status", self.object_path(kind, name));
        self.request(Method::PATCH, &path, Some(patch)).await
    }

    /// Asks for an object's deletion, and does not wait for its finalizers.
    pub async fn delete(&self, kind: Kind, name: &str) -> Result<()> {
        self.request(Method::DELETE, &self.object_path(kind, name), None).await.map(drop)
    }

    /// Changes a claim's storage request.
    pub async fn resize(&self, claim: &str, size: &str) -> Result<Value> {
        let patch = json!({"spec": {"resources": {"requests": {"storage": size}}}});
        self.patch(CLAIM, claim, patch).await
    }

    /// Waits until an object exists and meets `condition`, and returns it.
    pub async fn until(
        &self,
        kind: Kind,
        name: &str,
        condition: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        eventually(&format!("{} {name} to meet a condition", kind.kind), async || {
            let object = self.get(kind, name).await?;
            ensure!(condition(&object), "it is {}", brief(object));
            Ok(object)
        })
        .await
    }

    /// Waits until an object no longer exists.
    pub async fn gone(&self, kind: Kind, name: &str) -> Result<()> {
        eventually(&format!("{} {name} to go", kind.kind), async || {
            match self.find(kind, name).await? {
                None => Ok(()),
                Some(object) => anyhow::bail!("it is {}", brief(object)),
            }
        })
        .await
    }

    /// Waits until a claim is bound, and returns its PersistentVolume.
    pub async fn bound(&self, claim: &str) -> Result<Value> {
        let claim = self.until(CLAIM, claim, |claim| claim["status"]["phase"] == "Bound").await?;
        self.get(VOLUME, claim.text("/spec/volumeName")).await
    }

    /// The events about the objects of this name, in this namespace or cluster-scoped.
    ///
    /// The binder's own `ProvisioningFailed` is left out. It comes whenever the binder sees a new
    /// claim before its new class, and would pass for a provisioner's.
    pub async fn events(&self, name: &str) -> Result<Vec<Value>> {
        let path = format!("/api/v1/{}?fieldSelector=involvedObject.name={name}", EVENT.plural);
        let mut events = self.list_at(&path).await?;
        events.retain(|event| {
            ["", &self.namespace].contains(&event.text("/involvedObject/namespace"))
        });
        events.retain(|event| {
            event["reason"] != "ProvisioningFailed"
                || event["source"]["component"] != "persistentvolume-controller"
        });
        Ok(events)
    }

    /// Waits for an event with this reason about the object of this name.
    pub async fn event(&self, name: &str, reason: &str) -> Result<Value> {
        self.event_saying(name, reason, "").await
    }

    /// The same, for an event whose message contains `text`.
    pub async fn event_saying(&self, name: &str, reason: &str, text: &str) -> Result<Value> {
        eventually(&format!("the event {reason} {text:?} on {name}"), async || {
            let mut events = self.events(name).await?.into_iter();
            events
                .find(|event| event["reason"] == reason && event.text("/message").contains(text))
                .context("there is none")
        })
        .await
    }
}

/// The HTTP status of a request that kube-apiserver refused.
pub fn status_code(error: &anyhow::Error) -> Option<u16> {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) => Some(status.code),
        _ => None,
    }
}

/// An object without its bookkeeping.
pub(crate) fn brief(object: Value) -> Value {
    object.with(json!({"metadata": {"managedFields": null}}))
}
