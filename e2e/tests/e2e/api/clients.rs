//! Clients other than kubectl: a dashboard, the Python client and a kube-rs reflector.

use std::fs;

use chandler_crds::{Phase, Reason};
use chandler_e2e::keeper;
use chandler_e2e::prelude::*;
use chandler_e2e::process::{Process, output};
use futures::StreamExt;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::reflector::store::Writer;
use kube::runtime::{WatchStreamExt, watcher};
use tokio_util::task::AbortOnDropHandle;

use super::live::{Live, pending};

#[test]
fn the_python_client_pages_discovers_and_watches() -> Result<()> {
    let python = tools::python_with_client()?;
    Bed::test(async |bed| {
        bed.create(bed.late_class("late")).await?;
        let _live = Live::start(bed, &[]).await?;
        for name in ["a", "b"] {
            bed.create(bed.claim(name, "late", "1Gi")).await?;
            pending(bed, name, Phase::WaitingForConsumer, Reason::NoPod).await?;
        }
        let mut command = keeper::command(python)?;
        // The dynamic client keeps its discovery cache in the temporary folder.
        command.env_clear().env("TMPDIR", &bed.dir).args(["-c", include_str!("python_client.py")]);
        command.arg(&bed.cluster.kubeconfig).args([&bed.api_group, &bed.namespace]);
        let script = Process::spawn(command, &bed.dir.join("python.log"))?;
        for line in ["pages ['a'] ['b']", "dynamic NoPod", "absent 404"] {
            script.logged(line).await?;
        }

        bed.create(bed.claim("c", "late", "1Gi")).await?;
        script.logged("ADDED c").await?;
        bed.delete(CLAIM, "a").await?;
        ensure!(script.exited().await?.success() && script.log().contains("DELETED a"));
        Ok(())
    })
}

#[test]
fn reflectors_stay_equal_to_a_fresh_list_through_churn_and_a_restart() -> Result<()> {
    Bed::test(async |bed| {
        bed.create(bed.late_class("late")).await?;
        let live = Live::start(bed, &[]).await?;
        let kind =
            ApiResource::from_gvk(&GroupVersionKind::gvk(&bed.api_group, "v1alpha1", "Provision"));
        let api =
            kube::Api::<DynamicObject>::namespaced_with(bed.client.clone(), &bed.namespace, &kind);
        let styles =
            [watcher::Config::default().page_size(3), watcher::Config::default().streaming_lists()];
        let reflectors = styles.map(|style| {
            let writer = Writer::new(kind.clone());
            let store = writer.as_reader();
            let events = watcher(api.clone(), style).default_backoff().reflect(writer);
            (store, AbortOnDropHandle::new(tokio::spawn(events.for_each(async |_| ()))))
        });

        let mut versions = Vec::new();
        for round in 0..4 {
            if round == 2 {
                live.chandler.kill();
            }
            for index in 0..8 {
                bed.create(bed.claim(&format!("r{round}-{index}"), "late", "1Gi")).await?;
                match index % 4 {
                    0 if round > 0 => bed.delete(CLAIM, &format!("r{}-{index}", round - 1)).await?,
                    1 => drop(
                        bed.create(
                            bed.pod(&format!("p{round}-{index}"), &[&format!("r{round}-{index}")]),
                        )
                        .await?,
                    ),
                    _ => {}
                }
            }
            if round == 2 {
                live.chandler.restart().await?;
            }
            let version = eventually("the reflectors to match a fresh list", async || {
                let list = api.list(&Default::default()).await?;
                ensure!(list.items.len() == 8 + 6 * round, "{} rows", list.items.len());
                for (store, _) in &reflectors {
                    let mut rows: Vec<_> =
                        store.state().iter().map(|row| (**row).clone()).collect();
                    rows.sort_by_key(|row| row.metadata.name.clone());
                    ensure!(rows == list.items, "a reflector has {rows:?}");
                }
                Ok(list.metadata.resource_version.unwrap_or_default().parse::<u128>()?)
            });
            versions.push(version.await?);
        }
        ensure!(versions.is_sorted_by(|a, b| a < b), "versions went back: {versions:?}");
        Ok(())
    })
}

/// k9s loads every group's discovery, so it gets a cluster where no other test's API is down.
#[test]
fn k9s_lists_the_resources_and_shows_a_row_change_by_itself() -> Result<()> {
    let k9s = tools::program(&tools::K9S)?;
    Bed::private(ClusterOptions::default(), async |bed| {
        bed.add_node("n1", "zone-one").await?;
        let _live = Live::start(bed, &[]).await?;
        bed.create(bed.claim("data", "late", "1Gi")).await?;

        // Without this, k9s asks the internet for its latest release.
        fs::write(bed.dir.join("config.yaml"), "k9s:\n  skipLatestRevCheck: true\n")?;
        let tmux = |args: &[&str]| -> Result<_> {
            let mut command = keeper::command("tmux")?;
            command
                .env("HOME", &bed.dir)
                .env("K9S_CONFIG_DIR", &bed.dir)
                .env("K9S_LOGS_DIR", &bed.dir);
            command.env("KUBECONFIG", &bed.cluster.kubeconfig).env_remove("TMUX");
            command.args(["-f", "/dev/null", "-S"]).arg(bed.dir.join("tmux.sock")).args(args);
            Ok(command)
        };
        let terminal = Process::spawn(tmux(&["-D"])?, &bed.dir.join("tmux.log"))?;
        terminal
            .until("to listen", async || output(tmux(&["-N", "list-sessions"])?).await.map(drop))
            .await?;
        let k9s = k9s.to_str().context("the path of k9s is not UTF-8")?;
        let session = ["new-session", "-d", "-x", "160", "-y", "40", k9s, "--splashless"];
        output(tmux(
            &[&session[..], &["--namespace", &bed.namespace, "--command", "provisions"]].concat(),
        )?)
        .await?;
        let shows = async |words: &[&str]| {
            eventually(&format!("k9s to show {words:?}"), async || {
                let screen = output(tmux(&["capture-pane", "-p"])?).await?;
                ensure!(
                    screen.lines().any(|line| words.iter().all(|word| line.contains(word))),
                    "\n{screen}"
                );
                Ok(())
            })
            .await
        };

        shows(&["data", "Blocked", "ClassMissing"]).await?;
        bed.create(bed.late_class("late")).await?;
        shows(&["data", "WaitingForConsumer", "NoPod"]).await?;
        let capacity = format!("csistoragecapacities.{}", bed.api_group);
        let views: [(&str, &[&str]); 4] = [
            (&capacity, &[&bed.name("late"), "zone-one"]),
            ("volop", &["volumeoperations", "[0]"]),
            ("segments", &["zone-one"]),
            ("workqueues", &["provision-", "100"]),
        ];
        for (view, words) in views {
            output(tmux(&["send-keys", &format!(":{view}"), "Enter"])?).await?;
            shows(words).await?;
        }
        Ok(())
    })
}
