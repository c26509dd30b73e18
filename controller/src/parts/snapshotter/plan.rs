//! What to do next about a content.

use std::hash::Hash;
use std::time::Duration;

use chandler_crds::Reason;
use smol_str::SmolStr;

use super::{Action, Deletion, Request, Step, can_look_up, status};
use crate::base::clock;
use crate::cache::content::{Source, Target};
use crate::cache::{Content, ContentKind, Coverage, Kind, RESERVED_PREFIX, SnapshotClass};
use crate::clients::cluster::ObjectKey;
use crate::engine::{Halt, Plan, View, Work};
use crate::model::queue::Problem;
use crate::model::snapshotter::{LastCreate, SnapshotterMemory};

/// How long a deleted content waits for its release before its owner is looked for.
pub(super) const RELEASE_TIME: Duration = Duration::from_mins(5);
/// How long a new leader gives the list of the groups, on which their members wait.
const GROUP_LIST_TIME: Duration = Duration::from_secs(30);

pub fn plan(view: &View, kind: ContentKind, name: &SmolStr) -> Plan<Step> {
    let content = view.content(kind, name).ok_or(Halt::Idle)?;
    if content.meta.terminating && !content.meta.has(kind.finalizer()) {
        return Err(Halt::Idle);
    }
    let (mut is_overdue, uid) = (false, &content.meta.id.uid);
    let work = if let Some(LastCreate::Answered(answer)) = view.snapshotter().last_creates.get(uid)
    {
        Work::new(Action::Store(answer.clone()), "store")
    } else if content.is_due_for_deletion() {
        plan_deletion(view, content)?
    } else if content.meta.terminating {
        // Its snapshot may still be wanted, so that is made all the same.
        let left = content.deleted.and_then(|time| clock::time_left(time, RELEASE_TIME));
        is_overdue = left.is_none();
        match (plan_creation(view, content), left) {
            (Ok(work), _) => work,
            (Err(halt @ Halt::Wait { until: Some(_), .. }), _) => return Err(halt),
            (Err(_), None) => Work::new(Action::AwaitRelease, "await"),
            (Err(_), Some(left)) => {
                return Err(Halt::blocked_for(left, Reason::AwaitingRelease, unreleased(content)));
            }
        }
    } else {
        plan_creation(view, content)?
    };
    let work = work.in_flow(content.class.as_ref(), Some(&content.owner.key.namespace));
    Ok(work.map(|action| Step { content: content.clone(), action, is_overdue }))
}

pub(super) fn unreleased(content: &Content) -> String {
    let (name, annotation) = (content.meta.name(), content.kind.released_annotation());
    format!("content {name} is being deleted, and lacks the annotation {annotation}")
}

/// Whether a create may be running, or may have made a snapshot of which the content does not tell.
pub(super) fn is_in_doubt(memory: &SnapshotterMemory, content: &Content) -> bool {
    match memory.last_creates.get(&content.meta.id.uid) {
        Some(LastCreate::Unanswered | LastCreate::Answered(_)) => true,
        Some(LastCreate::Refused) => false,
        None => content.is_creating && !content.is_ready(),
    }
}

fn plan_creation(view: &View, content: &Content) -> Plan<Action> {
    if content.is_ready() {
        return match content.is_creating {
            true => Ok(Work::new(Action::Unmark, "unmark")),
            false => Err(Halt::Idle),
        };
    }
    let upload = view.snapshotter().uploads.get(&content.meta.id.uid);
    if let Some(left) = upload.and_then(|upload| clock::time_until(upload.next_poll)) {
        let message = format!("the {} has been taken, and is not ready yet", content.kind.noun());
        return Err(Halt::blocked_for(left, Reason::Uploading, message));
    }
    classes_are_listed(view, content.kind)?;
    let chosen = match &content.source {
        Source::Invalid => return Err(Halt::Idle),
        _ if content.is_member => Ok(plan_member(view, content)?),
        Source::Existing(target) => look_up_secret(view, content)
            .map(|secret| look_up(content.target().unwrap_or_else(|| target.clone()), secret)),
        Source::Volumes(volumes) => plan_dynamic(view, content, volumes),
    };
    match chosen {
        Ok(work) => view.driver_is_up().map(|()| work),
        Err(problem) if status::shows_error(content, &problem) => Err(problem.into()),
        Err(problem) => Ok(Work::new(Action::Report(problem.clone()), problem.message)),
    }
}

/// A term may begin before the groups' watches have.
fn classes_are_listed(view: &View, kind: ContentKind) -> Result<(), Halt> {
    if kind == ContentKind::Group && view.coverage(Kind::GroupClass) == Coverage::Filling {
        return Err(Halt::blocked(Reason::UpdatingCluster, "the group classes are being listed"));
    }
    Ok(())
}

fn plan_dynamic(
    view: &View,
    content: &Content,
    volumes: &[SmolStr],
) -> Result<Work<Action>, Problem> {
    let class = class_for_create(view, content);
    // Without the class, or if the name does not find the snapshot again, its handle still may.
    if let Some(target) = content.target()
        && (class.is_err() || !content.others.is_empty())
        && can_look_up(content.kind, view.settings)
    {
        let secret = look_up_secret(view, content).ok().flatten();
        return Ok(look_up(target, secret.or_else(|| content.secret.clone())));
    }
    let request = request(view, content, volumes, Some(class?));
    let intent = ("create", &request, &content.secret);
    Ok(aiming_at(intent).map(|()| Action::Create(request)))
}

/// The snapshot controller writes a member's status. Only its readiness is left to find out.
fn plan_member(view: &View, content: &Content) -> Plan<Action> {
    let Some(target) = content.target() else {
        let message = "the snapshot controller has yet to copy the group's status";
        return Err(Halt::blocked(Reason::AwaitingGroup, message));
    };
    if let Some(group) = &content.status.group
        && !can_look_up(content.kind, view.settings)
    {
        if view.coverage(Kind::GroupContent) == Coverage::Filling
            && let Some(left) = clock::time_left(view.snapshotter().began, GROUP_LIST_TIME)
        {
            return Err(Halt::blocked_for(
                left,
                Reason::AwaitingGroup,
                "the groups are being listed",
            ));
        }
        if view.group(group).is_some_and(|group| !group.is_ready()) {
            return Err(Halt::blocked(Reason::AwaitingGroup, "its group is not ready yet"));
        }
    }
    Ok(look_up(target, content.secret.clone()))
}

fn plan_deletion(view: &View, content: &Content) -> Plan<Action> {
    if !content.deletes || content.is_member {
        return Ok(Work::new(Action::Delete(Deletion::default()), "let go"));
    }
    if let Source::Volumes(volumes) = &content.source
        && content.is_bound()
        && is_in_doubt(view.snapshotter(), content)
    {
        classes_are_listed(view, content.kind)?;
        view.driver_is_up()?;
        // A snapshot is found by its name, so a class that is gone or faulty is no obstacle.
        let request = request(view, content, volumes, class(view, content).ok().flatten());
        return Ok(aiming_at(("settle", &request)).map(|()| Action::Settle(request)));
    }
    let mut deletion = Deletion::default();
    // An import that was never looked up may be another cluster's snapshot, or part of a group.
    if content.status.handle.is_some() {
        deletion.stored = content.target();
        deletion.others = content.others.to_vec();
    }
    if !deletion.others.is_empty() {
        deletion.look_up_secret = look_up_secret(view, content).ok().flatten();
    }
    if deletion.stored.is_some() {
        view.driver_is_up()?;
    }
    Ok(aiming_at(("delete", &deletion, &content.secret)).map(|()| Action::Delete(deletion)))
}

/// For a step whose intent borrows from the step.
fn aiming_at(intent: impl Hash) -> Work<()> {
    Work::new((), intent)
}

fn look_up(target: Target, secret: Option<ObjectKey>) -> Work<Action> {
    aiming_at(("look up", &target, &secret)).map(|()| Action::LookUp(target, secret))
}

fn request(
    view: &View,
    content: &Content,
    volumes: &[SmolStr],
    class: Option<&SnapshotClass>,
) -> Request {
    let mut parameters = class.map(SnapshotClass::for_driver).unwrap_or_default();
    if view.settings.snapshotter.extra_create_metadata {
        let (stem, owner) = (content.kind.stem(), &content.owner.key);
        let names = [
            ("/name", &owner.name),
            ("/namespace", &owner.namespace),
            ("content/name", content.meta.name()),
        ];
        for (key, value) in names {
            parameters.insert(format!("{RESERVED_PREFIX}{stem}{key}"), value.to_string());
        }
    }
    let name = view.settings.snapshot_name(content.kind, &content.owner.uid);
    Request { name, volumes: volumes.into(), parameters }
}

/// The class that the content names, if it names one.
fn class<'a>(view: &View<'a>, content: &Content) -> Result<Option<&'a SnapshotClass>, Problem> {
    let Some(name) = &content.class else { return Ok(None) };
    let kind = content.kind.class_resource(view.settings).kind;
    match view.snapshot_class(content.kind, name) {
        Some(class) if class.driver == view.settings.driver => Ok(Some(class)),
        Some(class) => Err(invalid(format!("{kind} {name} has the driver {}", class.driver))),
        None => {
            Err(Problem::new(Reason::SnapshotClassMissing, format!("{kind} {name} does not exist")))
        }
    }
}

/// Makes every check that needs no call, so that a faulty content is never marked.
fn class_for_create<'a>(view: &View<'a>, content: &Content) -> Result<&'a SnapshotClass, Problem> {
    let class = class(view, content)?.ok_or_else(|| invalid("the content names no class"))?;
    class.check_keys().map_err(|fault| invalid(format!("class {}: {fault}", class.meta.name())))?;
    if !content.is_bound() {
        return Err(invalid("the content's reference to its snapshot has no UID"));
    }
    if content.secret.as_ref().is_some_and(|it| it.name.is_empty() || it.namespace.is_empty()) {
        return Err(invalid("one of the content's deletion-secret annotations is empty"));
    }
    Ok(class)
}

fn look_up_secret(view: &View, content: &Content) -> Result<Option<ObjectKey>, Problem> {
    let Some(class) = class(view, content)? else { return Ok(None) };
    let secret = class.look_up_secret(content);
    secret.map_err(|fault| invalid(format!("class {}: {fault}", class.meta.name())))
}

fn invalid(message: impl AsRef<str>) -> Problem {
    Problem::new(Reason::InvalidSnapshot, message)
}
