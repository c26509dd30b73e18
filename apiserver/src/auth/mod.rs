//! Delegated authentication and authorization.
//!
//! kube-apiserver has checked a request that it proxies, but anyone in the cluster can reach the
//! pod directly, so each request is checked again. All users share the proxy's connections:
//! identity belongs to the request, never to the connection.

mod access;
mod identify;
mod review;
mod trust;

use std::collections::BTreeMap;

pub(crate) use access::{Access, Authorizer};
pub(crate) use identify::{Authenticator, Caller, ClientChain};

const ANONYMOUS: &str = "system:anonymous";
const AUTHENTICATED: &str = "system:authenticated";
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

    /// Adds the group that every proven user has. The aggregator's own calls rely on it.
    fn authenticated(mut self) -> Self {
        if self.name != ANONYMOUS && !self.is_in(AUTHENTICATED) && !self.is_in(UNAUTHENTICATED) {
            self.groups.push(AUTHENTICATED.into());
        }
        self
    }

    pub fn is_authenticated(&self) -> bool {
        self.is_in(AUTHENTICATED)
    }

    fn is_in(&self, group: &str) -> bool {
        self.groups.iter().any(|own| own == group)
    }
}
