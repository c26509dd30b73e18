//! Finds Chandler's API groups, and keeps the mirror current by watching them.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use chandler_crds::{CSIStorageCapacity, Scope, Served, VERSION, quantity};
use futures::StreamExt;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::watcher::{self, Event, watcher};
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::App;
use super::mirror::{Feed, Feeds, Health, Key};
use crate::reader::{Unreadable, decode_row, rows_path};

/// How often groups are discovered, and how often a watch is checked by a list of one row. A watch
/// alone would not show that the API hangs, nor that a right has been taken away.
const CHECK: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);
const SAMPLE: Duration = Duration::from_secs(5);

pub async fn run(app: &Arc<App>) -> Infallible {
    let sample = async {
        loop {
            sleep(SAMPLE).await;
            app.mirror.send_modify(|mirror| mirror.sample_pools());
        }
    };
    tokio::select! {
        never = discover(app) => never,
        never = sample => never,
    }
}

/// A group stays once it is found, because discovery may drop one whose server is only away.
async fn discover(app: &Arc<App>) -> Infallible {
    let mut watches = JoinSet::new();
    loop {
        let found = app.reader.groups().await;
        app.mirror.send_modify(|mirror| {
            mirror.discovery = found.clone().map_or_else(Health::Down, |_| Health::Live);
            for group in found.iter().flatten() {
                if !mirror.groups.contains_key(group) {
                    mirror.groups.insert(group.clone(), Feeds::default());
                    watch_group(app, group, &mut watches);
                }
            }
        });
        sleep(if watches.is_empty() || found.is_err() { RETRY } else { CHECK }).await;
    }
}

fn watch_group(app: &Arc<App>, group: &str, watches: &mut JoinSet<Infallible>) {
    let has_reserved = |row: &CSIStorageCapacity| {
        quantity::parse(&row.status.reserved.0).is_ok_and(|bytes| bytes > 0)
    };
    watches.spawn(Watch::new(app, group, |feeds| &mut feeds.provisions).run());
    watches.spawn(Watch::new(app, group, |feeds| &mut feeds.operations).run());
    watches.spawn(Watch::new(app, group, |feeds| &mut feeds.snapshots).run());
    watches.spawn(Watch::new(app, group, |feeds| &mut feeds.pools).run());
    watches.spawn(Watch::new(app, group, |feeds| &mut feeds.queues).run());
    watches.spawn(Watch::new(app, group, |feeds| &mut feeds.controllers).run());
    watches.spawn(
        Watch { keep: has_reserved, ..Watch::new(app, group, |feeds| &mut feeds.reservations) }
            .run(),
    );
}

/// Keeps one feed current.
struct Watch<T> {
    app: Arc<App>,
    group: String,
    pick: fn(&mut Feeds) -> &mut Feed<T>,
    keep: fn(&T) -> bool,
}

impl<T: Served + DeserializeOwned> Watch<T> {
    fn new(app: &Arc<App>, group: &str, pick: fn(&mut Feeds) -> &mut Feed<T>) -> Self {
        Self { app: app.clone(), group: group.to_owned(), pick, keep: |_| true }
    }

    async fn run(self) -> Infallible {
        let is_namespaced = T::SCOPE == Scope::Namespaced;
        let named = self.app.settings.namespace.as_deref().filter(|_| is_namespaced);
        loop {
            let mut cause = self.until_failure(named).await;
            // A tenant may list only in their own namespace.
            if cause == Unreadable::Forbidden && is_namespaced && named.is_none() {
                cause = self.until_failure(Some(self.app.reader.client.default_namespace())).await;
            }
            let pause = if cause == Unreadable::Forbidden { CHECK } else { RETRY };
            self.change(|feed| feed.fail(cause));
            sleep(pause).await;
        }
    }

    /// After a failure the watch starts afresh, since only a finished list shows that all is well.
    async fn until_failure(&self, namespace: Option<&str>) -> Unreadable {
        let Err(cause) = tokio::select! {
            failure = self.watch(namespace) => failure,
            failure = self.check(namespace) => failure,
        };
        cause
    }

    async fn check(&self, namespace: Option<&str>) -> Result<Infallible, Unreadable> {
        let path = rows_path(&self.group, namespace, T::PLURAL);
        loop {
            let warnings = self.app.reader.warnings(&path).await?;
            let pause = if warnings.is_empty() { CHECK } else { RETRY };
            self.change(|feed| feed.status.warnings = warnings);
            sleep(pause).await;
        }
    }

    async fn watch(&self, namespace: Option<&str>) -> Result<Infallible, Unreadable> {
        let mut events = pin!(watcher(
            api(self.app.reader.client.clone(), &self.group, namespace, T::KIND, T::PLURAL),
            watcher::Config::default()
        ));
        let mut listed = BTreeMap::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => self.decode(&object)?.apply_to(&mut listed),
                Ok(Event::InitDone) => self.change(|feed| {
                    feed.rows = std::mem::take(&mut listed);
                    feed.status.health = Health::Live;
                    feed.status.namespace = namespace.map(str::to_owned);
                }),
                Ok(Event::Apply(object)) => {
                    let change = self.decode(&object)?;
                    self.change(|feed| change.apply_to(&mut feed.rows));
                }
                Ok(Event::Delete(object)) => {
                    self.change(|feed| drop(feed.rows.remove(&key(&object))))
                }
                // The watcher lists again by itself.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                Err(error) => return Err(cause_of(error)),
            }
        }
        Err(Unreadable::Failed("the watch has ended".to_owned()))
    }

    fn decode(&self, object: &DynamicObject) -> Result<Change<T>, Unreadable> {
        let row = decode_row(serde_json::to_value(object)?)?;
        Ok(Change { key: key(object), row: Some(row).filter(self.keep) })
    }

    fn change(&self, change: impl FnOnce(&mut Feed<T>)) {
        self.app.mirror.send_modify(|mirror| {
            if let Some(feeds) = mirror.groups.get_mut(&self.group) {
                change((self.pick)(feeds));
            }
        });
    }
}

struct Change<T> {
    key: Key,
    row: Option<T>,
}

impl<T> Change<T> {
    fn apply_to(self, rows: &mut BTreeMap<Key, T>) {
        match self.row {
            Some(row) => rows.insert(self.key, row),
            None => rows.remove(&self.key),
        };
    }
}

fn api(
    client: kube::Client,
    group: &str,
    namespace: Option<&str>,
    kind: &str,
    plural: &str,
) -> Api<DynamicObject> {
    let resource =
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, VERSION, kind), plural);
    match namespace {
        Some(namespace) => Api::namespaced_with(client, namespace, &resource),
        None => Api::all_with(client, &resource),
    }
}

fn key(object: &DynamicObject) -> Key {
    (
        object.metadata.namespace.clone().unwrap_or_default(),
        object.metadata.name.clone().unwrap_or_default(),
    )
}

fn cause_of(error: watcher::Error) -> Unreadable {
    match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => error.into(),
        watcher::Error::WatchError(status) => Unreadable::from_status(status.code, &status.message),
        watcher::Error::NoResourceVersion => Unreadable::Failed(error.to_string()),
    }
}
