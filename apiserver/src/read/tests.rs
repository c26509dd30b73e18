//! The store and its readers together, as a client sees them.

use std::collections::BTreeMap;
use std::time::Duration;

use chandler_crds::{Provision, RowSink};
use futures::FutureExt;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::request::ResourcePath;
use crate::store::{HISTORY_AGE, HISTORY_LENGTH, Store};

const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";
const STREAMED: &str =
    "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks";

fn row(namespace: &str, name: &str, tier: Option<u8>, class: &str) -> Provision {
    let labels = tier.map(|tier| json!({"tier": tier.to_string()}));
    serde_json::from_value(json!({
        "metadata": {"namespace": namespace, "name": name, "labels": labels},
        "spec": {"driver": "d", "storageClassName": class, "volumeName": "v"},
        "status": {
            "phase": "Queued", "reason": "AwaitingWorker", "message": "", "attempts": 0,
            "since": "2026-01-01T00:00:00Z",
        },
    }))
    .unwrap()
}

fn named(name: &str) -> Provision {
    row("a", name, None, "fast")
}

struct Client {
    store: Store<Provision>,
    namespace: Option<String>,
    headers: HeaderMap,
    stop: CancellationToken,
}

struct Events(BoxStream<'static, Bytes>);

impl Client {
    fn of(rows: Vec<Provision>) -> Self {
        let store = Store::new("live.example");
        store.open(7, rows);
        Self { store, namespace: None, headers: HeaderMap::new(), stop: CancellationToken::new() }
    }

    fn accepting(mut self, accept: &str) -> Self {
        self.headers.insert(http::header::ACCEPT, accept.parse().unwrap());
        self
    }

    fn read<R>(
        &self,
        query: &str,
        act: impl FnOnce(Read, Selection) -> Result<R, ApiError>,
    ) -> Result<R, u16> {
        let query = &Query::parse(query);
        let path = ResourcePath { namespace: self.namespace.clone(), ..Default::default() };
        let selection = Selection::parse(&path, query, 1000).unwrap();
        act(Read { store: &self.store.untyped, query, headers: &self.headers }, selection)
            .map_err(|e| e.code())
    }

    fn list(&self, query: &str) -> Result<Value, u16> {
        let chunks = self.read(query, |read, selection| read.list(&selection))?;
        Ok(serde_json::from_slice(&chunks.collect::<Vec<_>>().now_or_never().unwrap().concat())
            .unwrap())
    }

    fn version(&self) -> u128 {
        version(&self.list("").unwrap())
    }

    fn watch(&self, query: &str) -> Result<Events, u16> {
        self.read(query, |read, selection| read.watch(selection, self.stop.clone())).map(Events)
    }
}

impl Events {
    /// The events that are there without waiting.
    fn ready(&mut self) -> Vec<Value> {
        let next = || tokio::task::unconstrained(self.0.next()).now_or_never().flatten();
        parse_lines(&std::iter::from_fn(next).collect::<Vec<_>>().concat())
    }

    /// All events, to the end of the watch.
    async fn all(self) -> Vec<Value> {
        parse_lines(&self.0.collect::<Vec<_>>().await.concat())
    }
}

fn parse_lines(text: &[u8]) -> Vec<Value> {
    str::from_utf8(text).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn version(object: &Value) -> u128 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

fn types(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| event["type"].as_str().unwrap()).collect()
}

fn items(list: &Value) -> Vec<Value> {
    list["items"].as_array().unwrap().clone()
}

#[tokio::test]
async fn a_closed_store_says_retry_and_ends_its_watches() {
    let client = Client::of(vec![]);
    let events = client.watch("").unwrap();
    client.store.close();
    client.store.put(named("x"));
    assert_eq!(events.all().await, [] as [Value; 0]);
    assert_eq!((client.list("").err(), client.watch("").err()), (Some(503), Some(503)));
}

#[tokio::test]
async fn versions_start_at_the_epoch_and_never_go_back() {
    let client = Client::of(vec![named("x")]);
    assert_eq!(client.version(), 70_000_000_000);
    client.store.open(7, vec![]);
    assert_eq!(client.version(), 70_000_000_001);
    client.store.open(u64::MAX, vec![]);
    assert_eq!(client.version(), u128::from(u64::MAX) * 10_000_000_000);
    assert_eq!(client.list(&format!("resourceVersion={}", client.version() + 1)), Err(504));
}

#[tokio::test]
async fn an_equal_row_or_a_missing_one_causes_no_event() {
    let client = Client::of(vec![named("x")]);
    let mut events = client.watch(&format!("resourceVersion={}", client.version())).unwrap();
    client.store.put(named("x"));
    client.store.remove(Some("a"), "y");
    assert!(events.ready().is_empty());
    client.store.remove(Some("a"), "x");
    assert_eq!(types(&events.ready()), ["DELETED"]);
}

#[tokio::test]
async fn a_row_that_leaves_the_selection_is_deleted_with_old_content_and_a_new_version() {
    let client = Client::of(vec![named("x")]);
    let mut events = client.watch("fieldSelector=spec.storageClassName=fast").unwrap();
    client.store.put(row("a", "x", None, "slow"));
    let events = events.ready();
    assert_eq!(types(&events), ["ADDED", "DELETED"]);
    assert_eq!(events[1]["object"]["spec"]["storageClassName"], "fast");
    assert_eq!(version(&events[1]["object"]), client.version());
}

#[tokio::test]
async fn watchers_that_share_their_events_get_what_each_would_get_alone() {
    let watchers = [
        ("application/json", "fieldSelector=spec.storageClassName=fast"),
        ("application/json", "fieldSelector=spec.storageClassName=slow"),
        ("application/json", ""),
        ("application/json;as=PartialObjectMetadata;v=v1;g=meta.k8s.io", ""),
    ];
    let events_of = |watchers: &[(&str, &str)]| {
        let (mut client, mut all) = (Client::of(vec![]), Vec::new());
        for (accept, query) in watchers {
            client = client.accepting(accept);
            all.push(client.watch(query).unwrap());
        }
        client.store.put(named("x"));
        client.store.put(row("a", "x", None, "slow"));
        client.store.remove(Some("a"), "x");
        Vec::from_iter(all.iter_mut().map(Events::ready))
    };
    let mut alone = watchers.map(|watcher| events_of(&[watcher]).concat());
    assert_eq!(alone.each_ref().map(Vec::len), [2, 2, 3, 3]);
    assert_eq!(events_of(&watchers), alone);
    alone.reverse();
    assert_eq!(events_of(&Vec::from_iter(watchers.into_iter().rev())), alone);
}

#[tokio::test]
async fn a_version_that_cannot_be_replayed_gets_410_inside_the_stream() {
    let client = Client::of(vec![]);
    let start = client.version();
    let never_read = client.watch("").unwrap();
    (0..=HISTORY_LENGTH).for_each(|n| client.store.put(named(&n.to_string())));
    let from = |version: u128| client.watch(&format!("resourceVersion={version}")).unwrap();
    let unknown = client.watch(&format!("{STREAMED}&resourceVersion={}", u128::MAX)).unwrap();

    for events in [never_read, from(start), from(1), from(client.version() + 1), unknown] {
        let events = events.all().await;
        assert_eq!((types(&events), &events[0]["object"]["code"]), (vec!["ERROR"], &json!(410)));
    }
    assert_eq!(from(start + 1).ready().len(), HISTORY_LENGTH);
}

#[tokio::test(start_paused = true)]
async fn old_changes_and_the_pages_that_need_them_age_out() {
    let client = Client::of(vec![named("x"), named("y")]);
    let first = client.list("limit=1").unwrap();
    assert_eq!(first["metadata"]["remainingItemCount"], 1);
    let next = format!("continue={}", first["metadata"]["continue"].as_str().unwrap());
    let removed = client.store.untyped.read(|cache| cache.get(&Key::new(Some("a"), "y")));
    let removed = Arc::downgrade(&removed.unwrap().unwrap().row);
    client.store.remove(Some("a"), "y");

    client.store.untyped.age_out();
    assert_eq!(items(&client.list(&next).unwrap())[0]["metadata"]["name"], "y");
    tokio::time::advance(HISTORY_AGE).await;
    client.store.untyped.age_out();
    assert_eq!(client.list(&next), Err(410));
    assert!(removed.upgrade().is_none());
}

#[tokio::test(start_paused = true)]
async fn bookmarks_end_the_initial_events_and_come_each_minute_and_at_the_end() {
    let client = Client::of(vec![named("x")]);
    let started = tokio::time::Instant::now();
    let marked = client.watch(&format!("{STREAMED}&timeoutSeconds=150")).unwrap();
    let plain = client.watch("timeoutSeconds=150").unwrap();
    let (events, plain) = tokio::join!(marked.all(), plain.all());

    assert_eq!(started.elapsed(), Duration::from_secs(150));
    assert_eq!(types(&plain), ["ADDED"]);
    assert_eq!(types(&events), ["ADDED", "BOOKMARK", "BOOKMARK", "BOOKMARK", "BOOKMARK"]);
    let annotations = |index: usize| &events[index]["object"]["metadata"]["annotations"];
    assert_eq!(annotations(1), &json!({"k8s.io/initial-events-end": "true"}));
    assert!(annotations(2).is_null());
}

#[tokio::test]
async fn a_table_has_a_cell_for_each_column_and_the_object_that_was_asked_for() {
    let client = Client::of(vec![named("x"), named("y")]).accepting(TABLE);
    let kinds = [
        ("", json!("PartialObjectMetadata")),
        ("Object", json!("Provision")),
        ("None", json!(null)),
    ];
    for (include, kind) in kinds {
        let table = client.list(&format!("includeObject={include}")).unwrap();
        let count = |array: &Value| array.as_array().unwrap().len();
        assert_eq!(count(&table["rows"][1]["cells"]), count(&table["columnDefinitions"]));
        assert_eq!(table["rows"][1]["object"]["kind"], kind);
    }
    let events = client.watch(STREAMED).unwrap().ready();
    assert_eq!(events[0]["object"]["columnDefinitions"][0]["format"], "name");
    assert_eq!(events[1]["object"]["columnDefinitions"], json!([]));
    assert_eq!(version(&events[2]["object"]), client.version());
    assert_eq!(client.list("fieldSelector=spec.colour=red"), Err(400));
}

/// A write, or with `None` a removal. There are few keys, so that writes often hit the same row.
#[derive(Clone, Debug)]
struct Write(String, String, Option<(Option<u8>, String)>);

impl Write {
    fn apply(&self, store: &Store<Provision>) {
        match self {
            Self(namespace, name, Some((tier, class))) => {
                store.put(row(namespace, name, *tier, class))
            }
            Self(namespace, name, None) => store.remove(Some(namespace), name),
        }
    }
}

fn bursts() -> impl Strategy<Value = Vec<Vec<Write>>> {
    let content = prop::option::weighted(0.75, (prop::option::of(0u8..3), "fast|slow"));
    let write = ("a|a-b|b", "[w-z]", content).prop_map(|(a, b, c)| Write(a, b, c));
    prop::collection::vec(prop::collection::vec(write, 0..12), 2..6)
}

fn selectors() -> impl Strategy<Value = String> {
    let labels = r"|!?tier|tier(=|!=|>|<)[0-2]|tier (in|notin) \([01],2\)(,tier)?";
    let fields =
        "|spec\\.storageClassName!?=fast|metadata\\.name!?=[w-z](,metadata\\.namespace=a)?";
    (labels, fields)
        .prop_map(|(labels, fields)| format!("labelSelector={labels}&fieldSelector={fields}"))
}

proptest! {
    #![proptest_config(crate::testing::seeded())]
    #[test]
    fn applying_watch_events_to_a_list_gives_each_later_list(
        bursts in bursts(), selectors in selectors(), namespace in prop::option::of("a|b"), streamed: bool,
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let _timers = runtime.enter();
        let client = Client { namespace, ..Client::of(vec![]) };
        bursts[0].iter().for_each(|write| write.apply(&client.store));
        let key = |row: &Value| ["namespace", "name"].map(|f| row["metadata"][f].as_str().unwrap().to_owned());
        let list = client.list(&selectors).unwrap();
        let (mut mirror, start) = match streamed {
            true => (BTreeMap::new(), "resourceVersion=0".to_owned()),
            false => (
                items(&list).into_iter().map(|row| (key(&row), row)).collect(),
                format!("resourceVersion={}", version(&list)),
            ),
        };
        let mut events = client.watch(&format!("{selectors}&{start}")).unwrap();
        for burst in &bursts[1..] {
            burst.iter().for_each(|write| write.apply(&client.store));
            for event in events.ready() {
                let object = &event["object"];
                let before = match event["type"].as_str() {
                    Some("DELETED") => mirror.remove(&key(object)),
                    _ => mirror.insert(key(object), object.clone()),
                };
                prop_assert_eq!(before.is_none(), event["type"] == "ADDED");
                prop_assert!(before.is_none_or(|before| version(&before) < version(object)));
            }
            let mirrored: Vec<_> = mirror.values().cloned().collect();
            prop_assert_eq!(mirrored, items(&client.list(&selectors).unwrap()));
        }
    }

    #[test]
    fn pages_show_one_snapshot_whatever_is_written_between_them(
        bursts in bursts(), selectors in selectors(), namespace in prop::option::of("a|b"), limit in 1..4usize,
    ) {
        let client = Client { namespace, ..Client::of(vec![]) };
        bursts[0].iter().for_each(|write| write.apply(&client.store));
        let whole = client.list(&selectors).unwrap();
        let (mut paged, mut token) = (Vec::new(), String::new());
        for burst in bursts[1..].iter().cycle() {
            let page = client.list(&format!("{selectors}&limit={limit}&continue={token}")).unwrap();
            prop_assert_eq!(version(&page), version(&whole));
            prop_assert!(items(&page).len() <= limit);
            paged.extend(items(&page));
            burst.iter().for_each(|write| write.apply(&client.store));
            let Some(next) = page["metadata"]["continue"].as_str() else { break };
            token = next.to_owned();
        }
        prop_assert_eq!(paged, items(&whole));
        let exact = format!("{selectors}&resourceVersionMatch=Exact&resourceVersion={}", version(&whole));
        prop_assert_eq!(client.list(&exact), Ok(whole));
    }
}
