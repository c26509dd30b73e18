//! kubectl cannot tell the served resources from built-in ones.

use chandler_crds::{Phase, Reason};
use chandler_e2e::prelude::*;
use chandler_e2e::process::Process;

use super::live::{Live, cells, pending, resource, table};

/// Three claims that stay Pending: `a` and `c` for want of a pod, and `b` of a class.
async fn three_claims(bed: &Bed) -> Result<Live> {
    bed.create(bed.late_class("late")).await?;
    let live = Live::start(bed, &[]).await?;
    for (name, class, size) in
        [("a", "late", "1536Gi"), ("b", "absent", "2Gi"), ("c", "late", "1Gi")]
    {
        bed.create(bed.claim(name, class, size)).await?;
    }
    pending(bed, "c", Phase::WaitingForConsumer, Reason::NoPod).await?;
    Ok(live)
}

fn background(bed: &Bed, name: &str, args: &[&str], watch_list: bool) -> Result<Process> {
    let mut command = bed.kubectl_command()?;
    command.args(args).env("KUBE_FEATURE_WatchListClient", watch_list.to_string());
    Process::spawn(command, &bed.dir.join(format!("kubectl-{name}.log")))
}

#[test]
fn get_prints_sorts_pages_and_selects() -> Result<()> {
    Bed::test(async |bed| {
        let _live = three_claims(bed).await?;
        let provisions = resource(bed, "provisions");
        let get = async |args: &[&str]| bed.kubectl([&["get", &*provisions], args].concat()).await;

        let narrow = table(bed, "provisions").await?;
        let headings = ["NAME", "PHASE", "CLASS", "SIZE", "NODE", "TRIES", "NEXT", "REASON"];
        assert_eq!(cells(&narrow, "NAME")?, headings);
        let class = bed.name("late");
        let row = ["a", "WaitingForConsumer", &class, "1.5Ti", "<none>", "0", "-", "NoPod"];
        assert_eq!(cells(&narrow, "a")?, row);
        assert_eq!(get(&["--chunk-size=1"]).await?, narrow);
        ensure!(get(&["a", "-o", "wide"]).await?.contains(Reason::NoPod.advice()));
        ensure!(get(&["-A"]).await?.starts_with("NAMESPACE"));
        let object: Value = serde_saphyr::from_str(&get(&["a", "-o", "yaml"]).await?)?;
        assert_eq!(object, bed.rows("provisions").await?[0]);
        ensure!(!object.uid().is_empty() && !object.text("/metadata/creationTimestamp").is_empty());

        let driver = format!("{}={}", chandler_crds::DRIVER_LABEL, bed.driver_name);
        let cases: [(&[&str], &str); 7] = [
            (&["--sort-by=.spec.size"], "cba"),
            (&["--selector", &driver, "--show-labels"], "abc"),
            (&["--selector", &format!("!{}", chandler_crds::DRIVER_LABEL)], ""),
            (&["--field-selector=status.phase=Blocked"], "b"),
            (&["--field-selector=status.reason=NoPod,metadata.name!=a"], "c"),
            (
                &["--field-selector", &format!("spec.storageClassName={class}"), "--chunk-size=1"],
                "ac",
            ),
            (&["--field-selector=spec.selectedNode="], "abc"),
        ];
        for (args, names) in cases {
            let listed = get(&[args, &["--no-headers"]].concat()).await?;
            let listed = listed.lines().filter_map(|line| line.split(' ').next());
            assert_eq!(listed.collect::<String>(), names, "{args:?}");
        }
        let missing = format!("{:#}", get(&["absent"]).await.err().context("it was found")?);
        ensure!(
            missing.contains(&format!("(NotFound): {provisions} \"absent\" not found")),
            missing
        );
        Ok(())
    })
}

#[test]
fn describe_gives_the_sentence_and_explain_documents_each_kind() -> Result<()> {
    Bed::test(async |bed| {
        let _live = three_claims(bed).await?;
        let described = bed.kubectl(["describe", &resource(bed, "provisions"), "b"]).await?;
        for text in [&*bed.name("absent"), "ClassMissing", Reason::ClassMissing.advice()] {
            ensure!(described.contains(text), "{text:?} is not in {described}");
        }

        let version = format!("--api-version={}/v1alpha1", bed.api_group);
        let fields = [
            ("provisions.status.reason", "No pod uses the claim yet."),
            ("provisions.metadata.labels", "<map[string]string>"),
            ("csistoragecapacities.status.reserved", "promised"),
            ("volumeoperations.spec.claim", "namespace"),
            ("storagepools.status.forecast", "windowSeconds"),
            ("topologysegments.status", "volumeBytes"),
            ("workqueues", "WorkQueue counts"),
        ];
        for (field, text) in fields {
            let explain = async || bed.kubectl(["explain", &version, field]).await;
            let explanation = eventually("the OpenAPI index", explain).await?;
            ensure!(explanation.contains(text), "{text:?} is not in {explanation}");
        }
        Ok(())
    })
}

#[test]
fn get_watch_shows_a_row_come_change_and_go() -> Result<()> {
    Bed::test(async |bed| {
        let _live = three_claims(bed).await?;
        let provisions = resource(bed, "provisions");
        let all =
            background(bed, "all", &["get", &provisions, "-w", "--output-watch-events"], false)?;
        let one = background(bed, "one", &["get", &provisions, "b", "-w"], false)?;
        let shows = async |words: [&str; 3]| {
            let matches = |line: &str| line.split_whitespace().take(3).eq(words);
            wait(&words.join(" "), async || Ok(all.log().lines().any(matches))).await
        };
        shows(["ADDED", "b", "Blocked"]).await?;
        one.logged("ClassMissing").await?;

        bed.create(bed.late_class("absent")).await?;
        shows(["MODIFIED", "b", "WaitingForConsumer"]).await?;
        one.logged("NoPod").await?;
        bed.delete(CLAIM, "b").await?;
        shows(["DELETED", "b", "WaitingForConsumer"]).await
    })
}

#[test]
fn wait_works_with_and_without_streamed_lists() -> Result<()> {
    Bed::test(async |bed| {
        let _live = Live::start(bed, &[]).await?;
        for (name, watch_list) in [("listed", false), ("streamed", true)] {
            bed.create(bed.claim(name, name, "1Gi")).await?;
            pending(bed, name, Phase::Blocked, Reason::ClassMissing).await?;
            let (row, goal) =
                (resource(bed, "provisions"), "--for=jsonpath={.status.reason}=NoPod");
            let args = ["wait", &row, name, goal, "--timeout=90s", "-v=6"];
            let kubectl = background(bed, name, &args, watch_list)?;
            kubectl.logged("watch=true").await?;

            bed.create(bed.late_class(name)).await?;
            ensure!(kubectl.exited().await?.success());
            let log = kubectl.log();
            // An informer that cannot stream falls back to a list, which asks for a page.
            let (streamed, listed) = (
                log.contains("sendInitialEvents=true"),
                log.contains("limit=500&resourceVersion=0"),
            );
            // An older kubectl may ignore the feature; it must still not try one and then the other.
            let must_stream = watch_list && (streamed || bed.cluster.minor() >= 34);
            assert_eq!((streamed, listed), (must_stream, !must_stream), "{log}");
        }
        Ok(())
    })
}

#[test]
fn the_view_role_of_a_namespace_sees_its_provisions_and_nothing_else() -> Result<()> {
    Bed::test(async |bed| {
        bed.create(bed.class("fast")).await?;
        bed.add_node("n1", "a").await?;
        let live = Live::start(bed, &["--worker-threads=1"]).await?;
        live.driver.inject(Fault::on(Method::CreateVolume).hang()).await?;
        let other = bed.add_namespace("confidential").await?;
        bed.in_namespace(&other).create(bed.claim("merger", "fast", "1Gi")).await?;
        pending(bed, "merger", Phase::Provisioning, Reason::CallingDriver).await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        pending(bed, "data", Phase::Queued, Reason::AwaitingWorker).await?;

        bed.create(shipped_view_role(bed)?).await?;
        bed.create(ROLE_BINDING.named("viewer").with(json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"},
            "subjects": [{"kind": "User", "name": "viewer"}],
        })))
        .await?;
        let viewer = async |args: &[&str]| bed.kubectl([args, &["--as=viewer"]].concat()).await;
        let provisions = resource(bed, "provisions");
        let seen =
            eventually("the role", async || viewer(&["get", &provisions, "-o", "yaml"]).await)
                .await?;
        ensure!(
            seen.contains("name: data") && !seen.contains("merger") && !seen.contains(&other),
            seen
        );
        assert_eq!(viewer(&["auth", "can-i", "watch", &provisions]).await?.trim(), "yes");
        ensure!(viewer(&["auth", "can-i", "list", &provisions, "-A"]).await.is_err());

        let cluster_wide =
            ["csistoragecapacities", "volumeoperations", "topologysegments", "workqueues"];
        let cluster_wide = cluster_wide.map(|plural| [resource(bed, plural), "-A".to_owned()]);
        let elsewhere = [format!("--namespace={other}"), "-A".to_owned()]
            .map(|flag| [provisions.clone(), flag]);
        for [resource, flag] in cluster_wide.iter().chain(&elsewhere) {
            let refusal = viewer(&["get", resource, flag]).await.err().context("it was allowed")?;
            ensure!(format!("{refusal:#}").contains("(Forbidden)"), "{refusal:#}");
        }
        Ok(())
    })
}

/// The role that an install adds to `view`, for this bed's group.
fn shipped_view_role(bed: &Bed) -> Result<Value> {
    let manifests =
        include_str!("../../../../deploy/kustomize/rbac.yaml").replace("GROUP", &bed.api_group);
    let label = "rbac.authorization.k8s.io/aggregate-to-view";
    let mut roles = serde_saphyr::from_multiple::<Value>(&manifests)?.into_iter();
    let role = roles.find(|role| role["metadata"]["labels"][label] == "true");
    Ok(role.context("no role joins view")?.with(json!({"metadata": {"name": bed.name("view")}})))
}
