//! Authorization by SubjectAccessReview.

use chandler_crds::VERSION;
use k8s_openapi::api::authorization::v1::{
    FieldSelectorAttributes, LabelSelectorAttributes, NonResourceAttributes, ResourceAttributes,
    SubjectAccessReview, SubjectAccessReviewSpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{
    FieldSelectorRequirement, LabelSelectorRequirement,
};

use super::review::Reviewer;
use super::{MASTERS, User};
use crate::request::selector::label::Operator;
use crate::request::selector::{Selection, field, label};
use crate::request::{ResourcePath, Verb};
use crate::status::ApiError;

/// What a request wants to do.
pub(crate) enum Access<'a> {
    Resource {
        verb: Verb,
        group: &'a str,
        path: &'a ResourcePath,
        /// The selectors of a list or a watch, if they parse.
        selection: Option<&'a Selection>,
    },
    Path {
        method: &'a http::Method,
        path: &'a str,
    },
}

pub(crate) struct Authorizer {
    users: Reviewer<SubjectAccessReview, bool>,
    /// A separate reviewer, so that anonymous callers cannot crowd out authenticated ones.
    anonymous: Reviewer<SubjectAccessReview, bool>,
}

impl Authorizer {
    pub fn new(client: kube::Client) -> Self {
        Self { users: Reviewer::new(client.clone()), anonymous: Reviewer::new(client) }
    }

    pub async fn authorize(&self, user: &User, access: Access<'_>) -> Result<(), ApiError> {
        if user.is_in(MASTERS) {
            return Ok(());
        }
        let review = SubjectAccessReview { spec: access.spec(user), ..Default::default() };
        let allowed = |review: SubjectAccessReview| review.status.is_some_and(|s| s.allowed);
        let reviewer = if user.is_authenticated() { &self.users } else { &self.anonymous };
        if reviewer.ask(&user.flow(), &review, allowed).await? {
            Ok(())
        } else {
            Err(access.refusal(user))
        }
    }

    pub fn age_out(&self) {
        self.users.age_out();
        self.anonymous.age_out();
    }
}

impl Access<'_> {
    fn spec(&self, user: &User) -> SubjectAccessReviewSpec {
        let mut spec = SubjectAccessReviewSpec {
            user: Some(user.name.clone()),
            uid: user.uid.clone(),
            groups: Some(user.groups.clone()),
            extra: Some(user.extra.clone()),
            ..Default::default()
        };
        match *self {
            Self::Path { method, path } => {
                let (verb, path) = (Some(method.as_str().to_lowercase()), Some(path.to_owned()));
                spec.non_resource_attributes = Some(NonResourceAttributes { verb, path });
            }
            Self::Resource { verb, group, path, selection } => {
                let name = path.name.as_deref().or_else(|| selection?.only_name());
                spec.resource_attributes = Some(ResourceAttributes {
                    verb: Some(verb.as_str().to_owned()),
                    group: Some(group.to_owned()),
                    version: Some(VERSION.to_owned()),
                    namespace: path.namespace.clone(),
                    resource: Some(path.resource.clone()),
                    subresource: path.subresource.clone(),
                    name: name.map(str::to_owned),
                    field_selector: selection.and_then(|s| field_attributes(&s.fields)),
                    label_selector: selection.and_then(|s| label_attributes(&s.labels)),
                });
            }
        }
        spec
    }

    fn refusal(&self, user: &User) -> ApiError {
        let user = &user.name;
        match *self {
            Self::Path { method, path } => {
                let verb = method.as_str().to_lowercase();
                ApiError::forbidden(&format!(
                    "forbidden: User {user:?} cannot {verb} path {path:?}"
                ))
            }
            Self::Resource { verb, group, path, .. } => {
                let (verb, resource) = (verb.as_str(), &path.resource);
                let name = path.name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
                let scope = match &path.namespace {
                    Some(namespace) => format!("in the namespace {namespace:?}"),
                    None => "at the cluster scope".to_owned(),
                };
                ApiError::forbidden(&format!(
                    "{resource}.{group}{name} is forbidden: User {user:?} cannot {verb} \
                     resource {resource:?} in API group {group:?} {scope}"
                ))
                .about(group, resource, path.name.as_deref().unwrap_or_default())
            }
        }
    }
}

/// Without the selectors, an authorizer that reads them could deny what kube-apiserver allowed.
fn field_attributes(terms: &[field::Requirement]) -> Option<FieldSelectorAttributes> {
    let terms = terms.iter().filter(|term| !term.path.is_empty());
    let requirements: Vec<_> = terms
        .map(|term| FieldSelectorRequirement {
            key: term.path.clone(),
            operator: if term.equal { "In" } else { "NotIn" }.to_owned(),
            values: Some(vec![term.value.clone()]),
        })
        .collect();
    let requirements = Some(requirements).filter(|all| !all.is_empty());
    requirements.is_some().then_some(FieldSelectorAttributes { requirements, raw_selector: None })
}

fn label_attributes(terms: &[label::Requirement]) -> Option<LabelSelectorAttributes> {
    let requirement = |term: &label::Requirement| {
        let (operator, values) = match &term.operator {
            Operator::In(values) => ("In", Some(values.clone())),
            Operator::NotIn(values) => ("NotIn", Some(values.clone())),
            Operator::Exists => ("Exists", None),
            Operator::DoesNotExist => ("DoesNotExist", None),
            // A review cannot express these. Without the term it asks for wider access, which is
            // safe.
            Operator::GreaterThan(_) | Operator::LessThan(_) => return None,
        };
        Some(LabelSelectorRequirement { key: term.key.clone(), operator: operator.into(), values })
    };
    let requirements: Vec<_> = terms.iter().filter_map(requirement).collect();
    let requirements = Some(requirements).filter(|all| !all.is_empty());
    requirements.is_some().then_some(LabelSelectorAttributes { requirements, raw_selector: None })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::request::Query;

    #[test]
    fn a_review_includes_the_selectors_and_the_name_that_they_select() {
        let path = ResourcePath::parse("g/v", "/apis/g/v/namespaces/team/rows").unwrap();
        let query = Query::parse("fieldSelector=metadata.name%3Ddata&labelSelector=!a,b>1");
        let selection = Selection::parse(&path, &query, 100).unwrap();
        let access = Access::Resource {
            verb: Verb::Watch,
            group: "g",
            path: &path,
            selection: Some(&selection),
        };
        let fields = json!([{"key": "metadata.name", "operator": "In", "values": ["data"]}]);
        let expected = json!({
            "verb": "watch", "group": "g", "version": VERSION, "resource": "rows",
            "namespace": "team", "name": "data",
            "fieldSelector": {"requirements": fields},
            "labelSelector": {"requirements": [{"key": "a", "operator": "DoesNotExist"}]},
        });
        assert_eq!(json!(access.spec(&User::anonymous()).resource_attributes), expected);
    }
}
