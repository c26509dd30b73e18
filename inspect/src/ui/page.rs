//! Renders the page as sections that can each be replaced by itself. Nothing here does I/O.

use std::collections::BTreeSet;

use askama::Template;
use chandler_crds::{format_age, format_size, quantity};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::address::Address;
use super::claims::{Claims, Operations};
use super::drivers::{Drivers, Queues};
use super::mirror::{Feeds, Health, Mirror};
use super::pools;
use crate::reader::{HOW_TO_GET_AN_API, Unreadable};
use crate::story::Story;

const MAX_SUGGESTIONS: usize = 200;
const MAX_WARNINGS: usize = 5;

/// All that a section is made from.
#[derive(Clone, Copy)]
pub struct Scene<'a> {
    pub mirror: &'a Mirror,
    pub address: &'a Address,
    pub now: Timestamp,
}

impl Scene<'_> {
    pub fn age(&self, since: Option<&Time>) -> String {
        since.map_or_else(|| "–".to_owned(), |since| coarse(self.now.duration_since(since.0)))
    }
}

/// In whole minutes, so that a section does not change every second under the user's hands.
pub fn coarse(age: SignedDuration) -> String {
    match age.as_mins() {
        ..1 => "<1m".to_owned(),
        1 => "1m".to_owned(),
        minutes => format_age(SignedDuration::from_mins(minutes)),
    }
}

pub fn bytes(size: Option<&Quantity>) -> i64 {
    size.and_then(|size| quantity::parse(&size.0).ok()).unwrap_or(0)
}

pub fn size(size: Option<&Quantity>) -> String {
    size.map_or_else(|| "–".to_owned(), |size| format_size(bytes(Some(size))))
}

/// Each section's element ID, and its HTML.
pub type Sections = Vec<(&'static str, String)>;

pub fn sections(scene: &Scene<'_>) -> askama::Result<Sections> {
    let (claims, operations, drivers) =
        (Claims::of(scene), Operations::of(scene), Drivers::of(scene));
    let (pools, heat_map) = pools::sections(scene);
    let status = Status::of(scene.mirror);
    Ok(vec![
        ("link", status.as_link().render()?),
        ("notices", status.as_notices().render()?),
        ("suggestions", Suggestions::of(scene.mirror).render()?),
        (
            "tiles",
            Tiles { claims: &claims, operations: &operations, pools: &pools, drivers: &drivers }
                .render()?,
        ),
        ("claim-list", claims.render()?),
        ("operation-list", operations.render()?),
        ("heat-map", heat_map.render()?),
        ("pool-list", pools.render()?),
        ("driver-list", drivers.render()?),
        ("queue-list", Queues::of(scene).render()?),
    ])
}

#[derive(Template)]
#[template(path = "page.html")]
pub struct Page<'a> {
    pub cluster: &'a str,
    pub address: &'a Address,
    pub sections: Sections,
}

impl Page<'_> {
    fn section(&self, id: &str) -> &str {
        self.sections.iter().find(|(known, _)| *known == id).map_or("", |(_, html)| html)
    }

    fn close_link(&self) -> String {
        self.address.link("claims", |next| next.why.clear())
    }
}

/// The open story, or why it cannot be told.
#[derive(Template)]
#[template(path = "story.html")]
pub struct StorySection {
    pub story: Result<Story, String>,
    pub now: Timestamp,
}

#[derive(Template)]
#[template(path = "tiles.html")]
struct Tiles<'a> {
    claims: &'a Claims,
    operations: &'a Operations,
    pools: &'a pools::Pools,
    drivers: &'a Drivers<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Link {
    Connecting,
    Live,
    Lost,
    NoApi,
    NoRights,
}

#[derive(Template)]
#[template(path = "status.html", blocks = ["link", "notices"])]
struct Status<'a> {
    link: Link,
    /// What is out of reach, and why.
    outages: Vec<String>,
    only_namespace: Option<&'a str>,
    warnings: Vec<&'a str>,
}

impl<'a> Status<'a> {
    fn of(mirror: &'a Mirror) -> Self {
        let mut outages = Vec::new();
        if let Health::Down(Unreadable::Failed(cause)) = &mirror.discovery {
            outages.push(format!("The cluster is out of reach: {cause}."));
        } else {
            for (group, feeds) in &mirror.groups {
                outages.extend(feeds.statuses().iter().find_map(|status| match &status.health {
                    Health::Down(Unreadable::Failed(cause)) => {
                        Some(format!("The API {group} is out of reach: {cause}."))
                    }
                    _ => None,
                }));
            }
        }
        let statuses = || mirror.groups.values().flat_map(Feeds::statuses);
        let any = |health: Health| statuses().any(|status| status.health == health);
        let link = if !outages.is_empty() {
            Link::Lost
        } else if mirror.discovery == Health::Loading || any(Health::Loading) {
            Link::Connecting
        } else if any(Health::Live) {
            Link::Live
        } else if any(Health::Down(Unreadable::Forbidden))
            || mirror.discovery == Health::Down(Unreadable::Forbidden)
        {
            Link::NoRights
        } else {
            Link::NoApi
        };
        let only_namespace = statuses().find_map(|status| status.namespace.as_deref());
        Self {
            link,
            outages,
            only_namespace,
            warnings: mirror.warnings().into_iter().take(MAX_WARNINGS).collect(),
        }
    }
}

/// What the filter's fields offer.
#[derive(Template)]
#[template(path = "suggestions.html")]
struct Suggestions<'a> {
    lists: [(&'static str, Vec<&'a String>); 3],
}

impl<'a> Suggestions<'a> {
    fn of(mirror: &'a Mirror) -> Self {
        let [mut drivers, mut classes, mut namespaces] = <[BTreeSet<&String>; 3]>::default();
        for row in mirror.rows(|feeds| &feeds.provisions) {
            drivers.insert(&row.spec.driver);
            classes.insert(&row.spec.storage_class_name);
            namespaces.extend(&row.metadata.namespace);
        }
        drivers.extend(mirror.rows(|feeds| &feeds.controllers).map(|row| &row.spec.driver));
        classes.extend(
            mirror.rows(|feeds| &feeds.pools).flat_map(|row| &row.spec.storage_class_names),
        );
        namespaces.extend(
            mirror
                .rows(|feeds| &feeds.operations)
                .flat_map(|row| &row.spec.claim)
                .map(|it| &it.namespace),
        );
        let first = |names: BTreeSet<&'a String>| {
            names.into_iter().filter(|name| !name.is_empty()).take(MAX_SUGGESTIONS).collect()
        };
        Self {
            lists: [
                ("driver", first(drivers)),
                ("class", first(classes)),
                ("namespace", first(namespaces)),
            ],
        }
    }
}
