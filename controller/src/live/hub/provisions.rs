//! Gives each unbound claim one Provision: that of the instance that serves it, or else the hub's.

use std::collections::BTreeSet;

use chandler_crds::{
    DRIVER_LABEL, Live, OperationStatus, Portable, Provision, ProvisionSpec, ProvisionStatus,
    SOURCE_ANNOTATION, quantity,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use smol_str::SmolStr;

use super::ApiScope;
use super::cluster::Claim;
use super::explain::{Explanation, Facts, MAX_PODS};
use super::instances::{Edit, Instance, InstanceId};
use super::merger::{Merger, mark_operation_silent};
use crate::base::clock;
use crate::clients::cluster::{ObjectKey, Resource};
use crate::live::kind::Row;
use crate::live::report::HeldRow;
use crate::model::row_metadata::metadata;

/// The claims whose rows may be out of date.
#[derive(Default)]
pub struct Outdated {
    claims: BTreeSet<ObjectKey>,
    /// These stand for many claims, so they are looked at only once a second.
    classes: BTreeSet<SmolStr>,
    is_everything: bool,
}

impl Outdated {
    pub fn claim(&mut self, key: &ObjectKey) {
        self.claims.insert(key.clone());
    }

    pub fn class(&mut self, name: &SmolStr) {
        self.classes.insert(name.clone());
    }

    pub fn everything(&mut self) {
        self.is_everything = true;
    }

    pub fn has_claims(&self) -> bool {
        !self.claims.is_empty()
    }
}

/// The UID that an instance of `driver` gives to the claim's row.
pub fn provision_uid(driver: &str, claim: &Claim) -> Option<String> {
    provision_metadata(driver, claim).uid
}

fn provision_metadata(driver: &str, claim: &Claim) -> ObjectMeta {
    metadata(driver, &["provision", &claim.uid.to_string()], claim.created)
}

impl Instance {
    fn provision(&self, id: &InstanceId, key: &ObjectKey) -> Option<Provision> {
        let HeldRow { json, figure } = self.provisions.get(key)?;
        let mut row: Provision = serde_json::from_slice(&json.unpack()).ok()?;
        row.set_figure(figure);
        if self.silent_from.is_some() {
            mark_operation_silent(&mut row.status.operation, id, self.since);
        }
        Some(row)
    }
}

impl Merger {
    /// Returns whether the claim's row is to be chosen again.
    pub fn edit_provision(&mut self, instance: &mut Instance, key: &ObjectKey, edit: Edit) -> bool {
        match edit {
            Edit::Put(Row::Provision(row), figure, json) => {
                let pack = || self.packer.pack(&serde_json::to_vec(&row).unwrap_or_default());
                let held = HeldRow { json: json.unwrap_or_else(pack), figure };
                instance.provisions.insert(key.clone(), held.clone());
                // One driver's API has no other row to choose.
                if self.scope == ApiScope::Driver {
                    self.stores.provisions.put_packed(*row, held.json, held.figure);
                    return false;
                }
            }
            Edit::Move(figure) => {
                if let Some(held) = instance.provisions.get_mut(key) {
                    held.figure = figure;
                }
            }
            Edit::Put(..) | Edit::Remove => drop(instance.provisions.remove(key)),
        }
        true
    }

    /// Notes a claim, and those whose pods it may hold up.
    pub fn outdate_with_neighbours(&mut self, key: &ObjectKey) {
        self.outdated.claim(key);
        for (_, pod) in Facts::pods_in(&self.cluster, key) {
            Facts::claims_of(pod).iter().for_each(|other| self.outdated.claim(other));
        }
    }

    /// Turns the outdated classes into their claims.
    pub fn expand_outdated(&mut self) {
        let classes = std::mem::take(&mut self.outdated.classes);
        if std::mem::take(&mut self.outdated.is_everything) {
            return self
                .outdated
                .claims
                .extend(self.cluster.claims.iter().map(|(key, _)| key.clone()));
        }
        for class in classes {
            let claims: Vec<_> =
                self.cluster.indexes.claims_by_class.get(&class).cloned().collect();
            claims.iter().for_each(|claim| self.outdate_with_neighbours(claim));
        }
    }

    /// Brings up to `limit` rows up to date.
    pub fn refresh_outdated(&mut self, limit: usize) {
        for _ in 0..limit {
            let Some(key) = self.outdated.claims.pop_first() else { break };
            self.refresh_claim(&key, None);
        }
    }

    /// `reporter` has just said something of the claim.
    pub fn refresh_claim(&mut self, key: &ObjectKey, reporter: Option<&InstanceId>) {
        match self.choose(key, reporter) {
            Some(row) => self.stores.provisions.put(row),
            None => self.stores.provisions.remove(Some(&key.namespace), &key.name),
        }
    }

    fn choose(&self, key: &ObjectKey, reporter: Option<&InstanceId>) -> Option<Provision> {
        let claim = self.cluster.claims.get(key);
        if self.scope == ApiScope::Driver {
            let own = self.instances.iter().find_map(|(id, own)| own.provision(id, key));
            return own.or_else(|| self.unserved(key, claim?));
        }
        let Some(claim) = claim else {
            // With no claims to compare with, a reporter is taken at its word.
            let reporter = reporter.filter(|_| !self.cluster.knows(Resource::CLAIMS))?;
            return self.instances.get(reporter)?.provision(reporter, key);
        };
        let driver = self.cluster.driver_of(claim);
        let serving = driver
            .and_then(|driver| self.instances.provisioner(driver, claim.selected_node.as_ref()));
        let reported = serving.and_then(|(id, instance)| {
            instance
                .provision(id, key)
                .filter(|row| row.metadata.uid == provision_uid(&id.driver, claim))
        });
        let facts =
            Facts { cluster: &self.cluster, offers: &self.offers, instances: &self.instances };
        // An instance does not look for PVs that exist already.
        let reported = reported.filter(|row| !facts.outranks(claim, row.status.operation.reason));
        Some(reported.unwrap_or_else(|| self.own_row(key, claim, facts.explain(key, claim))))
    }

    /// The row of a claim of this process's driver, while it leads no provisioner. Until the driver
    /// has told its name, any claim may be one.
    fn unserved(&self, key: &ObjectKey, claim: &Claim) -> Option<Provision> {
        let why = self.own_absence.as_ref()?;
        let is_anothers = match (&self.own_driver, self.cluster.driver_of(claim)) {
            (Some(own), Some(driver)) => own != driver,
            (_, None) => claim.class.as_ref().is_none_or(SmolStr::is_empty),
            (None, Some(_)) => false,
        };
        let explanation = Explanation::not_served(format!(
            "This API's instance does not serve the claim: {why}."
        ));
        (!is_anothers && claim.volume.is_none()).then(|| self.own_row(key, claim, explanation))
    }

    fn own_row(&self, key: &ObjectKey, claim: &Claim, explanation: Explanation) -> Provision {
        let Explanation { phase, reason, message, last_error } = explanation;
        let driver = self.cluster.driver_of(claim).map_or("", SmolStr::as_str);
        let mut metadata = ObjectMeta {
            namespace: Some(key.namespace.to_string()),
            name: Some(key.name.to_string()),
            annotations: Some([(SOURCE_ANNOTATION.to_owned(), "cluster".to_owned())].into()),
            ..provision_metadata(driver, claim)
        };
        // Other provisioners' names, such as rancher.io/local-path, are no label values.
        if driver.is_empty() || driver.contains('/') || driver.len() > 63 {
            metadata.labels.get_or_insert_default().remove(DRIVER_LABEL);
        }
        let shown = self.stores.provisions.get(Some(&key.namespace), &key.name);
        let shown = shown.filter(|shown| {
            shown.metadata.uid == metadata.uid && shown.status.operation.phase == phase
        });
        let pods = self.cluster.indexes.pods_by_claim.get(key).take(MAX_PODS);
        Provision {
            metadata,
            spec: ProvisionSpec {
                driver: driver.to_owned(),
                storage_class_name: claim.class.as_deref().unwrap_or_default().to_owned(),
                size: claim.request.map(quantity::from_bytes),
                selected_node: claim.selected_node.as_ref().map(ToString::to_string),
                volume_name: claim.volume.as_deref().unwrap_or_default().to_owned(),
                data_source: claim.source.clone(),
            },
            status: ProvisionStatus {
                operation: OperationStatus {
                    phase,
                    reason,
                    message: format!("{message} {}", reason.advice()),
                    since: shown
                        .map_or_else(|| Time(clock::now()), |shown| shown.status.operation.since),
                    attempts: 0,
                    last_error,
                    next_retry_time: None,
                    position: Live::default(),
                },
                waiting_pods: pods.map(ToString::to_string).collect(),
            },
        }
    }
}
