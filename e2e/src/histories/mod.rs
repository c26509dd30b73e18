//! Fault histories: restores, and faults that never end, each played with Chandler or with Go.
//!
//! A history sees only what a user could: objects, events and the driver's backend. It ends in an
//! [`Outcome`]. `make differential` compares Chandler's with Go's, and the end-to-end tests demand
//! that Chandler's is right.

mod attachments;
mod creates;
mod outcome;
mod pods;
mod restores;
mod stage;
mod volumes;

use anyhow::Result;
use futures::future::LocalBoxFuture;

pub use self::outcome::Outcome;
use self::stage::Stage;
pub use self::stage::{publications_without_attachment, volumes_without_pv};
use crate::bed::{Bed, Cast};
use crate::driver::{Config, Endpoint, VolumeIds};

/// A setting of the driver, and what then happens in the cluster.
pub struct History {
    /// The name of the function that plays it.
    pub name: &'static str,
    /// Whether it would disturb others on its cluster.
    pub needs_own_cluster: bool,
    driver: fn(&mut Config),
    play: for<'a> fn(&'a Stage<'a>) -> LocalBoxFuture<'a, Result<Outcome>>,
}

impl History {
    /// Plays the history in an empty bed. One seed gives both casts the same objects and faults.
    pub async fn play(&self, bed: &Bed, cast: Cast<'_>, seed: u64) -> Result<Outcome> {
        let stage = Stage::new(bed, cast, bed.driver_with(self.driver).await?, seed);
        (self.play)(&stage).await
    }
}

macro_rules! history {
    ($module:ident :: $name:ident $(, $field:ident: $value:expr)*) => {
        History {
            $($field: $value,)*
            ..History {
                name: stringify!($name),
                needs_own_cluster: false,
                driver: |_| {},
                play: |stage| Box::pin($module::$name(stage)),
            }
        }
    };
}

/// Every history.
pub const ALL: &[History] = &[
    history!(restores::journal_copied, needs_own_cluster: true, driver: second_endpoint),
    history!(restores::etcd_restored_after_a_move, needs_own_cluster: true),
    history!(restores::etcd_restored_in_mid_discard, needs_own_cluster: true, driver: folders),
    history!(creates::one_id_for_all, driver: one_id),
    history!(creates::class_corrected),
    history!(creates::class_replaced_over_a_volume),
    history!(creates::selected_node_deleted),
    history!(creates::selected_node_changed),
    history!(creates::impossible_size),
    history!(creates::predecessor_took_the_room),
    history!(pods::pod_made_again_over_its_data, driver: folders),
    history!(pods::pod_restored_over_its_volumes),
    history!(pods::pod_throttled_once),
    history!(volumes::claim_made_again, driver: folders),
    history!(volumes::classless_source_cloned),
    history!(volumes::unknown_key_at_deletion),
    history!(volumes::pod_replaced_in_mid_expansion, driver: offline_expansion),
    history!(attachments::idle_leader_killed),
    history!(attachments::go_swapped_out),
    history!(attachments::node_id_changed),
    history!(attachments::node_id_inherited),
];

fn second_endpoint(config: &mut Config) {
    config.endpoints.push(Endpoint::new(restores::SECOND_CLUSTER));
}

fn folders(config: &mut Config) {
    config.volume_ids = VolumeIds::FromClaimName;
}

fn one_id(config: &mut Config) {
    config.volume_ids = VolumeIds::Fixed;
}

fn offline_expansion(config: &mut Config) {
    config.offline_expansion = true;
}
