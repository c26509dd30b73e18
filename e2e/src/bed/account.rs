//! Service accounts with chosen rights.

use std::path::PathBuf;

use anyhow::Result;
use http::Method;
use serde_json::{Value, json};

use super::Bed;
use crate::kind::{CLUSTER_ROLE, CLUSTER_ROLE_BINDING, Kind, ROLE, ROLE_BINDING, SERVICE_ACCOUNT};
use crate::object::Object;
use crate::rights::{Reach, Right, Rights};
use crate::wait::wait;

const TOKEN_LIFE_SECONDS: u32 = 30 * 24 * 3600;

/// A service account in a bed's namespace.
#[derive(Clone)]
pub struct Account {
    /// Its name in that namespace.
    pub name: String,
    /// The user name that kube-apiserver knows it by.
    pub user: String,
    /// A bearer token.
    pub token: String,
    /// A kubeconfig with that token.
    pub kubeconfig: PathBuf,
}

impl Bed {
    /// Makes an account, or replaces an account's rights, and waits until new rights are in force.
    pub async fn account(&self, name: &str, rights: &Rights) -> Result<Account> {
        self.apply(SERVICE_ACCOUNT.named(name)).await?;
        let path = format!("{}/{name}/token", self.path(SERVICE_ACCOUNT));
        let request = json!({"spec": {"expirationSeconds": TOKEN_LIFE_SECONDS}});
        let reply = self.request(Method::POST, &path, Some(request)).await?;
        let account = Account {
            name: name.to_owned(),
            user: format!("system:serviceaccount:{}:{name}", self.namespace),
            token: reply.text("/status/token").to_owned(),
            kubeconfig: self.dir.join(format!("{name}.kubeconfig")),
        };
        let config =
            self.cluster.kubeconfig_for(self.cluster.port, &account.token, &self.namespace);
        std::fs::write(&account.kubeconfig, config.to_string())?;

        for (reach, role, binding) in [
            (Reach::Cluster, CLUSTER_ROLE, CLUSTER_ROLE_BINDING),
            (Reach::Namespace, ROLE, ROLE_BINDING),
        ] {
            let rights: Vec<_> = rights.0.iter().filter(|right| right.reach == reach).collect();
            let rules: Vec<_> = rights.iter().map(|right| rule(right)).collect();
            let role_name = format!("{}-{name}", self.namespace);
            self.apply(role.named(&role_name).with(json!({"rules": rules}))).await?;
            self.apply(self.binding(binding, role, &role_name, &account)).await?;
            if let Some(right) = rights.first() {
                self.allowed(&account, &self.namespace, right).await?;
            }
        }
        Ok(account)
    }

    /// Lets an account read how the cluster authenticates, which an aggregated API server must.
    pub async fn allow_authentication_lookup(&self, account: &Account) -> Result<()> {
        let role = "extension-apiserver-authentication-reader";
        let system = self.in_namespace("kube-system");
        system.apply(self.binding(ROLE_BINDING, ROLE, role, account)).await?;
        let attributes = json!({
            "namespace": "kube-system",
            "resource": "configmaps",
            "name": "extension-apiserver-authentication",
            "verb": "get",
        });
        self.reviewed(account, attributes).await
    }

    fn binding(&self, binding: Kind, role: Kind, role_name: &str, account: &Account) -> Value {
        binding.named(&format!("{}-{}", self.namespace, account.name)).with(json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": role.kind, "name": role_name},
            "subjects": [{"kind": "ServiceAccount", "namespace": self.namespace, "name": account.name}],
        }))
    }

    async fn allowed(&self, account: &Account, namespace: &str, right: &Right) -> Result<()> {
        let Right { group, resource, verb, .. } = right;
        let attributes =
            json!({"namespace": namespace, "group": group, "resource": resource, "verb": verb});
        self.reviewed(account, attributes).await
    }

    async fn reviewed(&self, account: &Account, attributes: Value) -> Result<()> {
        let review = json!({"spec": {"user": account.user, "resourceAttributes": attributes}});
        let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        wait("a role to take effect", async || {
            let reply = self.request(Method::POST, path, Some(review.clone())).await?;
            Ok(reply["status"]["allowed"] == true)
        })
        .await
    }
}

fn rule(right: &Right) -> Value {
    json!({"apiGroups": [right.group], "resources": [right.resource], "verbs": [right.verb]})
}
