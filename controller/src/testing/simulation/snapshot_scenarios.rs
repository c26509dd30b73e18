//! What users and the snapshot controller do with snapshots, and the runs that play it.

use std::sync::Weak;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::backup::{Backup, Replicas};
use super::replica::{CrashPoint, Fate};
use super::run::simulate;
use super::scenarios::{crash_at_every_write, until};
use super::snapshots::COPY;
use super::store::{CONTENTS, GROUP_CONTENTS, SNAPSHOTS};
use super::users::a_while;
use super::weather::{Weather, happens, pick};
use super::world::{DRIVER, NAMESPACE, Shared};
use crate::base::names::{CONTENT_FINALIZER, GROUP_CONTENT_FINALIZER};
use crate::cache::ContentKind;

const CONTROLLER: &str = "snapshot-controller";

fn turn_on(world: &Shared) {
    let world = &mut *world.lock();
    world.snapshots.are_on = true;
    for resource in ["volumesnapshotclasses", "volumegroupsnapshotclasses"] {
        world.add("admin", resource, json!({ "metadata": { "name": "gold" }, "driver": DRIVER }));
    }
}

/// One content, and what can be done to it.
struct Content<'a> {
    world: &'a Shared,
    kind: ContentKind,
    resource: &'static str,
    name: String,
}

impl<'a> Content<'a> {
    fn create(world: &'a Shared, kind: ContentKind, name: &str) -> Self {
        let owner = json!({ "namespace": NAMESPACE, "name": name, "uid": name });
        let (resource, mut spec) = match kind {
            ContentKind::Single => (
                CONTENTS,
                json!({ "source": { "volumeHandle": name }, "volumeSnapshotClassName": "gold", "volumeSnapshotRef": owner }),
            ),
            ContentKind::Group => (
                GROUP_CONTENTS,
                json!({ "source": { "volumeHandles": [name] }, "volumeGroupSnapshotClassName": "gold", "volumeGroupSnapshotRef": owner }),
            ),
        };
        (spec["driver"], spec["deletionPolicy"]) = (DRIVER.into(), "Delete".into());
        world.lock().add(
            CONTROLLER,
            resource,
            json!({ "metadata": { "name": name }, "spec": spec }),
        );
        Self { world, kind, resource, name: name.to_owned() }
    }

    /// A second content for this ready snapshot, as for another namespace.
    async fn import(&self) -> Self {
        let name = format!("{}{COPY}", self.name);
        let handle = self.world.lock().snapshots.taken[&self.name].id.clone();
        let content = json!({
            "metadata": { "name": name, "finalizers": [CONTENT_FINALIZER] },
            "spec": {
                "driver": DRIVER,
                "deletionPolicy": "Delete",
                "source": { "snapshotHandle": handle },
                "volumeSnapshotRef": { "namespace": NAMESPACE, "name": name, "uid": name },
            },
        });
        self.world.lock().add("admin", CONTENTS, content);
        let copy = Self { name, ..*self };
        until(|| copy.is_ready()).await;
        self.world.lock().snapshots.wishes.imported.insert(copy.name.clone());
        copy
    }

    fn edit(&self, patch: &Value) {
        self.world.lock().edit(CONTROLLER, self.resource, &self.name, patch);
    }

    fn protect(&self) {
        let finalizer = match self.kind {
            ContentKind::Single => CONTENT_FINALIZER,
            ContentKind::Group => GROUP_CONTENT_FINALIZER,
        };
        self.edit(&json!({ "metadata": { "finalizers": [finalizer] } }));
    }

    fn retain(&self) {
        self.world.lock().snapshots.wishes.retained.insert(self.name.clone());
        self.edit(&json!({ "spec": { "deletionPolicy": "Retain" } }));
    }

    fn lose_volume(&self) {
        self.world.lock().snapshots.without_volume.insert(self.name.clone());
    }

    fn release(&self) {
        self.edit(
            &json!({ "metadata": { "annotations": { self.kind.released_annotation(): "yes" } } }),
        );
    }

    fn delete(&self) {
        self.world.lock().remove(CONTROLLER, self.resource, &self.name);
    }

    /// To be called with the later of `release` and `delete`.
    fn give_up(&self) {
        let wishes = &mut self.world.lock().snapshots.wishes;
        if !wishes.retained.contains(&self.name) {
            wishes.unwanted.insert(self.name.clone());
        }
    }

    fn discard(&self) {
        self.give_up();
        self.release();
        self.delete();
    }

    fn is_ready(&self) -> bool {
        let content = self.world.lock().store.get(self.resource, &self.name);
        content.is_some_and(|content| content.value["status"]["readyToUse"] == true)
    }

    fn exists(&self) -> bool {
        self.world.lock().store.get(self.resource, &self.name).is_some()
    }
}

/// The life of one snapshot or group.
async fn story(world: &Shared, name: String) {
    a_while(world).await;
    let kind = pick(&[ContentKind::Single, ContentKind::Single, ContentKind::Group]);
    let content = Content::create(world, kind, &name);
    if happens(50) {
        content.protect();
    }
    if kind == ContentKind::Single && happens(25) {
        until(|| content.is_ready()).await;
        let copy = content.import().await;
        tokio::join!(biased; old_age(&content), old_age(&copy));
    } else {
        old_age(&content).await;
    }
}

async fn old_age(content: &Content<'_>) {
    let world = content.world;
    a_while(world).await;
    if happens(15) {
        content.lose_volume();
    }
    if happens(20) {
        return;
    }
    let mut acts = [Content::release, Content::delete];
    fastrand::shuffle(&mut acts);
    acts[0](content);
    if happens(50) {
        a_while(world).await;
    }
    if happens(20) {
        content.retain();
    }
    content.give_up();
    acts[1](content);
}

/// Takes etcd back to some moment of the stories. Users then delete again much of what has returned.
async fn restore(world: &Shared, stories: impl Future) {
    let backup = async {
        a_while(world).await;
        a_while(world).await;
        Backup::take(&mut world.lock())
    };
    let (backup, _) = tokio::join!(biased; backup, stories);
    a_while(world).await;
    backup.restore(world, pick(&[Replicas::Restarted, Replicas::LeftRunning])).await;
    for (kind, resource) in [(ContentKind::Single, CONTENTS), (ContentKind::Group, GROUP_CONTENTS)]
    {
        let returned = world.lock().store.all(resource);
        for object in returned {
            if object.is_terminating() || happens(60) {
                a_while(world).await;
                Content { world, kind, resource, name: object.name().to_owned() }.discard();
            }
        }
    }
}

#[test]
fn no_snapshot_leaks_and_none_that_is_wanted_is_deleted() {
    const SEEDS: usize = 200;
    let chosen = std::env::var("CHANDLER_SEEDS").is_ok();
    let seeds = super::chosen_seeds().take(if chosen { usize::MAX } else { SEEDS });
    let (taken, reported, mut crashes) = (AtomicU32::new(0), AtomicU32::new(0), 0);
    for seed in seeds {
        let outcome = simulate(seed, Weather::random, async |world| {
            turn_on(&world);
            world.lock().snapshots.can_list = happens(50);
            let stories = join_all((0..5).map(|n| story(&world, format!("s{n}"))));
            if seed % 3 == 0 {
                restore(&world, stories).await;
            } else {
                stories.await;
            }
            // Long enough, as a rule, for a content to be given up while the weather lasts.
            sleep(Duration::from_secs(pick(&[0, 0, 100]))).await;
            let snapshots = &world.lock().snapshots;
            taken.fetch_add(snapshots.ever_taken, Ordering::Relaxed);
            reported.fetch_add(snapshots.reported.len() as u32, Ordering::Relaxed);
        });
        outcome.assert_sound();
        crashes += outcome.crashes;
    }
    println!("{taken:?} snapshots, {crashes} crashes, {reported:?} reports");
    assert!(chosen || taken.into_inner() > SEEDS as u32);
}

#[test]
fn a_crash_at_any_write_of_a_snapshots_life_leaves_nothing_behind() {
    for kind in [ContentKind::Single, ContentKind::Group] {
        for gives_up in [false, true] {
            let writes = crash_at_every_write(async |world| {
                turn_on(world);
                let content = Content::create(world, kind, "s");
                until(|| content.is_ready() || gives_up && world.lock().crashes > 0).await;
                content.discard();
                until(|| !content.exists()).await;
                let snapshots = &world.lock().snapshots;
                assert!(snapshots.taken.is_empty() && snapshots.reported.is_empty());
            });
            assert!(writes >= 6, "a life of only {writes} writes has skipped something");
        }
    }
}

#[test]
fn a_dead_leaders_late_removal_of_the_mark_never_hides_its_successors_snapshot() {
    for writes_before in 0..3 {
        let outcome = simulate(0, Weather::default, async |world| {
            turn_on(&world);
            // The content is marked, the request is refused, and the third write removes the mark.
            world.lock().crash_point = Some(CrashPoint { writes_before: 2, fate: Fate::Late });
            let content = Content::create(&world, ContentKind::Single, "s");
            content.lose_volume();
            until(|| world.lock().crashes == 1).await;
            world.lock().snapshots.without_volume.clear();
            world.lock().crash_point = Some(CrashPoint { writes_before, fate: Fate::Done });
            until(|| world.lock().crashes == 2).await;
            // No replica comes up until that write has had its time.
            for _ in 0..3000 {
                let all = Vec::from_iter(world.lock().replicas.values().filter_map(Weak::upgrade));
                all.iter().filter(|process| !process.is_dead()).for_each(|process| process.kill());
                sleep(Duration::from_millis(10)).await;
            }
            content.discard();
        });
        outcome.assert_sound();
    }
}

#[test]
fn eight_long_uploads_are_seen_to_end_within_five_seconds_among_any_number_of_new_ones() {
    let outcome = simulate(0, Weather::default, async |world| {
        turn_on(&world);
        world.lock().snapshots.upload_time = Some(Duration::from_secs(35));
        let upload = async |n: usize| {
            world.lock().store.backdating = Duration::from_hours((n < 8).into());
            let content = Content::create(&world, ContentKind::Single, &format!("s{n}"));
            until(|| content.is_ready()).await;
            world.lock().snapshots.taken[&content.name].ready_at.elapsed()
        };
        let latest = join_all((0..60).map(upload)).await.into_iter().max().unwrap();
        assert!(latest < Duration::from_secs(5), "{latest:?}");
    });
    outcome.assert_sound();
}

#[test]
fn an_unreleased_content_goes_only_if_its_snapshot_object_has_and_its_data_stays() {
    let outcome = simulate(0, Weather::default, async |world| {
        turn_on(&world);
        let [orphan, wanted] =
            ["orphan", "wanted"].map(|name| Content::create(&world, ContentKind::Single, name));
        let owner =
            world.lock().add("user", SNAPSHOTS, json!({ "metadata": { "name": "wanted" } }));
        until(|| orphan.is_ready() && wanted.is_ready()).await;
        wanted.edit(&json!({ "spec": { "volumeSnapshotRef": { "uid": owner.unwrap().uid() } } }));
        world.lock().snapshots.orphans.insert(orphan.name.clone());
        orphan.delete();
        wanted.delete();
        sleep(Duration::from_mins(4)).await;
        assert!(orphan.exists());
        sleep(Duration::from_mins(4)).await;
        assert_eq!((orphan.exists(), wanted.exists()), (false, true));
        wanted.give_up();
        wanted.release();
        until(|| !wanted.exists()).await;
        let snapshots = &world.lock().snapshots;
        assert!(snapshots.taken.keys().eq(["orphan"]) && snapshots.reported.iter().eq(["orphan"]));
    });
    outcome.assert_sound();
}
