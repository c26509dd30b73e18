//! Decides what a claim needs next.

use std::hash::Hash;
use std::sync::Arc;

use chandler_crds::{Phase, Reason};
use smol_str::SmolStr;

use super::give_up::Wanted;
use super::{Draft, Standing, Step, consumer, contest, topology, trial};
use crate::base::in_tree::InTreePlugin;
use crate::cache::capability::csi_mode;
use crate::cache::in_tree::Untranslatable;
use crate::cache::settings::Settings;
use crate::cache::{Binding, Claim, Class, Owner, SourceKind};
use crate::clients::cluster::ObjectId;
use crate::engine::events::EventReason;
use crate::engine::{Halt, Plan, View, Work};
use crate::model::journal::{Entry, EntryId, TrackedEntry};
use crate::model::queue::{Problem, Topic};
use crate::parts::provisioner::journal;

pub fn plan(view: &View, id: &ObjectId) -> Plan<Step> {
    let claim = view.claim(&id.key).filter(|claim| claim.meta.id == *id);
    // The row names the waiting pods.
    view.depend_on(Topic::Pods(id.key.clone()));
    let work = match view.open_entry(&id.uid) {
        Some((entry, tracked)) => resume(view, claim, entry, tracked)?,
        None => begin(view, claim.filter(|claim| claim.volume.is_none()).ok_or(Halt::Idle)?)?,
    };
    let class = match &work.step {
        // Cleanups form a flow of their own, so that a class's old requests cannot take its workers.
        Step::Resume(_, _, Wanted::Nothing) => None,
        Step::Resume(_, entry, _) => Some(entry.volume.storage_class_name.clone()),
        _ => claim.and_then(|claim| claim.class.clone()),
    };
    Ok(work.in_flow(class.as_ref(), Some(&id.key.namespace)))
}

fn resume(
    view: &View,
    claim: Option<&Arc<Claim>>,
    id: &EntryId,
    tracked: &TrackedEntry,
) -> Plan<Step> {
    if journal::is_abandoned(view, id) {
        return Ok(Work::new(Step::Abandon(id.clone()), "abandon"));
    }
    let step = |wanted| Step::Resume(id.clone(), tracked.entry.clone(), wanted);
    if view.volume(&id.volume).is_some() {
        return Ok(Work::new(step(Wanted::Nothing), "close"));
    }
    // Not cut short like the other waits after a takeover, since this call could lose data.
    if tracked.origin.is_inherited()
        && let Some(left) = view.journal(&id.volume).late_delete(id)
    {
        let message = "the previous leader may have left a DeleteVolume call running";
        return Err(Halt::blocked_for(left, Reason::AwaitingTakeover, message));
    }
    trial::before_pv(view, &tracked.entry.claim.uid)?;
    view.driver_is_up()?;
    Ok(match claim.filter(|claim| Standing::of(Some(claim), &tracked.entry) != Standing::Gone) {
        Some(claim) => Work::new(step(wanted(view, claim, &tracked.entry)), intent(view, claim)),
        None => Work::new(step(Wanted::Nothing), "clean up"),
    })
}

/// What a claim with an open entry would ask for if it had none.
fn wanted(view: &View, claim: &Arc<Claim>, entry: &Entry) -> Wanted {
    if claim.selected_node != entry.selected_node {
        return Wanted::AnotherNode;
    }
    match first_step(view, claim).map(|work| work.step) {
        Ok(Step::Create(draft)) => Wanted::Request(Box::new(draft)),
        Ok(Step::HandBack { at_once: true, .. }) => Wanted::NodeIsGone,
        Ok(Step::HandBack { .. }) => Wanted::AnotherNodeUnlessItRecovers,
        _ => Wanted::Unknown,
    }
}

fn begin(view: &View, claim: &Arc<Claim>) -> Plan<Step> {
    let work = first_step(view, claim)?;
    if matches!(work.step, Step::Create(_)) {
        trial::before_request(view, &claim.meta.id.uid)?;
        view.journal_is_clear_of(&view.settings.volume_name(&claim.meta.id.uid))?;
        view.driver_is_up()?;
    }
    Ok(work)
}

fn first_step(view: &View, claim: &Arc<Claim>) -> Plan<Step> {
    // A per-node instance keeps such a claim only to admit it with the others of its pod.
    let is_untouched = claim.provisioner.is_none() && claim.selected_node.is_none();
    if view.settings.node.is_some() && is_untouched && claim.source.is_none() {
        return Err(Halt::Idle);
    }
    let class = our_class(view, claim)?;
    let volume_name = view.settings.volume_name(&claim.meta.id.uid);
    no_volume_yet(view, claim, &volume_name)?;
    if class.binding == Binding::WaitForFirstConsumer && claim.selected_node.is_none() {
        return Err(consumer::explain(view, claim, class));
    }
    if claim.provisioner != Some(Owner::Us) {
        return Err(Halt::blocked(
            Reason::NotHandedOver,
            "the claim does not name this driver as its provisioner yet",
        ));
    }
    let local = view.settings.node.as_ref();
    if local
        .zip(claim.selected_node.as_ref())
        .is_some_and(|(local, selected)| local.name != *selected)
    {
        return Err(Halt::Idle);
    }
    if let Some(source) =
        claim.source.as_ref().filter(|source| matches!(source.kind, SourceKind::Other { .. }))
    {
        let problem = Problem::new(
            Reason::AwaitingPopulator,
            format!("the volume is left to the populator of {source}"),
        );
        return Err(Halt::announced(problem, |message| {
            EventReason::Provisioning.on_claim(&claim.meta.id, message)
        }));
    }
    let mut draft = draft(view, claim, class).map_err(|problem| refuse(claim, problem))?;
    if let Some(local) = local
        && claim.selected_node.is_none()
    {
        return contest::plan(view, local, draft);
    }
    draft.topology = match topology::requirement(
        view,
        claim.meta.name(),
        claim.selected_node.as_ref(),
        &draft.class.allowed,
    ) {
        Ok(topology) => topology,
        Err(problem) => {
            let node =
                claim.selected_node.as_ref().ok_or_else(|| refuse(claim, problem.clone()))?;
            let at_once = local.is_none() && !view.has_csi_node(node);
            return Ok(Work::new(
                Step::HandBack { claim: claim.clone(), problem, at_once },
                ("hand back", node),
            ));
        }
    };
    Ok(Work::new(Step::Create(draft), intent(view, claim)))
}

/// Blocks on a fault that no retry can fix, and tells the claim.
fn refuse(claim: &Claim, problem: Problem) -> Halt {
    Halt::announced(problem, |message| {
        EventReason::ProvisioningFailed.on_claim(&claim.meta.id, message)
    })
}

fn our_class<'a>(view: &View<'a>, claim: &Claim) -> Result<&'a Arc<Class>, Halt> {
    let name = claim.class.as_ref().ok_or(Halt::Idle)?;
    match view.class(name) {
        Some(class)
            if class.owner == Owner::InTree && view.settings.config.ignore_in_tree_volumes =>
        {
            let message = format!("class {name} {}", Untranslatable::Ignored);
            Err(refuse(claim, Problem::new(Reason::InTreeVolume, message)))
        }
        Some(class) if class.owner != Owner::Other => Ok(class),
        None if claim.provisioner != Some(Owner::Other) => {
            Err(Halt::blocked(Reason::ClassMissing, format!("class {name} does not exist")))
        }
        _ => Err(Halt::Idle),
    }
}

fn no_volume_yet(view: &View, claim: &Claim, name: &SmolStr) -> Result<(), Halt> {
    let Some(volume) = view.volume(name) else { return Ok(()) };
    if volume.is_claimed_by(&claim.meta.id) {
        return Err(Halt::wait(
            Phase::Provisioned,
            Problem::new(Reason::AwaitingBinder, format!("volume {name} exists")),
        ));
    }
    Err(refuse(
        claim,
        Problem::new(
            Reason::InvalidClaim,
            format!("a PersistentVolume named {name} exists, and is not this claim's"),
        ),
    ))
}

/// Checks everything that needs no live read.
fn draft(view: &View, claim: &Arc<Claim>, class: &Class) -> Result<Draft, Problem> {
    let (settings, class_name) = (view.settings, class.meta.name());
    let invalid = |message: &str| Problem::new(Reason::InvalidClaim, message);
    let needs = |has: bool, what: &str| {
        has.then_some(()).ok_or_else(|| Problem::new(Reason::Unsupported, what))
    };
    let spec = class.spec.as_ref().map_err(|fault| {
        Problem::new(Reason::InvalidClass, format!("class {class_name}: {fault}"))
    })?;
    if spec.is_in_tree {
        suits_in_tree_class(settings, claim)?;
    }
    if claim.has_selector {
        return Err(invalid(
            "spec.selector is set, and only an existing volume can match a selector",
        ));
    }
    let bytes = claim
        .request
        .map_err(|error| invalid(&format!("spec.resources.requests.storage {error}")))?;
    let access_modes =
        claim.access_modes.iter().map(|&mode| csi_mode(mode, settings.capabilities).map(i32::from));
    let access_modes = access_modes.collect::<Result<_, _>>().map_err(invalid)?;
    if claim.source_has_namespace && !settings.config.gates.cross_namespace_sources {
        return Err(invalid(
            "spec.dataSourceRef.namespace needs the feature gate CrossNamespaceVolumeDataSource",
        ));
    }
    match claim.source.as_ref().map(|source| &source.kind) {
        Some(SourceKind::Claim) => {
            needs(settings.capabilities.clone, "the driver cannot clone: it lacks CLONE_VOLUME")?
        }
        Some(SourceKind::Snapshot) => needs(
            settings.capabilities.snapshot,
            "the driver cannot restore: it lacks CREATE_DELETE_SNAPSHOT",
        )?,
        _ => {}
    }
    if claim.changes().wanted_attributes.is_some() && settings.attributes_classes.is_some() {
        needs(
            settings.capabilities.modify,
            "spec.volumeAttributesClassName is set, and the driver lacks MODIFY_VOLUME",
        )?;
    }
    Ok(Draft {
        claim: claim.clone(),
        class_name: class_name.clone(),
        class: spec.clone(),
        bytes,
        access_modes,
        topology: None,
    })
}

/// The Go provisioner fails these claims too, the first of them only after it has made the volume.
fn suits_in_tree_class(settings: &Settings, claim: &Claim) -> Result<(), Problem> {
    let lacking =
        if claim.changes().wanted_attributes.is_some() && settings.attributes_classes.is_some() {
            "a VolumeAttributesClass"
        } else if claim.source.is_some() && settings.in_tree != Some(InTreePlugin::Portworx) {
            "a data source"
        } else {
            return Ok(());
        };
    let message = format!("a claim of an in-tree class cannot have {lacking}");
    Err(Problem::new(Reason::InTreeVolume, message))
}

/// Everything whose change could turn a failed attempt into a good one. Sources and attributes
/// classes are read live, so for them this is the only thing that ends a back-off early.
fn intent(view: &View, claim: &Claim) -> impl Hash + use<> {
    let class = claim.class.as_ref().and_then(|name| view.class(name));
    let reads_annotations = class
        .and_then(|class| class.spec.as_ref().ok())
        .is_some_and(|spec| spec.parameters.secrets.read_annotations());
    let source = claim.source.as_ref().map(|source| {
        let readiness = match source.kind {
            SourceKind::Claim => view.claim(&source.key).map(|claim| {
                (claim.meta.id.uid.clone(), claim.phase == crate::cache::ClaimPhase::Bound)
            }),
            _ => view.snapshot(&source.key).map(|snapshot| {
                (snapshot.meta.id.uid.clone(), snapshot.is_ready && snapshot.content.is_some())
            }),
        };
        let is_foreign = source.key.namespace != claim.meta.key().namespace;
        let grants: Vec<_> = is_foreign
            .then(|| view.grants(&source.key.namespace))
            .into_iter()
            .flatten()
            .map(|grant| grant.meta.version.clone())
            .collect();
        (readiness, grants)
    });
    let attributes = claim.changes().wanted_attributes.as_ref().map(|name| {
        (name.clone(), view.attributes_class(name).map(|class| class.meta.id.uid.clone()))
    });
    (
        class.map(|class| class.meta.id.uid.clone()),
        claim.selected_node.clone(),
        reads_annotations.then(|| claim.meta.version.clone()),
        source,
        attributes,
    )
}
