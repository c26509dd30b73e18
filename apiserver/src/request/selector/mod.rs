//! Which rows a list or a watch is about.

pub(crate) mod field;
pub(crate) mod label;

use super::{Query, ResourcePath};
use crate::kind::Kind;
use crate::status::ApiError;
use crate::store::Selectable;

/// The namespace of a request's path, and its two selectors.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selection {
    pub namespace: Option<String>,
    pub labels: Vec<label::Requirement>,
    pub fields: Vec<field::Requirement>,
}

impl Selection {
    pub fn parse(path: &ResourcePath, query: &Query, max_bytes: usize) -> Result<Self, ApiError> {
        let bounded = |name| match query.text(name).unwrap_or_default() {
            text if text.len() <= max_bytes => Ok(text),
            _ => Err(ApiError::bad_request(format!("{name} is over {max_bytes} bytes"))),
        };
        let invalid = |name, fault| ApiError::bad_request(format!("invalid {name}: {fault}"));
        let labels = label::parse(bounded("labelSelector")?);
        let labels = labels.map_err(|fault| invalid("label selector", fault))?;
        let fields = field::parse(bounded("fieldSelector")?);
        let mut fields = fields.map_err(|fault| invalid("field selector", fault))?;
        if let Some(name) = &path.name {
            let (path, value) = (field::NAME.to_owned(), name.clone());
            fields.insert(0, field::Requirement { path, value, equal: true });
        }
        Ok(Self { namespace: path.namespace.clone(), labels, fields })
    }

    /// Refuses a field that the kind does not offer.
    pub fn check_fields(&self, kind: &Kind) -> Result<(), ApiError> {
        let known = [&[field::NAME, field::NAMESPACE], kind.fields].concat();
        match self.fields.iter().find(|field| !known.contains(&field.path.as_str())) {
            None => Ok(()),
            Some(field) => Err(ApiError::bad_request(format!(
                "field label not supported: {}; use one of {}",
                field.path,
                known.join(", ")
            ))),
        }
    }

    /// The one name that can match. RBAC's `resourceNames` applies to it.
    pub fn only_name(&self) -> Option<&str> {
        let required = self.fields.iter().find(|field| field.equal && field.path == field::NAME);
        let is_path_segment =
            |name: &&str| !matches!(*name, "" | "." | "..") && !name.contains(['/', '%']);
        required.map(|field| field.value.as_str()).filter(is_path_segment)
    }

    pub fn has_selectors(&self) -> bool {
        !self.labels.is_empty() || !self.fields.is_empty()
    }

    pub fn matches(&self, row: &Selectable) -> bool {
        self.namespace.as_ref().is_none_or(|namespace| namespace == row.namespace())
            && self.labels.iter().all(|term| term.operator.passes(row.label(&term.key)))
            && self.fields.iter().all(|term| (row.field(&term.path) == term.value) == term.equal)
    }
}
