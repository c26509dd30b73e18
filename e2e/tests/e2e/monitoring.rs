//! The alert rules, the dashboard, and the log at rest.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;

use chandler_e2e::metrics::Metrics;
use chandler_e2e::prelude::*;
use chandler_e2e::prometheus::Prometheus;
use chandler_e2e::{deploy, keeper, process};

fn read(name: &str) -> Result<Value> {
    Ok(serde_saphyr::from_str(&fs::read_to_string(deploy::path("monitoring").join(name))?)?)
}

fn alerts() -> Result<Vec<Value>> {
    Ok(read("alerts.yaml")?.items("/groups/0/rules").to_vec())
}

fn dashboard_queries() -> Result<Vec<Value>> {
    let dashboard = read("dashboard.json")?;
    Ok(dashboard
        .items("/panels")
        .iter()
        .flat_map(|panel| panel.items("/targets"))
        .cloned()
        .collect())
}

async fn promtool(args: [&OsStr; 3]) -> Result<()> {
    let mut command = keeper::command(tools::promtool()?)?;
    command.args(args);
    process::output(command).await.map(drop)
}

#[tokio::test]
async fn each_alert_passes_its_promtool_test_and_has_a_remedy() -> Result<()> {
    let tests = deploy::path("monitoring/alerts_test.yaml");
    promtool(["test".as_ref(), "rules".as_ref(), tests.as_os_str()]).await?;
    let tests = fs::read_to_string(tests)?;
    let manual = fs::read_to_string(deploy::path("../docs/operations.md"))?;
    for alert in alerts()? {
        let name = alert.text("/alert");
        assert!(tests.contains(name), "{name} has no test");
        assert!(manual.contains(&format!("`{name}`")), "docs/operations.md lacks {name}");
    }
    Ok(())
}

/// Starts a replica, and gives it enough work for each of its metrics to have a series.
async fn with_every_metric(bed: &Bed) -> Result<(RunningDriver, Replica)> {
    let driver = bed.driver().await?;
    driver.inject(Fault::on(Method::CreateVolume).fail(Code::Internal, "no").times(1)).await?;
    let chandler = bed
        .chandler()
        .api()
        .args(["--leader-election", "--capacity-poll-interval=500ms"])
        .start()
        .await?;
    bed.register_api(chandler.secure_port).await?;
    bed.add_node("n1", "a").await?;
    bed.create(bed.class("fast")).await?;
    bed.create(bed.claim("data", "fast", "1Gi")).await?;
    let volume = bed.bound("data").await?;
    bed.delete(CLAIM, "data").await?;
    bed.gone(VOLUME, volume.name()).await?;

    // Some series exist only while one of Chandler's guards blocks something.
    let unreadable = json!({
        "metadata": {"labels": {"csi.storage.k8s.io/drivername": bed.driver_name}},
        "spec": {"formatVersion": 99, "driver": bed.driver_name},
    });
    bed.create(JOURNAL.named("later").with(unreadable)).await?;
    Ok((driver, chandler))
}

/// Fills in the dashboard's variables as Grafana does, each with the first value that it offers.
async fn variables(prometheus: &Prometheus) -> Result<Vec<(String, String)>> {
    let mut variables = vec![("$__rate_interval".to_owned(), "1m".to_owned())];
    for variable in read("dashboard.json")?.items("/templating/list") {
        if variable["type"] != "query" {
            continue;
        }
        let query = fill_in(variable.text("/query"), &variables);
        let arguments = query.strip_prefix("label_values(").and_then(|it| it.strip_suffix(')'));
        let (series, label) =
            arguments.and_then(|it| it.rsplit_once(", ")).context(query.clone())?;
        let value = prometheus.label_values(series, label).await?.into_iter().next();
        let value = value.with_context(|| format!("{query} offers nothing"))?;
        variables.push((format!("${}", variable.text("/name")), value));
    }
    Ok(variables)
}

fn fill_in(query: &str, variables: &[(String, String)]) -> String {
    variables.iter().fold(query.to_owned(), |query, (name, value)| query.replace(name, value))
}

/// The query draws a number, and each of its series has the labels that the legend shows.
async fn ensure_drawn(prometheus: &Prometheus, query: &str, legend: &str) -> Result<()> {
    let series = prometheus.last_minute(query).await?;
    let mut points = series.iter().flat_map(|series| series.items("/values"));
    let drawn = points.any(|point| point.text("/1").parse().is_ok_and(f64::is_finite));
    ensure!(drawn, "{query} draws nothing");
    for (label, _) in legend.split("{{").filter_map(|rest| rest.split_once("}}")) {
        let labelled = series.iter().all(|series| series["metric"][label].is_string());
        ensure!(labelled, "{query} has no {label} for its legend");
    }
    Ok(())
}

#[test]
fn each_query_of_the_dashboard_draws_data_from_a_real_prometheus() -> Result<()> {
    Bed::test(async |bed| {
        let (_driver, chandler) = with_every_metric(bed).await?;
        let prometheus = Prometheus::scraping(bed, &chandler).await?;
        let variables =
            eventually("the first scrape", async || variables(&prometheus).await).await?;
        let mut waiting = dashboard_queries()?;
        assert!(!waiting.is_empty());
        eventually("every panel to have data", async || {
            // A percentile has no value unless requests arrive between two scrapes.
            bed.rows("provisions").await?;
            let mut problems = Vec::new();
            for target in std::mem::take(&mut waiting) {
                let query = fill_in(target.text("/expr"), &variables);
                if let Err(why) =
                    ensure_drawn(&prometheus, &query, target.text("/legendFormat")).await
                {
                    problems.push(format!("{why:#}"));
                    waiting.push(target);
                }
            }
            ensure!(problems.is_empty(), "{}", problems.join("\n"));
            Ok(())
        })
        .await?;

        for (query, legend, cause) in [
            ("sum(up", "", "parse error"),
            ("chandler_misspelt", "", "draws nothing"),
            ("sum(up) * 0 / 0", "", "draws nothing"),
            ("sum(up)", "{{job}}", "has no job"),
        ] {
            let error = ensure_drawn(&prometheus, query, legend).await.err().context(query)?;
            assert!(error.to_string().contains(cause), "{error}");
        }
        Ok(())
    })
}

/// The words of a query that are neither functions nor values: its metrics and its labels.
fn names(query: &str) -> BTreeSet<&str> {
    const NOT_OURS: [&str; 9] =
        ["and", "by", "on", "or", "unless", "instance", "job", "namespace", "__rate_interval"];
    const AGGREGATIONS: [&str; 3] = ["max", "min", "sum"];
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let unquoted = query.split('"').step_by(2);
    let words = unquoted.flat_map(|code| code.split_inclusive(move |c| !is_word(c)));
    words
        .filter(|word| !word.ends_with('(') && !word.starts_with(|c: char| c.is_ascii_digit()))
        .map(|word| word.trim_end_matches(|c| !is_word(c)))
        .filter(|word| !word.is_empty() && !NOT_OURS.contains(word) && !AGGREGATIONS.contains(word))
        .collect()
}

/// Every name is a metric that has samples, or a label of one that the query reads.
fn ensure_exported(query: &str, metrics: &Metrics) -> Result<()> {
    let (read, rest): (Vec<_>, Vec<_>) =
        names(query).into_iter().partition(|n| metrics.has(n, &[]));
    ensure!(!read.is_empty(), "no metric of {query} is exported");
    let samples =
        metrics.text.lines().filter(|line| read.iter().any(|name| line.starts_with(name)));
    for label in rest {
        let has_it = |line: &str| ['{', ','].iter().any(|c| line.contains(&format!("{c}{label}=")));
        ensure!(samples.clone().any(has_it), "{label} in {query} is not exported");
    }
    Ok(())
}

#[test]
fn the_metrics_of_the_alerts_and_the_dashboard_are_exported_and_documented() -> Result<()> {
    Bed::test(async |bed| {
        let (_driver, chandler) = with_every_metric(bed).await?;
        let ours = eventually("every metric", async || {
            let ours = chandler.metrics().await?.text;
            let all = Metrics { text: bed.get_text("/metrics").await? };
            let aggregator = all.text.lines().filter(|line| line.starts_with("aggregator_"));
            let metrics =
                Metrics { text: aggregator.fold(ours.clone(), |text, l| text + l + "\n") };
            for rule in alerts()?.iter().chain(&dashboard_queries()?) {
                ensure_exported(rule.text("/expr"), &metrics)?;
            }
            Ok(ours)
        })
        .await?;
        let metrics = Metrics { text: ours };
        assert!(ensure_exported("sum by (phse) (chandler_operations)", &metrics).is_err());
        assert!(metrics.sum("process_resident_memory_bytes", &[]) > 1e6);

        let manuals = ["operations", "api", "capacity"]
            .map(|page| deploy::path(&format!("../docs/{page}.md")));
        let manuals = manuals.iter().map(fs::read_to_string).collect::<Result<String, _>>()?;
        for line in metrics.text.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
            let name = line.split(' ').next().unwrap_or_default();
            assert!(manuals.contains(&format!("`{name}")), "the manual lacks the metric {name}");
        }

        let scrape = bed.dir.join("metrics.txt");
        fs::write(&scrape, &metrics.text)?;
        let mut lint = keeper::command(tools::promtool()?)?;
        lint.args(["check", "metrics"]).stdin(fs::File::open(scrape)?);
        process::output(lint).await.map(drop)
    })
}

#[test]
fn json_lines_name_their_object_and_stop_when_the_work_does() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let fault = Fault::on(Method::CreateVolume).fail(Code::Internal, "two\nlines");
        driver.inject(fault.times(1)).await?;
        let timing = ["--leader-election-retry-period=500ms", "--capacity-poll-interval=500ms"];
        let launch = bed.chandler().args(["--logging-format=json", "--leader-election", "-v=2"]);
        let chandler = launch.args(timing).api().start().await?;
        bed.add_node("n1", "a").await?;
        bed.create(bed.class("fast")).await?;
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        bed.bound("data").await?;

        let log = chandler.log();
        let lines: Vec<Value> = log.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        let failure = lines.iter().find(|line| line.to_string().contains("two lines"));
        let failure = failure.context("the failure was not logged")?;
        assert_eq!(failure["level"], "warn");
        assert!(failure.to_string().contains(&format!("{}/data", bed.namespace)), "{failure}");
        eventually("three quiet seconds", async || {
            let length = chandler.log().len();
            stays(Duration::from_secs(3), "the log is quiet", async || {
                Ok(chandler.log().len() == length)
            })
            .await
        })
        .await
    })
}
