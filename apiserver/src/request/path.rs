//! Resource paths and verbs, read as kube-apiserver reads them, so that both authorize alike.

use http::Method;
use percent_encoding::percent_decode_str;

use super::Query;

/// What a path under `/apis/GROUP/VERSION/` names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ResourcePath {
    pub namespace: Option<String>,
    pub resource: String,
    pub name: Option<String>,
    pub subresource: Option<String>,
    /// Whether the path has the old form, `/apis/GROUP/VERSION/watch/...`.
    pub legacy_watch: bool,
}

impl ResourcePath {
    /// `None` for a path that names no resource of `api_version`.
    pub fn parse(api_version: &str, path: &str) -> Option<Self> {
        let rest = path.strip_prefix("/apis/")?.strip_prefix(api_version)?.strip_prefix('/')?;
        let rest = percent_decode_str(rest).decode_utf8().ok()?;
        let parts: Vec<_> = rest.trim_end_matches('/').split('/').collect();
        if parts.contains(&"") {
            return None;
        }
        let (legacy_watch, parts) = match parts.as_slice() {
            ["watch", rest @ ..] => (true, rest),
            all => (false, all),
        };
        let (namespace, parts) = match parts {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (Some(namespace), rest),
            all => (None, all),
        };
        let part = |index: usize| parts.get(index).map(ToString::to_string);
        Some(Self {
            namespace: namespace.map(ToString::to_string),
            resource: part(0)?,
            name: part(1),
            subresource: part(2),
            legacy_watch,
        })
    }

    pub fn verb(&self, method: &Method, query: &Query) -> Verb {
        let named = self.name.is_some();
        match *method {
            Method::GET | Method::HEAD if self.legacy_watch => Verb::Watch,
            Method::GET | Method::HEAD if named => Verb::Get,
            Method::GET | Method::HEAD if query.flag("watch") == Some(true) => Verb::Watch,
            Method::GET | Method::HEAD => Verb::List,
            Method::POST => Verb::Create,
            Method::PUT => Verb::Update,
            Method::PATCH => Verb::Patch,
            Method::DELETE if named => Verb::Delete,
            Method::DELETE => Verb::DeleteCollection,
            _ => Verb::Other,
        }
    }
}

/// What a request does to a resource, in RBAC's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
    Other,
}

impl Verb {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Delete => "delete",
            Self::DeleteCollection => "deletecollection",
            Self::Other => "other",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(rest: &str) -> Option<ResourcePath> {
        ResourcePath::parse("g/v", &format!("/apis/g/v{rest}"))
    }

    #[test]
    fn a_path_gives_namespace_resource_name_and_subresource() {
        let expected = ResourcePath {
            namespace: Some("team".into()),
            resource: "rows".into(),
            name: Some("a:b".into()),
            subresource: Some("status".into()),
            legacy_watch: true,
        };
        assert_eq!(parse("/watch/namespaces/team/rows/a%3Ab/status"), Some(expected));
        assert_eq!(parse("/namespaces/team").unwrap().resource, "namespaces");
    }

    #[test]
    fn discovery_paths_and_empty_segments_name_no_resource() {
        for rest in ["", "/", "2/rows", "/watch", "/namespaces//rows", "/%ff"] {
            assert_eq!(parse(rest), None, "{rest}");
        }
    }

    #[test]
    fn verbs_follow_method_name_and_watch_parameter() {
        let verb =
            |method: Method, rest, query| parse(rest).unwrap().verb(&method, &Query::parse(query));
        assert_eq!(verb(Method::GET, "/rows", ""), Verb::List);
        assert_eq!(verb(Method::HEAD, "/rows", "watch=False"), Verb::List);
        assert_eq!(verb(Method::GET, "/rows", "watch"), Verb::Watch);
        assert_eq!(verb(Method::GET, "/rows/a", "watch=true"), Verb::Get);
        assert_eq!(verb(Method::GET, "/watch/rows/a", ""), Verb::Watch);
        assert_eq!(verb(Method::DELETE, "/rows", ""), Verb::DeleteCollection);
        assert_eq!(verb(Method::DELETE, "/rows/a", ""), Verb::Delete);
    }
}
