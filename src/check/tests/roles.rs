//! Aggregated ClusterRoles, and rights that cannot be seen.

use super::*;

const BOUND: &str = "kind: ClusterRole\nmetadata: {name: disk}\n";

/// The sample with every required right.
fn sound() -> String {
    SAMPLE.replace("watch, create]", "create, update]")
}

fn aggregate(name: &str, labels: &str, selectors: &str) -> String {
    format!(
        "---\n{{kind: ClusterRole, metadata: {{name: {name}, labels: {{{labels}}}}}, \
         aggregationRule: {{clusterRoleSelectors: [{selectors}]}}}}\n"
    )
}

/// The bound role's rules move to a role with the label `to: disk`, and `roles` are added.
fn relabelled(roles: &str) -> String {
    let source = "kind: ClusterRole\nmetadata: {name: rules, labels: {to: disk}}\n";
    sound().replace(BOUND, source) + roles
}

#[test]
fn an_aggregated_role_has_the_rules_of_the_roles_that_it_selects() {
    let (direct, inner) = ("{matchLabels: {to: disk}}", "{matchLabels: {level: inner}}");
    let expression = "{matchExpressions: [{key: to, operator: In, values: [disk, other]}]}";
    let plain = check(&sound(), "").unwrap().text;
    for roles in [
        aggregate("disk", "", direct),
        aggregate("disk", "", expression),
        aggregate("disk", "", inner) + &aggregate("middle", "level: inner", direct),
        // Each selects the other.
        aggregate("disk", "to: disk", inner) + &aggregate("middle", "level: inner", direct),
    ] {
        assert_eq!(check(&relabelled(&roles), "").unwrap().text, plain, "{roles}");
    }
}

#[test]
fn what_the_selected_roles_lack_is_missing() {
    let manifest = relabelled(&aggregate("disk", "", "{matchLabels: {to: disk}}"));
    let text = check(&manifest.replace("csinodes, storageclasses", "csinodes"), "").unwrap().text;
    assert!(text.contains("PROBLEM: it cannot list, watch storageclasses"), "{text}");
}

#[test]
fn a_right_that_an_unseen_role_may_grant_is_unknown() {
    for roles in [
        String::new(),
        aggregate("disk", "", "{matchLabels: {to: other}}"),
        aggregate("disk", "", "{matchExpressions: [{key: to, operator: Near}]}"),
    ] {
        let Outcome { text, passed } = check(&relabelled(&roles), "").unwrap();
        assert!(
            passed && !text.to_lowercase().contains("it cannot") && !text.contains("None is"),
            "{text}"
        );
        let line =
            "UNKNOWN: whether it can list, watch storageclasses.storage.k8s.io, which is required";
        assert!(
            text.contains(line) && text.contains("rules of the role disk are not here"),
            "{text}"
        );
        assert!(!text.contains("leases"), "{text}");
        assert!(text.ends_with("No problems found, but some rights are unknown.\n"), "{text}");
    }
}

#[test]
fn an_unseen_role_leaves_only_the_rights_in_its_namespace_unknown() {
    let manifest = SAMPLE.replace("kind: Role, name: disk", "kind: Role, name: elsewhere");
    let text = check(&manifest.replace("csinodes, storageclasses", "csinodes"), "").unwrap().text;
    assert!(text.contains("UNKNOWN: whether it can get, create, update leases"), "{text}");
    assert!(text.contains("PROBLEM: it cannot list, watch storageclasses"), "{text}");
}

#[test]
fn with_no_binding_every_right_is_unknown() {
    let Outcome { text, passed } = check(SAMPLE.split_once("\n---\n").unwrap().0, "").unwrap();
    assert!(passed && text.contains("UNKNOWN: the manifests bind no role"), "{text}");
}

#[test]
fn an_aggregated_roles_own_rules_count_only_once_a_cluster_has_filled_them_in() {
    let report = |uid: &str| {
        let rule = "aggregationRule: {clusterRoleSelectors: [{matchLabels: {to: disk}}]}";
        let role = format!("kind: ClusterRole\nmetadata: {{name: disk, uid: '{uid}'}}\n{rule}\n");
        check(&sound().replace(BOUND, &role), "").unwrap().text
    };
    assert!(
        report("").contains("UNKNOWN: whether it can list, watch storageclasses.storage.k8s.io")
    );
    assert_eq!(report("1234"), check(&sound(), "").unwrap().text);
}

#[test]
fn a_rule_may_name_a_subresource_of_every_resource() {
    let manifest = sound().replace("persistentvolumeclaims/status", "'*/status'");
    assert!(check(&manifest, "").unwrap().passed);
}

#[test]
fn a_review_that_an_authorizer_failed_is_unknown() {
    let cases = [
        (json!({"allowed": true, "evaluationError": "timeout"}), Verdict::Granted),
        (json!({"allowed": false}), Verdict::Missing),
        (json!({"allowed": false, "denied": true, "evaluationError": "timeout"}), Verdict::Missing),
        (json!({"allowed": false, "evaluationError": "timeout"}), Verdict::Unknown),
    ];
    for (status, verdict) in cases {
        assert_eq!(live::verdict_in(&status), verdict, "{status}");
    }
}
