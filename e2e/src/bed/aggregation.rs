//! Chandler's API as the cluster sees it: a certificate, a Service and an APIService.

use std::fs;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use chandler_crds::VERSION;
use serde_json::{Value, json};

use super::Bed;
use crate::kind::{API_SERVICE, SERVICE};
use crate::object::Object;
use crate::wait::eventually;

const SERVICE_NAME: &str = "chandler";

impl Bed {
    /// The flags that turn the API on. All of a bed's replicas share one certificate.
    pub(super) fn api_flags(&self, port: u16) -> Result<[String; 6]> {
        let tls = self.dir.join("tls");
        if !tls.exists() {
            fs::create_dir(&tls)?;
            let authority = &self.cluster.pki.serving;
            let names = [&self.service_host(), "localhost", "127.0.0.1"];
            authority.issue_server(&names)?.write(&tls, "tls")?;
            fs::write(tls.join("ca.crt"), authority.pem())?;
        }
        Ok([
            format!("--secure-port={port}"),
            "--bind-address=127.0.0.1".to_owned(),
            "--advertise-address=127.0.0.1".to_owned(),
            format!("--tls-cert-file={}", tls.join("tls.crt").display()),
            format!("--tls-private-key-file={}", tls.join("tls.key").display()),
            format!("--api-group={}", self.api_group),
        ])
    }

    /// The name that the aggregator expects in the serving certificate.
    pub fn service_host(&self) -> String {
        format!("{SERVICE_NAME}.{}.svc", self.namespace)
    }

    /// The name of this bed's APIService.
    pub fn api_service(&self) -> String {
        format!("{VERSION}.{}", self.api_group)
    }

    /// Points the APIService at a loopback port, and waits until the cluster serves the group.
    pub async fn register_api(&self, port: u16) -> Result<()> {
        self.register_api_with(port, Some(self.cluster.pki.serving.pem())).await
    }

    /// The same with another CA, or with none for a server that sets its own.
    pub async fn register_api_with(&self, port: u16, authority: Option<String>) -> Result<()> {
        let loopback = json!({"spec": {"type": "ExternalName", "externalName": "localhost"}});
        self.apply(SERVICE.named(SERVICE_NAME).with(loopback)).await?;
        let name = self.api_service();
        self.apply(API_SERVICE.named(&name).with(json!({"spec": {
            "group": self.api_group,
            "version": VERSION,
            "groupPriorityMinimum": 100,
            "versionPriority": 100,
            "service": {"namespace": self.namespace, "name": SERVICE_NAME, "port": port},
            "caBundle": authority.map(|pem| BASE64_STANDARD.encode(pem)),
        }})))
        .await?;
        self.until(API_SERVICE, &name, |service| {
            service.condition("Available").is_some_and(|condition| condition["status"] == "True")
        })
        .await?;
        let path = format!("/apis/{}/{VERSION}", self.api_group);
        eventually("the API's discovery", async || self.get_text(&path).await.map(drop)).await
    }

    /// The rows of a served resource, through kube-apiserver, without other beds' namespaces.
    pub async fn rows(&self, plural: &str) -> Result<Vec<Value>> {
        let mut rows =
            self.list_at(&format!("/apis/{}/{VERSION}/{plural}", self.api_group)).await?;
        rows.retain(|row| match row.text("/metadata/namespace") {
            "" => true,
            namespace => self.namespaces().iter().any(|ours| ours == namespace),
        });
        Ok(rows)
    }
}
