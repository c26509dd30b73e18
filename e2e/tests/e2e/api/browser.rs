//! The WebSocket example of `docs/api.md`, in a real browser against two real replicas.

use chandler_e2e::browser::Browser;
use chandler_e2e::pair::Pair;
use chandler_e2e::prelude::*;

use super::reference::REFERENCE;
use super::websocket::viewer;

/// Runs the example, and collects under `name` what it logs and how its socket closes.
async fn watch(browser: &Browser, bed: &Bed, name: &str, port: u16, token: &str) -> Result<()> {
    let example = REFERENCE.split("```").find_map(|block| block.strip_prefix("js\n"));
    let example = example.context("the page has no example")?;
    let example =
        example.replace("live.chandler.dev", &bed.api_group).replace("shop", &bed.namespace);
    let script = format!(
        "const [name, cluster, token] = arguments;
        const seen = ((window.seen ??= {{}})[name] = []);
        const console = {{ log: (event) => seen.push(`${{event.type}} ${{event.object.metadata.name}}`) }};
        {example}
        socket.onopen = () => seen.push(`open ${{socket.protocol}}`);
        socket.onclose = (event) => seen.push(`close ${{event.code}}`);"
    );
    browser.run(&script, json!([name, format!("127.0.0.1:{port}"), token])).await.map(drop)
}

/// Waits until each of the named sockets has had this line.
async fn saw(browser: &Browser, names: &[&str], line: &str) -> Result<()> {
    eventually(line, async || {
        let seen = browser.run("return window.seen;", json!([])).await?;
        let has = |name: &&str| seen.items(&format!("/{name}")).iter().any(|seen| seen == line);
        ensure!(names.iter().all(has), "the page has seen {seen}");
        Ok(())
    })
    .await
}

#[test]
fn a_page_sees_a_claim_come_and_go_through_the_aggregator_and_a_standby() -> Result<()> {
    Bed::test(async |bed| {
        bed.create(bed.late_class("late")).await?;
        let pair = Pair::start(bed, bed.chandler().api().args(["--leader-election"])).await?;
        let (leader, standby) = pair.roles(bed).await?;
        bed.register_api(standby.secure_port).await?;
        eventually("the rows", async || bed.rows("provisions").await).await?;
        let (token, browser) = (viewer(bed).await?.token, Browser::start().await?);

        let ways = [
            ("aggregator", bed.cluster.port),
            ("standby", standby.secure_port),
            ("leader", leader.secure_port),
        ];
        let all = ways.map(|(name, _)| name);
        // Each server asks for a client certificate, and Chromium settles that only for a page.
        for (_, port) in ways {
            browser.open(&format!("https://127.0.0.1:{port}/livez")).await?;
        }
        for (name, port) in ways {
            watch(&browser, bed, name, port, &token).await?;
        }
        saw(&browser, &all, "open base64.binary.k8s.io").await?;
        let stranger = bed.account("stranger", &Rights(Default::default())).await?;
        watch(&browser, bed, "stranger", standby.secure_port, &stranger.token).await?;
        saw(&browser, &["stranger"], "close 1006").await?;

        bed.create(bed.claim("data", "late", "1Gi")).await?;
        saw(&browser, &all, "ADDED data").await?;
        bed.delete(CLAIM, "data").await?;
        saw(&browser, &all, "DELETED data").await?;
        ensure!(leader.stop().await?.success());
        saw(&browser, &all, "close 1000").await?;
        assert_eq!(
            browser.run("return window.seen.stranger;", json!([])).await?,
            json!(["close 1006"])
        );
        Ok(())
    })
}
