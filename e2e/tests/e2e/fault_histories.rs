//! Restores, and faults that never end. `make differential` plays the same histories with Go.

mod stored_formats;

use chandler_e2e::bed::Cast;
use chandler_e2e::histories;
use chandler_e2e::prelude::*;
use http::Method as Verb;

const SEED: u64 = 1;

/// Plays a history with Chandler, and demands that the work is done with nothing lost or leaked.
fn ends_right(name: &str) -> Result<()> {
    let history = histories::ALL.iter().find(|history| history.name == name);
    let history = history.context("there is no such history")?;
    let play = async |bed: &mut Bed| {
        let outcome = history.play(bed, Cast::Chandler, SEED).await?;
        ensure!(outcome.is_right(), "{outcome}");
        Ok(())
    };
    if history.needs_own_cluster {
        Bed::private(ClusterOptions::default(), play)
    } else {
        Bed::test(play)
    }
}

macro_rules! tests {
    ($($history:ident => $test:ident,)*) => {
        $(
            #[test]
            fn $test() -> Result<()> {
                ends_right(stringify!($history))
            }
        )*

        #[test]
        fn every_history_has_a_test() {
            let all = Vec::from_iter(histories::ALL.iter().map(|history| history.name));
            assert_eq!(all, [$(stringify!($history)),*]);
        }
    };
}

tests! {
    journal_copied => a_journal_restored_into_another_cluster_deletes_nothing,
    etcd_restored_after_a_move => a_claim_that_had_moved_gets_its_volume_back_after_a_restore,
    etcd_restored_in_mid_discard => a_restored_discard_spares_the_volume_that_has_its_id_now,
    one_id_for_all => claims_that_are_given_one_volume_id_get_one_pv,
    class_corrected => a_claim_binds_once_its_mistyped_class_is_corrected,
    class_replaced_over_a_volume => a_new_request_that_meets_the_old_volume_settles_that_first,
    selected_node_deleted => a_claim_whose_node_is_deleted_after_a_timeout_binds_on_another,
    selected_node_changed => a_claim_follows_its_new_node_although_the_old_request_never_settles,
    impossible_size => an_impossible_request_holds_no_room_after_a_final_error,
    predecessor_took_the_room => a_claim_is_not_refused_for_the_room_that_its_own_volume_takes,
    pod_made_again_over_its_data => a_trial_spares_the_data_that_a_claims_name_leads_to,
    pod_restored_over_its_volumes => a_pod_is_not_refused_for_the_room_that_its_own_volumes_take,
    pod_throttled_once => one_throttled_request_does_not_fail_a_trial,
    claim_made_again => a_claim_made_again_binds_to_the_volume_that_its_name_gives,
    classless_source_cloned => a_claim_with_an_empty_class_name_can_be_cloned,
    unknown_key_at_deletion => an_unknown_key_in_the_class_does_not_stop_a_deletion,
    pod_replaced_in_mid_expansion => a_pod_with_no_node_does_not_hold_up_an_expansion,
    idle_leader_killed => a_long_timeout_does_not_hold_up_work_after_a_leader_is_killed,
    go_swapped_out => a_long_timeout_does_not_hold_up_work_after_go_is_swapped_out,
    node_id_changed => a_node_id_that_is_gone_does_not_hold_up_a_detach,
    node_id_inherited => a_detach_spares_the_node_that_has_inherited_the_id,
}

/// Makes kube-apiserver answer 422 to every journal object in the bed's namespace.
async fn reject_journals(bed: &Bed) -> Result<()> {
    let group = "/apis/admissionregistration.k8s.io/v1";
    let policy = json!({"metadata": {"name": bed.namespace}, "spec": {
        "matchConstraints": {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": bed.namespace}},
            "resourceRules": [{
                "apiGroups": ["chandler.dev"],
                "apiVersions": ["*"],
                "operations": ["CREATE", "UPDATE"],
                "resources": [JOURNAL.plural],
            }],
        },
        "validations": [{"expression": "false", "reason": "Invalid"}],
    }});
    let binding = json!({
        "metadata": {"name": bed.namespace},
        "spec": {"policyName": bed.namespace, "validationActions": ["Deny"]},
    });
    for (plural, object) in
        [("validatingadmissionpolicies", policy), ("validatingadmissionpolicybindings", binding)]
    {
        bed.request(Verb::POST, &format!("{group}/{plural}"), Some(object)).await?;
    }
    let probe = JOURNAL.named("probe").with(json!({"spec": {"formatVersion": 1, "driver": "x"}}));
    let dry_run = format!("{}?dryRun=All", bed.path(JOURNAL));
    wait("the policy to take effect", async || {
        let refusal = bed.request(Verb::POST, &dry_run, Some(probe.clone())).await.err();
        Ok(refusal.as_ref().and_then(chandler_e2e::rest::status_code) == Some(422))
    })
    .await
}

#[test]
fn a_policy_that_rejects_the_journal_does_not_stop_provisioning() -> Result<()> {
    Bed::test(async |bed| {
        reject_journals(bed).await?;
        bed.add_node("n1", "a").await?;
        bed.create(bed.class("fast")).await?;
        let _driver = bed.driver().await?;
        let chandler = bed.chandler().args(["--retry-interval-max=1s"]).start().await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        let bound = tokio::time::timeout(Duration::from_secs(45), bed.bound("data"));
        bound.await.context("the claim did not bind")??;
        assert_eq!(chandler.metrics().await?.values("chandler_journal_available", &[]), [0.]);
        chandler.logged("without the journal").await
    })
}
