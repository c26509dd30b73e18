//! What the page's URL says: the filter, the open story, and the page of each long list.

use chandler_crds::Reason;
use serde::Deserialize;

use crate::subject::Subject;

/// An empty text means all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Address {
    pub driver: String,
    pub class: String,
    pub namespace: String,
    /// The one group of claims that is shown in full.
    pub reason: String,
    /// `NAMESPACE/KIND/NAME`.
    pub why: String,
    /// How many rows of each list are passed over.
    pub claims: usize,
    pub operations: usize,
    pub pools: usize,
}

impl Address {
    /// Pasted names often come with a space.
    pub fn trimmed(mut self) -> Self {
        for text in [&mut self.driver, &mut self.class, &mut self.namespace] {
            *text = text.trim().to_owned();
        }
        self
    }

    pub fn is_filtered(&self) -> bool {
        [&self.driver, &self.class, &self.namespace].iter().any(|text| !text.is_empty())
    }

    pub fn has_driver(&self, driver: &str) -> bool {
        self.driver.is_empty() || self.driver == driver
    }

    pub fn has_class(&self, class: &str) -> bool {
        self.class.is_empty() || self.class == class
    }

    pub fn has_namespace(&self, namespace: &str) -> bool {
        self.namespace.is_empty() || self.namespace == namespace
    }

    pub fn subject(&self) -> Option<anyhow::Result<Subject>> {
        let (namespace, object) = self.why.split_once('/').unwrap_or(("", &self.why));
        (!self.why.is_empty()).then(|| Subject::parse(object, namespace))
    }

    pub fn story_link(&self, Subject { kind, namespace, name }: &Subject) -> String {
        self.link("story", |next| next.why = format!("{namespace}/{kind}/{name}"))
    }

    pub fn reason_link(&self, reason: Option<Reason>) -> String {
        self.link("claims", |next| {
            next.reason = reason.map(|reason| reason.to_string()).unwrap_or_default();
            next.claims = 0;
        })
    }

    /// A link to a section of the page as `change` leaves it.
    pub fn link(&self, section: &str, change: impl FnOnce(&mut Self)) -> String {
        let mut next = self.clone();
        change(&mut next);
        let Self { driver, class, namespace, reason, why, claims, operations, pools } = next;
        let texts = [
            ("driver", driver),
            ("class", class),
            ("namespace", namespace),
            ("reason", reason),
            ("why", why),
        ];
        let offsets = [("claims", claims), ("operations", operations), ("pools", pools)];
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(texts.iter().filter(|(_, text)| !text.is_empty()))
            .extend_pairs(
                offsets
                    .iter()
                    .filter(|(_, offset)| *offset > 0)
                    .map(|(name, offset)| (name, offset.to_string())),
            )
            .finish();
        format!("?{query}#{section}")
    }
}

/// The place of one page in a long list, with links to its neighbours.
#[derive(askama::Template)]
#[template(path = "pager.html")]
pub struct Pager {
    section: &'static str,
    start: usize,
    end: usize,
    total: usize,
    previous: Option<String>,
    next: Option<String>,
}

impl Pager {
    /// The list may have shrunk since the link was made, so an offset past its end gives the last page.
    pub fn new(
        address: &Address,
        section: &'static str,
        offset: fn(&mut Address) -> &mut usize,
        size: usize,
        total: usize,
    ) -> Self {
        let wanted = *offset(&mut address.clone());
        let start = if wanted < total { wanted } else { total.saturating_sub(1) / size * size };
        let end = total.min(start + size);
        let link = |to| address.link(section, |next| *offset(next) = to);
        let previous = (start > 0).then(|| link(start.saturating_sub(size)));
        Self { section, start, end, total, previous, next: (end < total).then(|| link(end)) }
    }

    pub fn page<'a, T>(&self, all: &'a [T]) -> &'a [T] {
        all.get(self.start..self.end).unwrap_or_default()
    }
}
