//! The test bed itself: other tests prove nothing if it does not do what it says.

use std::process::Stdio;

use chandler_e2e::prelude::*;
use chandler_e2e::rest::{Rest, status_code};
use chandler_e2e::{cluster, keeper};
use rustix::process::{Pid, kill_process_group};
use tokio::process::Command;

#[test]
fn a_pod_is_scheduled_and_its_volume_gets_an_attachment_which_the_report_shows() -> Result<()> {
    Bed::test(async |bed| {
        let inner = Bed::run(bed.cluster.clone(), async |bed| {
            bed.add_node("n1", "a").await?;
            let class = json!({"spec": {"storageClassName": bed.name("static")}});
            bed.create(bed.volume("disk", "handle", "1Gi").with(class)).await?;
            bed.create(bed.claim("data", "static", "1Gi")).await?;
            bed.create(bed.pod("app", &["data"])).await?;
            wait("an attachment", async || Ok(bed.list(ATTACHMENT).await?.len() == 1)).await?;
            std::fs::write(bed.dir.join("some.log"), "last words")?;
            let report = bed.report().await;
            for part in ["last words", "volumeattachments (1)", "app: Scheduled"] {
                assert!(report.contains(part), "{part} is not in {report}");
            }
            Ok(bed.name("disk"))
        });
        let volume = inner.await?;
        assert_eq!(bed.find(VOLUME, &volume).await?, None, "a bed cleans up after itself");
        Ok(())
    })
}

#[test]
fn an_account_has_only_its_rights_and_its_requests_are_counted() -> Result<()> {
    Bed::test(async |bed| {
        let account = bed.account("narrow", &Rights::documented().without("pods")).await?;
        let rest = Rest::new(cluster::client(&account.kubeconfig).await?, &bed.namespace);
        rest.list_at(&rest.path(JOURNAL)).await?;
        assert_eq!(status_code(&rest.list_at(&rest.path(POD)).await.unwrap_err()), Some(403));
        eventually("the audit log", async || {
            let requests = bed.cluster.requests(&account.user)?;
            let seen: Vec<_> = requests.iter().map(|r| (r.resource.as_str(), r.code)).collect();
            ensure!(seen == [("provisionjournals", 200), ("pods", 403)], "{seen:?}");
            Ok(())
        })
        .await
    })
}

#[test]
fn a_stalled_proxy_holds_requests_and_a_cut_one_fails_them() -> Result<()> {
    Bed::test(async |bed| {
        let proxy = bed.proxy().await?;
        let account = bed.account("anyone", &Rights::default()).await?;
        let config = bed.cluster.kubeconfig_for(proxy.port, &account.token, &bed.namespace);
        std::fs::write(&account.kubeconfig, config.to_string())?;
        let rest = Rest::new(cluster::client(&account.kubeconfig).await?, &bed.namespace);
        for (end, answered) in [(Proxy::resume as fn(&Proxy), true), (Proxy::cut, false)] {
            proxy.stall();
            let mut request = Box::pin(rest.get_text("/version"));
            assert!(tokio::time::timeout(Duration::from_millis(500), &mut request).await.is_err());
            end(&proxy);
            assert_eq!(request.await.is_ok(), answered);
        }
        Ok(())
    })
}

#[test]
fn no_process_or_file_outlives_a_killed_runner() -> Result<()> {
    nothing_outlives(Signal::KILL)
}

#[test]
fn no_process_or_file_outlives_ctrl_c() -> Result<()> {
    nothing_outlives(Signal::INT)
}

/// Signals the demo's process group, as a terminal would, while its control plane starts.
#[tokio::main(flavor = "current_thread")]
async fn nothing_outlives(signal: Signal) -> Result<()> {
    let scratch = keeper::scratch("runner-")?;
    let mut demo = Command::new(env!("CARGO_BIN_EXE_lab"));
    demo.arg("demo").env("TMPDIR", scratch.path()).env("CHANDLER_KUBE_BIN", tools::kubernetes()?);
    demo.stdin(Stdio::null()).stdout(Stdio::null()).process_group(0).kill_on_drop(true);
    let mut runner = demo.spawn()?;
    let pid = runner.id().context("the runner ended")?;
    let children = eventually("the control plane to start", async || {
        let children: Vec<_> = living().into_iter().filter(|p| p.parent == pid).collect();
        let started = |name: &&str| children.iter().any(|child| child.name == *name);
        ensure!(["etcd", "kube-apiserver"].iter().all(started));
        Ok(children)
    });
    let children = children.await?;
    assert_ne!(std::fs::read_dir(scratch.path())?.count(), 0);

    kill_process_group(Pid::from_raw(pid.try_into()?).context("no such ID")?, signal)?;
    runner.wait().await?;
    let left = || living().iter().any(|process| children.iter().any(|c| c.id == process.id));
    wait("the runner's children to end", async || Ok(!left())).await?;
    assert_eq!(std::fs::read_dir(scratch.path())?.count(), 0);
    Ok(())
}

struct Living {
    id: u32,
    parent: u32,
    name: String,
}

fn living() -> Vec<Living> {
    let read = |entry: std::fs::DirEntry| {
        let stat = std::fs::read_to_string(entry.path().join("stat")).ok()?;
        let (id, rest) = stat.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        let mut fields = rest.split(' ');
        fields.next().filter(|&state| state != "Z")?;
        Some(Living {
            id: id.parse().ok()?,
            parent: fields.next()?.parse().ok()?,
            name: name.into(),
        })
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read).collect()
}
