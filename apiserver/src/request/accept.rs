//! Content negotiation. Every reply is JSON; the `as`, `g` and `v` parameters choose its shape.

use http::{HeaderMap, header};

use crate::status::ApiError;

/// The shape in which rows are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Object,
    /// A Table of the given `apiVersion`.
    Table(&'static str),
    /// PartialObjectMetadata of the given `apiVersion`.
    Metadata(&'static str),
}

/// The shape that the client asks for. Lists accept other shapes than gets and watches do.
pub(crate) fn shape(headers: &HeaderMap, list: bool) -> Result<Shape, ApiError> {
    negotiate(headers, |clause| {
        let api_version = match (clause.group, clause.version) {
            _ if clause.is_plain() => return Some(Shape::Object),
            ("meta.k8s.io", "v1") => "meta.k8s.io/v1",
            ("meta.k8s.io", "v1beta1") => "meta.k8s.io/v1beta1",
            _ => return None,
        };
        match (clause.kind, list) {
            ("Table", _) => Some(Shape::Table(api_version)),
            ("PartialObjectMetadataList", true) | ("PartialObjectMetadata", false) => {
                Some(Shape::Metadata(api_version))
            }
            _ => None,
        }
    })
}

/// Whether the client prefers aggregated discovery to the plain form.
pub(crate) fn prefers_aggregated_discovery(headers: &HeaderMap) -> Result<bool, ApiError> {
    negotiate(headers, |clause| match (clause.group, clause.version, clause.kind) {
        ("apidiscovery.k8s.io", "v2", "APIGroupDiscoveryList") => Some(true),
        _ => clause.is_plain().then_some(false),
    })
}

/// Refuses a client that cannot take plain JSON.
pub(crate) fn require_json(headers: &HeaderMap) -> Result<(), ApiError> {
    negotiate(headers, |clause| clause.is_plain().then_some(()))
}

/// One JSON clause of an `Accept` header.
#[derive(Default)]
struct Clause<'a> {
    quality: f32,
    kind: &'a str,
    group: &'a str,
    version: &'a str,
}

impl<'a> Clause<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let mut parts = text.split(';').map(str::trim);
        let media_type = parts.next()?.to_ascii_lowercase();
        let mut clause = Self { quality: 1.0, ..Self::default() };
        for (name, value) in parts.filter_map(|parameter| parameter.split_once('=')) {
            let value = value.trim().trim_matches('"');
            match name.trim() {
                "q" => clause.quality = value.parse().ok()?,
                "as" => clause.kind = value,
                "g" => clause.group = value,
                "v" => clause.version = value,
                _ => {}
            }
        }
        let json = matches!(media_type.as_str(), "application/json" | "application/*" | "*/*");
        (json && clause.quality > 0.0).then_some(clause)
    }

    fn is_plain(&self) -> bool {
        self.kind.is_empty() && self.group.is_empty() && self.version.is_empty()
    }
}

/// Calls `serve` on the clauses in the client's order of preference, and returns the first `Some`.
fn negotiate<T>(headers: &HeaderMap, serve: impl Fn(&Clause) -> Option<T>) -> Result<T, ApiError> {
    let lines = headers.get_all(header::ACCEPT).iter().filter_map(|line| line.to_str().ok());
    let mut lines: Vec<_> = lines.filter(|line| !line.trim().is_empty()).collect();
    if lines.is_empty() {
        lines.push("*/*");
    }
    let mut clauses: Vec<_> =
        lines.iter().flat_map(|line| line.split(',')).filter_map(Clause::parse).collect();
    clauses.sort_by(|a, b| b.quality.total_cmp(&a.quality));
    clauses.iter().find_map(serve).ok_or_else(ApiError::not_acceptable)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const V1: &str = "meta.k8s.io/v1";
    /// Clauses that real clients send, and what each gets on a list.
    const CLAUSES: &[(&str, Option<Shape>)] = &[
        ("application/json", Some(Shape::Object)),
        ("*/*", Some(Shape::Object)),
        ("application/json;as=Table;v=v1;g=meta.k8s.io", Some(Shape::Table(V1))),
        (
            "application/json; g=meta.k8s.io; v=v1beta1; as=Table",
            Some(Shape::Table("meta.k8s.io/v1beta1")),
        ),
        (
            "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1",
            Some(Shape::Metadata(V1)),
        ),
        ("application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1", None),
        ("application/json;as=Table;v=v2;g=meta.k8s.io", None),
        ("application/vnd.kubernetes.protobuf", None),
        ("application/vnd.kubernetes.protobuf;as=Table;v=v1;g=meta.k8s.io", None),
    ];

    fn accept(text: &str) -> HeaderMap {
        HeaderMap::from_iter([(header::ACCEPT, text.parse().unwrap())])
    }

    #[test]
    fn no_header_means_plain_json() {
        assert_eq!(shape(&HeaderMap::new(), true), Ok(Shape::Object));
        assert_eq!(prefers_aggregated_discovery(&accept("")), Ok(false));
    }

    #[test]
    fn the_list_form_of_metadata_is_refused_on_a_get() {
        assert_eq!(shape(&accept(CLAUSES[4].0), false), Err(ApiError::not_acceptable()));
        assert_eq!(shape(&accept(CLAUSES[5].0), false), Ok(Shape::Metadata(V1)));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn the_first_supported_clause_of_the_highest_quality_wins(
            offers in prop::collection::vec((prop::sample::select(CLAUSES), 0u8..4), 1..6),
        ) {
            let clauses: Vec<_> =
                offers.iter().map(|((text, _), q)| format!("{text};q=0.{q}")).collect();
            let servable = offers.iter().filter_map(|&((_, shape), q)| Some((shape?, q)));
            let best = servable.filter(|(_, q)| *q > 0).rev().max_by_key(|(_, q)| *q);
            let chosen = shape(&accept(&clauses.join(" , ")), true).ok();
            prop_assert_eq!(chosen, best.map(|(shape, _)| shape));
        }

        #[test]
        fn noise_before_a_good_clause_is_skipped(noise in "[a-z/;=,. \"0-9]{0,40}") {
            let header = accept(&format!("{noise},application/json"));
            prop_assert_eq!(shape(&header, true), Ok(Shape::Object));
        }
    }
}
