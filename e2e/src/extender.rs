//! A real kube-scheduler that calls Chandler, set up from the files in `deploy/scheduler/`.

use anyhow::Result;
use http::Method;
use serde_json::{Value, json};

use crate::bed::{Bed, Replica};
use crate::cluster::pki::Identity;
use crate::deploy;
use crate::object::Object;
use crate::process::Process;
use crate::wait::wait;

/// A running scheduler. It is killed when dropped.
#[must_use = "dropping the scheduler kills it"]
pub struct Scheduler {
    /// The `schedulerName` of its pods.
    pub name: String,
    /// Its process.
    pub process: Process,
}

fn shipped(file: &str) -> Result<Vec<Value>> {
    Ok(serde_saphyr::from_multiple(&std::fs::read_to_string(deploy::path(file))?)?)
}

impl Bed {
    /// A client certificate for a user of this bed who has the shipped role.
    pub async fn extender_caller(&self) -> Result<Identity> {
        let name = self.name("extender-caller");
        for mut object in shipped("scheduler/rbac.yaml")? {
            for pointer in ["/metadata/name", "/roleRef/name", "/subjects/0/name"] {
                object.pointer_mut(pointer).into_iter().for_each(|field| *field = json!(name));
            }
            self.apply(object).await?;
        }
        let attributes = json!({"path": "/extender/filter", "verb": "post"});
        let review = json!({"spec": {"user": name, "nonResourceAttributes": attributes}});
        wait("the extender's role to take effect", async || {
            let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
            let reply = self.request(Method::POST, path, Some(review.clone())).await?;
            Ok(reply["status"]["allowed"] == true)
        })
        .await?;
        self.cluster.pki.client.issue_client(&name, &[])
    }

    /// Starts a scheduler with the shipped configuration, pointed at a replica that serves the API.
    pub async fn scheduler_calling(&self, replica: &Replica) -> Result<Scheduler> {
        let (certificate, key) = self.extender_caller().await?.write(&self.dir, "scheduler")?;
        let config = shipped("scheduler/config.yaml")?.pop().unwrap_or_default();
        let extender = config["extenders"][0].clone().with(json!({
            "urlPrefix": format!("https://127.0.0.1:{}/extender", replica.secure_port),
            // A busy test machine must not make the scheduler skip the extender.
            "httpTimeout": "30s",
            "tlsConfig": {
                "serverName": self.service_host(),
                "caFile": self.cluster.pki.serving.path,
                "certFile": certificate,
                "keyFile": key,
            },
        }));
        let name = self.name("scheduler");
        let config = config.with(json!({"extenders": [extender]}));
        let config = config.with(json!({"clientConnection": {"kubeconfig": "kubeconfig"}}));
        // The gate exists from 1.33, and is on by default from 1.37.
        let gate =
            (self.cluster.minor() >= 33).then_some("--feature-gates=StorageCapacityScoring=true");
        Ok(Scheduler {
            process: self.cluster.start_scheduler(&name, config, gate.as_slice())?,
            name,
        })
    }
}
