//! Says why a claim is not bound, from what the cluster shows. Each step names what would have to
//! change first, and a step whose watch is denied is skipped.

use chandler_crds::{LastError, Phase, Reason, format_size};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use smol_str::SmolStr;

use super::cluster::{Claim, ClaimWarning, Class, Cluster, Pod};
use super::instances::Instances;
use super::offers::{Offers, Outlook};
use crate::cache::{Binding, SourceKind};
use crate::clients::cluster::{ObjectKey, Resource, Uid};

/// How many of a claim's pods, and of a pod's claims, are looked at.
pub const MAX_PODS: usize = 10;
const MAX_CLAIMS: usize = 32;
/// The provisioner of a class whose volumes are all made by hand.
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";

pub struct Facts<'a> {
    pub cluster: &'a Cluster,
    pub offers: &'a Offers,
    pub instances: &'a Instances,
}

#[derive(Debug)]
pub struct Explanation {
    pub phase: Phase,
    pub reason: Reason,
    /// Whole sentences, without the reason's advice.
    pub message: String,
    pub last_error: Option<LastError>,
}

impl Explanation {
    fn new(phase: Phase, reason: Reason, message: impl Into<String>) -> Self {
        Self { phase, reason, message: message.into(), last_error: None }
    }

    fn blocked(reason: Reason, message: impl Into<String>) -> Self {
        Self::new(Phase::Blocked, reason, message)
    }

    fn waiting(reason: Reason, message: impl Into<String>) -> Self {
        Self::new(Phase::WaitingForConsumer, reason, message)
    }

    fn binding(volume: &str) -> Self {
        let message = format!("PersistentVolume {volume} is there for the claim.");
        Self::new(Phase::Provisioned, Reason::AwaitingBinder, message)
    }

    pub fn not_served(message: String) -> Self {
        Self::blocked(Reason::NotServed, message)
    }
}

impl<'a> Facts<'a> {
    /// The Pending pods that use a claim.
    pub fn pods_in(
        cluster: &'a Cluster,
        claim: &ObjectKey,
    ) -> impl Iterator<Item = (&'a SmolStr, &'a Pod)> + use<'a> {
        let (names, namespace) =
            (cluster.indexes.pods_by_claim.get(claim), claim.namespace.clone());
        names.take(MAX_PODS).filter_map(move |name| {
            Some((name, cluster.pods.get(&ObjectKey::new(namespace.clone(), name.clone()))?))
        })
    }

    /// The claims that are looked at together. A pod with very many has none such.
    pub fn claims_of(pod: &Pod) -> &[ObjectKey] {
        if pod.claims.len() <= MAX_CLAIMS { &pod.claims } else { &[] }
    }

    /// Whether the hub knows better than an instance that gives this reason.
    pub fn outranks(&self, claim: &Claim, reported: Reason) -> bool {
        let ignores_volumes = matches!(reported, Reason::ClassMissing | Reason::NotHandedOver);
        claim.volume.is_some() || (ignores_volumes && self.cluster.matching_volume(claim).is_some())
    }

    pub fn explain(&self, key: &ObjectKey, claim: &Claim) -> Explanation {
        if let Some(explanation) = self.chosen_volume(key, claim) {
            return explanation;
        }
        let name = claim.class.clone().unwrap_or_default();
        let (class, matching) =
            (self.cluster.classes.named(&name), self.cluster.matching_volume(claim));
        let is_unplaced = claim.selected_node.is_none()
            && class.is_some_and(|class| class.binding == Binding::WaitForFirstConsumer);
        match (class, matching) {
            (_, Some(_)) if is_unplaced => self.consumer(key, claim),
            (_, Some(volume)) if claim.selected_node.is_none() => Explanation::binding(volume),
            (None, _) => self.classless(claim),
            (Some(class), _) if class.provisioner == NO_PROVISIONER => {
                self.no_match(claim, &format!("Class {name} makes no volumes"))
            }
            (Some(class), _) => {
                let driver = self.cluster.driver_of(claim).unwrap_or(&class.provisioner);
                let warning = self.latest_warning(key, claim, class.is_in_tree());
                if warning.is_none() && self.is_not_installed(driver) {
                    let message = format!(
                        "Class {name} names the provisioner {driver}, which has no CSIDriver object, is on no node and does not report."
                    );
                    return Explanation::blocked(Reason::DriverNotInstalled, message);
                }
                if is_unplaced {
                    return with_last_error(self.consumer(key, claim), warning);
                }
                self.handed_over(claim, driver, warning)
            }
        }
    }

    /// For a claim that names a PV, or that a PV names.
    fn chosen_volume(&self, key: &ObjectKey, claim: &Claim) -> Option<Explanation> {
        let Some(name) = &claim.volume else {
            let mut reserved = self.cluster.indexes.volumes_by_claim.get(key);
            return reserved
                .find(|name| self.is_bindable(name, key, claim))
                .map(|name| Explanation::binding(name));
        };
        if claim.is_nearly_bound || self.is_bindable(name, key, claim) {
            return Some(Explanation::binding(name));
        }
        let fault = match self.cluster.unbound_volume(name) {
            Some(_) => "is reserved for another claim, or differs from it in class, size or mode",
            None if self.cluster.knows(Resource::VOLUMES) => "does not exist, or is not Available",
            None => "is not bound to it",
        };
        let message = format!("The claim names PersistentVolume {name}, which {fault}.");
        Some(Explanation::blocked(Reason::NoMatchingVolume, message))
    }

    fn is_bindable(&self, name: &SmolStr, key: &ObjectKey, claim: &Claim) -> bool {
        let Some(volume) = self.cluster.unbound_volume(name) else { return false };
        let is_large_enough = claim.request.is_some_and(|request| request <= volume.size);
        match &volume.reserved_for {
            Some(owner) => {
                let is_for_claim = owner.uid == claim.uid || owner.uid == Uid::default();
                owner.key == *key
                    && is_for_claim
                    && is_large_enough
                    && volume.volume_mode == claim.volume_mode
            }
            None => {
                let class = claim.class.as_deref().unwrap_or_default();
                volume.class == class && is_large_enough && volume.suits(claim)
            }
        }
    }

    fn classless(&self, claim: &Claim) -> Explanation {
        if claim.class.as_deref() == Some("") {
            return self.no_match(claim, "The claim asks for no class");
        }
        if !self.cluster.knows(Resource::CLASSES) {
            return Explanation::not_served("This API cannot read the StorageClasses.".to_owned());
        }
        if let Some(name) = &claim.class {
            return Explanation::blocked(
                Reason::ClassMissing,
                format!("Class {name} does not exist."),
            );
        }
        match self.cluster.classes.iter().find(|(_, class)| class.is_default) {
            Some(_) => Explanation::blocked(
                Reason::NotHandedOver,
                "The claim has yet to be given the default class.",
            ),
            None => Explanation::blocked(Reason::NoClass, Reason::NoClass.meaning()),
        }
    }

    fn no_match(&self, claim: &Claim, why: &str) -> Explanation {
        let size = claim.request.map_or_else(|| "its size".to_owned(), format_size);
        let message = if self.cluster.knows(Resource::VOLUMES) {
            format!(
                "{why}, and no Available PersistentVolume has {size} with the claim's class, modes and selector."
            )
        } else {
            format!("{why}, and this API cannot read the PersistentVolumes.")
        };
        Explanation::blocked(Reason::NoMatchingVolume, message)
    }

    /// A provisioner with a slash in its name is no CSI driver, and leaves no trace of itself.
    fn is_not_installed(&self, driver: &SmolStr) -> bool {
        !driver.contains('/')
            && [Resource::CSI_DRIVERS, Resource::CSI_NODES]
                .into_iter()
                .all(|it| self.cluster.knows(it))
            && !self.cluster.has_driver(driver)
            && self.instances.of_driver(driver).next().is_none()
    }

    /// For a WaitForFirstConsumer claim that has no node.
    fn consumer(&self, key: &ObjectKey, claim: &Claim) -> Explanation {
        let mut first_obstacle = None;
        for (name, pod) in Self::pods_in(self.cluster, key) {
            let obstacle = if let Some(node) = &pod.node {
                let message = format!(
                    "Pod {name} has spec.nodeName {node}, so it never meets the scheduler."
                );
                Some((Reason::PodBypassesScheduler, message))
            } else {
                let claims = [key].into_iter().chain(Self::claims_of(pod));
                let mut claims =
                    claims.filter_map(|key| Some((key, self.cluster.claims.get(key)?)));
                claims.find_map(|(key, claim)| {
                    let (reason, lack) = self.lack_of_room(claim)?;
                    Some((reason, format!("For pod {name}, claim {} {lack}.", key.name)))
                })
            };
            // One pod that can be placed is enough to get the claim its node.
            let Some(obstacle) = obstacle else {
                let message = format!("Pod {name} uses the claim and has no node yet.");
                return Explanation::waiting(Reason::AwaitingScheduler, message);
            };
            first_obstacle.get_or_insert(obstacle);
        }
        let (reason, message) = match first_obstacle {
            Some(obstacle) => obstacle,
            None if self.cluster.knows(Resource::PODS) => {
                (Reason::NoPod, Reason::NoPod.meaning().to_owned())
            }
            None => match self.lack_of_room(claim) {
                Some((reason, lack)) => (reason, format!("The claim {lack}.")),
                None => (Reason::AwaitingScheduler, Reason::AwaitingScheduler.meaning().to_owned()),
            },
        };
        Explanation::waiting(reason, message)
    }

    /// A clause that follows "the claim", if no segment can take it.
    fn lack_of_room(&self, claim: &Claim) -> Option<(Reason, String)> {
        let (name, request) = (claim.class.as_ref()?, claim.request?);
        if claim.selected_node.is_some() || claim.volume.is_some() {
            return None;
        }
        let lack = match self.offers.outlook(name) {
            Outlook::Largest(largest) if largest < request => {
                let (size, largest) = (format_size(request), format_size(largest));
                let lack = format!(
                    "needs {size} of class {name}, and the most that fits in any segment is {largest}"
                );
                (Reason::NoCapacity, lack)
            }
            Outlook::Untracked
                if self.needs_capacity_objects(self.cluster.classes.named(name)?) =>
            {
                let lack = format!(
                    "has class {name}, for which the scheduler finds no CSIStorageCapacity object"
                );
                (Reason::CapacityUnknown, lack)
            }
            _ => return None,
        };
        self.cluster.matching_volume(claim).is_none().then_some(lack)
    }

    fn needs_capacity_objects(&self, class: &Class) -> bool {
        let driver = self.cluster.csi_drivers.named(&class.provisioner);
        class.binding == Binding::WaitForFirstConsumer
            && self.cluster.knows(Resource::CAPACITIES)
            && driver.is_some_and(|driver| driver.has_capacity)
    }

    /// For a claim that waits for nothing but its provisioner.
    fn handed_over(
        &self,
        claim: &Claim,
        driver: &SmolStr,
        warning: Option<&ClaimWarning>,
    ) -> Explanation {
        let node = claim.selected_node.as_ref();
        if let Some((id, instance)) = self.instances.provisioner(driver, node) {
            return match instance.silent_from {
                Some(_) => Explanation::blocked(
                    Reason::ControllerSilent,
                    format!("The instance of {id} no longer reports."),
                ),
                None => Explanation::blocked(
                    Reason::AwaitingReport,
                    format!("The instance of {id} serves the claim."),
                ),
            };
        }
        if let Some(source) = &claim.source
            && let SourceKind::Other { .. } = SourceKind::new(
                source.api_group.as_deref().unwrap_or_default().into(),
                source.kind.as_str().into(),
            )
        {
            let message =
                format!("The volume is left to the populator of {} {}.", source.kind, source.name);
            return with_last_error(
                Explanation::blocked(Reason::AwaitingPopulator, message),
                warning,
            );
        }
        let is_per_node = self.instances.of_driver(driver).any(|(id, _)| id.node.is_some());
        let explanation = match (self.lack_of_room(claim), warning, node) {
            (_, Some(warning), _) if !is_per_node || node.is_some() => {
                let said = warning.message.trim_end_matches('.');
                let message =
                    format!("The latest warning on the claim is {}: {said}.", warning.reason);
                Explanation::new(Phase::Backoff, Reason::ProvisionerError, message)
            }
            (Some((reason, lack)), ..) => {
                Explanation::blocked(reason, format!("The claim {lack}."))
            }
            (None, _, None) if is_per_node => Explanation::blocked(
                Reason::AwaitingNode,
                format!("No node's instance of {driver} has taken the claim yet."),
            ),
            (None, _, Some(node)) if is_per_node => Explanation::not_served(format!(
                "No instance of {driver} reports from the claim's node, {node}."
            )),
            _ => Explanation::not_served(format!(
                "No Chandler instance reports that it provisions for {driver}, and no warning on the claim is known."
            )),
        };
        with_last_error(explanation, warning)
    }

    /// The binder's own warnings, such as that of a missing class, outlast their causes.
    fn latest_warning(
        &self,
        key: &ObjectKey,
        claim: &Claim,
        is_in_tree: bool,
    ) -> Option<&'a ClaimWarning> {
        let events = self.cluster.indexes.warnings_by_claim.get(key);
        let warnings = events.filter_map(|event| self.cluster.warnings.get(event));
        let current = warnings.filter(|warning| {
            warning.claim.uid == claim.uid && (is_in_tree || !warning.is_binders)
        });
        current.max_by_key(|warning| warning.time)
    }
}

fn with_last_error(explanation: Explanation, warning: Option<&ClaimWarning>) -> Explanation {
    let last_error = warning.map(|warning| LastError {
        code: warning.reason.clone(),
        message: warning.message.clone(),
        time: Time(warning.time),
    });
    Explanation { last_error, ..explanation }
}
