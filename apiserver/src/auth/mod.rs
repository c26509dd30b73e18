//! Delegated authentication and authorization.
//!
//! kube-apiserver has checked a request that it proxies, but anyone in the cluster can reach the
//! pod directly, so requests are checked here too. All users share the proxy's connections:
//! identity belongs to the request, never to the connection.

mod access;
mod identify;
mod review;
mod trust;

use std::collections::BTreeMap;

pub(crate) use access::{Access, Authorizer};
pub(crate) use identify::{Authenticator, Caller, ClientChain};

use crate::limiter::Flow;
use crate::tls::sha256_hex;

const ANONYMOUS: &str = "system:anonymous";
const AUTHENTICATED: &str = "system:authenticated";
const MASTERS: &str = "system:masters";
const NODES: &str = "system:node:";
/// The key under which a token that is bound to a pod or a node has that node's name.
const NODE_NAME: &str = "authentication.kubernetes.io/node-name";
const SERVICE_ACCOUNTS: &str = "system:serviceaccount:";
const UNAUTHENTICATED: &str = "system:unauthenticated";

/// Who is asking.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct User {
    pub name: String,
    pub uid: Option<String>,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

impl User {
    fn anonymous() -> Self {
        Self { name: ANONYMOUS.into(), groups: vec![UNAUTHENTICATED.into()], ..Self::default() }
    }

    /// Adds `system:authenticated`. The aggregator's own calls rely on that group.
    fn authenticated(mut self) -> Self {
        if self.name != ANONYMOUS && !self.is_in(AUTHENTICATED) && !self.is_in(UNAUTHENTICATED) {
            self.groups.push(AUTHENTICATED.into());
        }
        self
    }

    pub fn is_authenticated(&self) -> bool {
        self.is_in(AUTHENTICATED)
    }

    /// The flow that this user's requests count against. The service accounts of a namespace share
    /// one, because whoever has one account can usually create more.
    pub fn flow(&self) -> Flow {
        if self.is_in(MASTERS) {
            return Flow::Exempt;
        }
        let tenant = match self.name.rsplit_once(':') {
            Some((namespace, _)) if self.name.starts_with(SERVICE_ACCOUNTS) => namespace,
            _ => &self.name,
        };
        Flow::Tenant(sha256_hex(tenant.as_bytes()))
    }

    /// The node that the user's credential names.
    pub fn node(&self) -> Option<&str> {
        let bound = self.extra.get(NODE_NAME).and_then(|names| names.first());
        bound.map(String::as_str).or_else(|| self.name.strip_prefix(NODES))
    }

    fn is_in(&self, group: &str) -> bool {
        self.groups.iter().any(|own| own == group)
    }
}
