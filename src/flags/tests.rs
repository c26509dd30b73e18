use std::time::Duration;

use chandler_controller::config::{Config, Part, RateLimit, SnapshotterConfig};
use proptest::prelude::*;

use super::*;

/// Parses a line as a shell would split it: variables, the program, then its arguments.
fn tuned(line: &str) -> Result<(Request, Option<Tuning>), Error> {
    let mut words = line.split_whitespace().peekable();
    let mut env = Environment { hostname: "localhost".to_owned(), ..Environment::default() };
    while let Some((name, value)) = words.peek().and_then(|word| word.split_once('=')) {
        env.variables.insert(name.to_owned(), value.to_owned());
        words.next();
    }
    let program = ProgramName::from_path(words.next().unwrap());
    parse_tuned(program, &words.map(str::to_owned).collect::<Vec<_>>(), &env)
}

fn request(line: &str) -> Result<Request, Error> {
    tuned(line).map(|(request, _)| request)
}

fn settings(line: &str) -> Settings {
    match request(line) {
        Ok(Request::Run(settings)) => *settings,
        other => panic!("{line}: {other:?}"),
    }
}

fn config(line: &str) -> Config {
    settings(line).controller
}

/// What the snapshotter would get from the same flags.
fn snapshotter(line: &str) -> Option<SnapshotterConfig> {
    let added = "--controllers=provisioner,snapshotter --snapshotter-leader-election=false";
    tuned(&format!("{line} {added}")).unwrap().1?.snapshotter
}

fn timeouts(line: &str) -> [u64; 3] {
    Part::ALL.map(|part| config(line).part(part).timeout.as_secs())
}

#[test]
fn no_flags_give_each_part_its_sidecar_s_defaults() {
    assert_eq!(config("chandler"), Config::default());
}

#[test]
fn an_instance_reports_or_serves_but_not_both() {
    let sharing = |line| {
        tuned(line).map(|(_, tuning)| tuning.unwrap().sharing).map_err(|error| error.to_string())
    };
    let report = |group: &str| Ok(Sharing::Report { group: group.to_owned() });
    assert_eq!(sharing("csi-attacher --report"), report("live.chandler.dev"));
    assert_eq!(
        sharing("NODE_NAME=n chandler --node-deployment --report --api-group=a.b"),
        report("a.b")
    );
    assert_eq!(sharing("chandler --secure-port=1 --cluster-wide"), Ok(Sharing::ClusterWide));
    assert_eq!(sharing("chandler --secure-port=1"), Ok(Sharing::Alone));
    assert!(
        sharing("chandler --secure-port=1 --report").unwrap_err().contains("exclude each other")
    );
    assert!(sharing("chandler --cluster-wide").unwrap_err().contains("needs --secure-port"));
}

#[test]
fn the_drivers_health_is_served_only_where_a_flag_says() {
    let served = |line| {
        let tuning = tuned(line).map_err(|error| error.to_string())?.1.unwrap();
        let endpoint = tuning.health_endpoint.map(|endpoint| endpoint.to_string());
        Ok::<_, String>((endpoint.unwrap_or_default(), tuning.probe_timeout.as_secs()))
    };
    assert_eq!(served("chandler --http-endpoint=:8080 --health-port="), Ok((String::new(), 3)));
    assert_eq!(served("chandler --health-port=9808"), Ok((":9808".to_owned(), 3)));
    assert_eq!(
        served("csi-resizer --health-endpoint=localhost:1 --probe-timeout=9s"),
        Ok(("localhost:1".to_owned(), 9))
    );
    assert!(
        served("chandler --health-port=1 --health-endpoint=:2").unwrap_err().contains("only one")
    );
    assert!(served("chandler --health-port=65536").unwrap_err().contains("--health-port"));
}

#[test]
fn a_hub_takes_only_the_flags_that_need_no_driver() {
    let hub = |line: &str| {
        let args: Vec<_> = line.split_whitespace().map(str::to_owned).collect();
        parse_hub(&args, &Environment::default()).map_err(|error| error.to_string())
    };
    let (Request::Run(settings), Some(tuning)) = hub("--leader-election -v=2").unwrap() else {
        panic!()
    };
    assert_eq!((settings.api.unwrap().port, tuning.sharing), (8443, Sharing::Hub));
    for line in ["--csi-address=/s", "--report", "--attacher-leader-election"] {
        assert!(hub(line).unwrap_err().contains("chandler hub does not take it"), "{line}");
    }
    assert!(hub("--secure-port=0").unwrap_err().contains("above 0"));
    assert!(hub::FLAGS.iter().all(|name| hub_help().contains(&format!("  --{name}"))));
}

#[test]
fn the_defaults_that_help_shows_are_the_real_ones() {
    let base = "NAMESPACE=n POD_NAME=p NODE_NAME=n chandler --enable-capacity --leader-election \
                --kube-api-qps=1 --kube-api-capacity-qps=1";
    for (section, flag) in scan::known(Program::Chandler) {
        let mode =
            if section.title.contains("node") { "--node-deployment" } else { "--secure-port=1" };
        let Some(default) = flag.default else { continue };
        let mut line = format!("{base} {mode}");
        let unset = (settings(&line), snapshotter(&line));
        for clause in default.split("; ") {
            line += &match clause.split_once(' ') {
                Some((part, value)) => format!(" --{part}-{}={value}", flag.name),
                None => format!(" --{}={clause}", flag.name),
            };
        }
        assert_eq!((settings(&line), snapshotter(&line)), unset, "--{}", flag.name);
    }
}

#[test]
fn a_per_part_flag_overrides_the_general_one_in_any_order() {
    assert_eq!(timeouts("chandler --timeout=1m"), [60, 60, 60]);
    assert_eq!(timeouts("chandler --attacher-timeout=2m --timeout=1m"), [60, 120, 60]);
    assert_eq!(timeouts("chandler --resizer-timeout=1s --resizer-timeout=2s"), [10, 15, 2]);
    let workers = config("chandler --workers=3 --worker-threads=7");
    assert_eq!(Part::ALL.map(|part| workers.part(part).workers.get()), [7, 7, 3]);
}

#[test]
fn an_explicit_timeout_overrides_resize_timeout_and_modify_timeout() {
    let cases = [
        ("csi-resizer", [10, 10], 0),
        ("csi-resizer --timeout=1m", [60, 60], 0),
        ("csi-resizer --modify-timeout=2m", [10, 120], 0),
        ("csi-resizer --timeout=10s --resize-timeout=1m --modify-timeout=2m", [10, 10], 2),
        ("chandler --resize-timeout=1m --resizer-timeout=5s", [5, 5], 1),
        ("chandler --resize-timeout=1m --attacher-timeout=5s", [60, 10], 0),
    ];
    for (line, expected, warnings) in cases {
        let (notes, tuning) = (settings(line).notes, tuned(line).unwrap().1.unwrap());
        let seconds = [tuning.resize_timeout.as_secs(), tuning.modify_timeout.as_secs()];
        assert_eq!((seconds, notes.len()), (expected, warnings), "{line}");
    }
}

#[test]
fn only_an_explicit_qps_limits_a_part() {
    let config = config("chandler --kube-api-burst=40 --resizer-kube-api-qps=20");
    assert_eq!(config.resizer.common.rate_limit, Some(RateLimit { qps: 20.0, burst: 40 }));
    assert_eq!(config.attacher.common.rate_limit, None);
}

#[test]
fn a_sidecar_s_name_runs_its_part_alone() {
    assert_eq!(config("/csi-attacher -timeout 1m30s").parts, [Part::Attacher]);
    assert_eq!(config("chandler --controllers=resizer,attacher").parts, Part::ALL[1..]);
    assert_eq!(config("NODE_NAME=n chandler --node-deployment").parts, [Part::Provisioner]);
}

#[test]
fn the_snapshotter_runs_only_when_it_is_named() {
    let parts =
        |line: &str| (config(line).parts.len(), tuned(line).unwrap().1.unwrap().snapshotter);
    let usual = Some(SnapshotterConfig::default());
    assert_eq!(parts("chandler --snapshot-name-prefix=x"), (3, None));
    assert_eq!(parts("chandler --controllers=snapshotter,resizer"), (1, usual.clone()));
    assert_eq!(parts("/csi-snapshotter --resync-period=1m"), (0, usual.clone()));
    assert_eq!(parts("NODE_NAME=n csi-snapshotter --node-deployment"), (0, usual));

    let line = "chandler --snapshotter-extra-create-metadata --timeout=5s \
                --feature-gates=CSIVolumeGroupSnapshot=false";
    let own = snapshotter(line).unwrap();
    assert!(own.extra_create_metadata && !config(line).provisioner.extra_create_metadata);
    assert_eq!((own.groups, own.common.timeout.as_secs()), (false, 5));
}

#[test]
fn gates_merge_and_an_unknown_one_is_a_warning() {
    let settings = settings(
        "chandler --feature-gates=Topology=false,Gone=true --leader-election \
         --feature-gates AllAlpha=true,ReleaseLeaderElectionOnExit=false",
    );
    let Config { gates, attacher, .. } = settings.controller;
    assert!(!gates.topology && gates.cross_namespace_sources);
    assert!(!attacher.common.election.unwrap().release_on_exit);
    assert_eq!(settings.notes, [Note::Warning("unknown feature gate Gone is ignored".into())]);
}

#[test]
fn a_flag_with_no_effect_is_logged_once() {
    let settings = settings("chandler --resync=5m -resync 6m");
    assert!(matches!(&settings.notes[..], [Note::Info(note)] if note.starts_with("--resync ")));
}

#[test]
fn the_lease_stays_where_the_go_sidecar_looks_for_it() {
    let parsed = |line: &str| {
        let settings = settings(&format!("{line} --leader-election"));
        (settings.namespace, settings.controller.resizer.common.election.unwrap().namespace)
    };
    assert_eq!(parsed("chandler"), (None, "default".into()));
    assert_eq!(parsed("NAMESPACE=a chandler"), (Some("a".into()), "default".into()));
    assert_eq!(parsed("NAMESPACE=a POD_NAMESPACE=b chandler"), (Some("b".into()), "b".into()));
    assert_eq!(parsed("chandler --leader-election-namespace=c"), (Some("c".into()), "c".into()));
}

#[test]
fn the_kubeconfig_variable_overrides_the_flag_only_as_csi_provisioner() {
    let files = |program: &str| settings(&format!("KUBECONFIG=a:b {program}")).cluster.kubeconfigs;
    assert_eq!(files("chandler"), [Path::new("a"), Path::new("b")]);
    assert_eq!(files("chandler --kubeconfig=c"), [Path::new("c")]);
    assert_eq!(files("csi-provisioner --kubeconfig=c"), [Path::new("a"), Path::new("b")]);
}

#[test]
fn the_api_is_advertised_at_the_pod_s_address() {
    let address = |line: &str| config(&format!("{line} --secure-port=8443")).api_address;
    assert_eq!(address("POD_IP=fd00::1 chandler").unwrap(), "[fd00::1]:8443");
    assert_eq!(address("chandler --bind-address=127.0.0.1").unwrap(), "127.0.0.1:8443");
    assert_eq!(address("chandler --bind-address=0.0.0.0"), None);
}

#[test]
fn each_part_may_keep_its_own_http_port() {
    let line = "chandler --http-endpoint=:1 --attacher-http-endpoint=:2 -v5 --resizer-v=6";
    let Settings { http_endpoints, verbosity, .. } = settings(line);
    assert_eq!(http_endpoints, [1, 2].map(|port| Endpoint { host: None, port }));
    assert_eq!(verbosity, 6);
}

#[test]
fn a_refusal_names_its_cause() {
    let cases = [
        ("chandler --timout=1s", "did you mean --timeout?"),
        ("csi-attacher --strict-topology", "csi-attacher does not take it"),
        ("chandler --attacher-strict-topology", "unknown flag --attacher-strict-topology"),
        ("csi-resizer --controllers=attacher", "runs the resizer alone"),
        ("csi-snapshotter --strict-topology", "csi-snapshotter does not take it"),
        ("csi-snapshotter --snapshot-name-prefix=", "must not be empty"),
        ("csi-snapshotter --snapshot-name-uuid-length=33", "1 to 32"),
        ("NODE_NAME=n csi-snapshotter --node-deployment --leader-election", "cannot have"),
        ("chandler --timeout", "--timeout needs a value"),
        ("chandler --attacher-timeout=10", "\"10\" for --attacher-timeout"),
        ("chandler --timeout=0", "above zero"),
        ("chandler --event-refresh=0", "above zero"),
        ("chandler --pool-metrics=5001", "0 to 5000"),
        ("chandler --resync=soon", "for --resync"),
        ("chandler --leader-election false", "unexpected argument \"false\""),
        ("chandler --worker-threads=0", "at least 1"),
        ("chandler --volume-name-uuid-length=33", "1 to 32"),
        ("chandler --volume-name-uuid-length=0", "1 to 32"),
        ("chandler --volume-name-prefix=", "for --volume-name-prefix"),
        ("chandler --csi-address=127.0.0.1:9", "unix://"),
        ("chandler --attacher-csi-address=/a --resizer-csi-address=/b", "differ"),
        ("chandler --feature-gates=Topology", "NAME=VALUE"),
        ("chandler --http-endpoint=:1 --metrics-address=:2", "only one of"),
        ("chandler --leader-election --leader-election-lease-duration=10s", "above --leader"),
        ("chandler --leader-election --leader-election-retry-period=9s", "1.2 times"),
        ("chandler --enable-capacity", "NAMESPACE"),
        ("NAMESPACE=n chandler --enable-capacity", "POD_NAME"),
        ("chandler --node-deployment", "NODE_NAME"),
        ("NODE_NAME=n chandler --node-deployment --secure-port=1", "cannot be used with"),
        ("chandler --secure-port=70000", "out of range"),
        ("chandler --tls-cert-file=a", "go together"),
        ("chandler --api-group=storage.k8s.io", "reserves"),
    ];
    for (line, cause) in cases {
        let error = request(line).expect_err(line).to_string();
        assert!(error.contains(cause), "{line}: {error}");
    }
}

#[test]
fn help_and_version_need_no_valid_setting() {
    assert_eq!(request("chandler --node-deployment -version"), Ok(Request::Version));
    assert_eq!(request("csi-resizer -h --nonsense"), Ok(Request::Help));
    let help = help(Program::Sidecar(Part::Resizer));
    assert!(help.contains("--workers=N") && !help.contains("--strict-topology"));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_go_spelling_means_the_same(
        dashes in "--?",
        separator in "[= ]",
        seconds in 1u64..100_000,
    ) {
        let config = config(&format!("chandler {dashes}timeout{separator}{seconds}s"));
        prop_assert_eq!(config.attacher.common.timeout, Duration::from_secs(seconds));
    }

    #[test]
    fn any_value_is_accepted_or_gets_an_error_that_names_the_flag(value in "[-+0-9a-z_.:=,/µ\\[\\]]{0,12}") {
        for (_, flag) in scan::known(Program::Chandler) {
            if let Err(error) = request(&format!("chandler --{}={value}", flag.name)) {
                prop_assert!(error.to_string().contains(flag.name), "{error}");
            }
        }
    }
}
