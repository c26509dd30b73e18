//! `chandler ui`, in headless Chromium.

use chandler_e2e::bed::Page;
use chandler_e2e::browser::Browser;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::*;

const ENTER: &str = "\u{e007}";
const TAB: &str = "\u{e004}";

async fn open(bed: &Bed, kubeconfig: &Path) -> Result<(Page, Browser)> {
    let (page, browser) = (bed.page(kubeconfig).await?, Browser::start().await?);
    browser.open(&page.url).await?;
    browser.shows("#link", "Live").await?;
    Ok((page, browser))
}

async fn focused(browser: &Browser) -> Result<Value> {
    browser.run("return document.activeElement.id || document.activeElement.name", json!([])).await
}

async fn tab_to(browser: &Browser, id: &str) -> Result<()> {
    for _ in 0..20 {
        browser.press(TAB).await?;
        if focused(browser).await? == id {
            return Ok(());
        }
    }
    bail!("the Tab key does not reach {id}")
}

#[test]
fn a_claim_appears_and_goes_and_its_pool_fills_with_no_reload() -> Result<()> {
    Bed::test(async |bed| {
        let live = Live::beside(bed.pool_on_each_node([10 * GIB; 2]).await?, bed, &QUICK).await?;
        let (_page, browser) = open(bed, admin(bed)).await?;
        browser.run("window.isFirstLoad = true", json!([])).await?;
        browser.shows("#claims", "No claim is waiting.").await?;
        browser.shows("#drivers", &bed.driver_name).await?;

        let on_n1 = json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": bed.name("n1")}}});
        let hang = live.driver.inject(Fault::on(Method::CreateVolume).hang()).await?;
        bed.create(bed.claim("data", "fast", "9Gi").with(on_n1)).await?;
        browser.shows("#claims", "ClassMissing").await?;
        bed.create(bed.late_class("fast")).await?;
        browser.shows("#claims", "CallingDriver").await?;
        browser.shows("#pools", "9Gi reserved").await?;
        browser.shows("#queues", "provision").await?;

        live.driver.clear(hang).await?;
        browser.shows("#claims", "No claim is waiting.").await?;
        let fullest = browser.shows(".pool:first-child", "90%").await?;
        assert!(fullest.starts_with("n1") && fullest.contains("1Gi free"), "{fullest}");
        browser.shows("#pools-tile", "1 of 2").await?;
        assert_eq!(browser.run("return window.isFirstLoad", json!([])).await?, true);

        let phone = json!({"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": false});
        browser.devtools("Emulation.setDeviceMetricsOverride", phone).await?;
        let overflow =
            "return document.documentElement.scrollWidth - document.documentElement.clientWidth";
        assert_eq!(browser.run(overflow, json!([])).await?, 0);
        assert_eq!(browser.console().await?, [""; 0]);
        Ok(())
    })
}

#[test]
fn the_keyboard_filters_and_opens_a_story_and_keeps_its_place() -> Result<()> {
    Bed::test(async |bed| {
        let _live = Live::start(bed, &QUICK).await?;
        bed.create_all(["fast", "slow"].map(|class| bed.late_class(class))).await?;
        bed.create_all([bed.claim("data", "fast", "1Gi"), bed.claim("logs", "slow", "1Gi")])
            .await?;
        let (page, browser) = open(bed, admin(bed)).await?;
        browser.shows("#claims-tile", "of 2 waiting").await?;

        tab_to(&browser, "class").await?;
        browser.press(&format!("{} {ENTER}", bed.name("fast"))).await?;
        browser.shows("#claims-tile", "of 1 waiting").await?;
        assert!(!browser.text("#claims").await?.contains("logs"));

        let link = format!("claim/{}/data", bed.namespace);
        tab_to(&browser, &link).await?;
        bed.create(bed.claim("more", "fast", "1Gi")).await?;
        browser.shows("#claims", "more").await?;
        assert_eq!(focused(&browser).await?, link);
        browser.press(ENTER).await?;
        browser.shows("#story", "pvc/data is waiting at Provision: NoPod.").await?;
        let url = browser.run("return location.href", json!([])).await?;
        assert!(url.text("").contains(&format!("?class={}&why=", bed.name("fast"))), "{url}");
        bed.delete(CLAIM, "data").await?;
        browser.shows("#story", "there is no pvc/data").await?;

        browser.open(&format!("{}?driver=other", page.url)).await?;
        browser.shows("#claims", "No waiting claim matches the filter.").await.map(drop)
    })
}

#[test]
fn the_page_says_when_the_api_is_away_and_recovers_by_itself() -> Result<()> {
    Bed::test(async |bed| {
        let live = Live::start(bed, &QUICK).await?;
        bed.create(bed.late_class("fast")).await?;
        bed.create(bed.claim("before", "fast", "1Gi")).await?;
        let (page, browser) = open(bed, admin(bed)).await?;
        browser.shows("#claims", "before").await?;

        live.chandler.kill();
        browser.shows("#notices", &format!("The API {} is out of reach", bed.api_group)).await?;
        browser.shows("#link", "Not live").await?;
        browser.shows("#claims", "before").await?;
        bed.delete(CLAIM, "before").await?;
        bed.gone(CLAIM, "before").await?;
        bed.create(bed.claim("after", "fast", "1Gi")).await?;

        live.chandler.restart().await?;
        browser.shows("#link", "Live").await?;
        assert!(!browser.shows("#claims", "after").await?.contains("before"));

        assert!(!browser.text("body").await?.contains("no longer updated"));
        page.process.kill();
        browser.shows("body", "This page is no longer updated.").await.map(drop)
    })
}

#[test]
fn a_tenant_sees_only_their_namespace_and_is_told_what_they_may_not() -> Result<()> {
    Bed::test(async |bed| {
        let _live = Live::start(bed, &QUICK).await?;
        bed.create(bed.late_class("fast")).await?;
        let other = bed.add_namespace("other").await?;
        bed.in_namespace(&other).create(bed.claim("theirs", "fast", "1Gi")).await?;
        bed.create(bed.claim("mine", "fast", "1Gi")).await?;
        wait("both rows", async || Ok(bed.rows("provisions").await?.len() == 2)).await?;

        let (page, browser) = open(bed, &tenant(bed).await?.kubeconfig).await?;
        browser.shows("#claims", "mine").await?;
        browser.shows("#pools", "You lack the right to list storagepools.").await?;
        browser.shows("#notices", &format!("in the namespace {} are shown", bed.namespace)).await?;
        let html = browser.run("return document.documentElement.outerHTML", json!([])).await?;
        assert!(!html.text("").contains("theirs") && !html.text("").contains(&other));
        browser.open(&format!("{}?why={other}/pvc/theirs", page.url)).await?;
        browser.shows("#story", "you lack the right").await?;

        bed.delete(ROLE_BINDING, "view").await?;
        browser.shows("#link", "No access").await?;
        assert!(!browser.text("#claims").await?.contains("mine"));
        Ok(())
    })
}

#[test]
fn markup_in_a_drivers_error_or_in_the_address_stays_text() -> Result<()> {
    const MARKUP: &str = r#""><img src=x onerror=alert(1)><script>window.hit=1</script>"#;
    Bed::test(async |bed| {
        let live = Live::start(bed, &QUICK).await?;
        bed.add_node("n1", "a").await?;
        bed.create(bed.class("fast")).await?;
        bed.create(bed.claim("old", "fast", "1Gi")).await?;
        bed.bound("old").await?;
        for method in [Method::CreateVolume, Method::ControllerExpandVolume] {
            live.driver
                .inject(Fault::on(method).fail(Code::Internal, &format!("{MARKUP}\n\nid: link")))
                .await?;
        }
        bed.create(bed.claim("data", "fast", "1Gi")).await?;
        bed.resize("old", "2Gi").await?;

        let (page, browser) = open(bed, admin(bed)).await?;
        let injected = "return [window.hit, document.querySelectorAll('main img, form img, body script').length]";
        browser.open(&format!("{}?why={}/pvc/data", page.url, bed.namespace)).await?;
        for section in ["#claims", "#operations", "#story"] {
            browser.shows(section, MARKUP).await?;
        }
        assert_eq!(browser.run(injected, json!([])).await?, json!([null, 0]));
        browser.open(&format!("{}?class={MARKUP}&why={MARKUP}", page.url)).await?;
        browser.shows("#story", "There is nothing to tell").await?;
        assert_eq!(browser.run(injected, json!([])).await?, json!([null, 0]));
        assert_eq!(browser.console().await?, [""; 0]);

        // Were a script ever to get in, the policy would stop it.
        let add = "document.body.append(Object.assign(document.createElement('script'), {text: 'window.hit=1'})); return window.hit";
        assert_eq!(browser.run(add, json!([])).await?, Value::Null);
        assert!(browser.console().await?.concat().contains("Content Security Policy"));
        Ok(())
    })
}

#[test]
fn only_a_get_with_the_token_and_a_loopback_host_is_served() -> Result<()> {
    Bed::test(async |bed| {
        let page = bed.page(admin(bed)).await?;
        let token = page.url.split('/').nth(3).context("there is no token")?;
        let status = async |request: String, host: &str| {
            let mut stream = TcpStream::connect(("127.0.0.1", page.port)).await?;
            stream
                .write_all(format!("{request} HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes())
                .await?;
            let mut line = [0; 12];
            stream.read_exact(&mut line).await?;
            anyhow::Ok(String::from_utf8_lossy(&line[9..]).into_owned())
        };
        for (request, host, wanted) in [
            (format!("GET /{token}/"), "localhost:1", "200"),
            (format!("GET /{token}/events"), "127.0.0.1", "200"),
            (format!("GET /{token}/?pools=99999999999"), "127.0.0.1", "200"),
            (format!("GET /{token}/?pools=x"), "127.0.0.1", "400"),
            (format!("POST /{token}/"), "127.0.0.1", "405"),
            (format!("GET /{token}/"), "localhost.example", "403"),
            (format!("GET /{token}/events"), "rebound.example:80", "403"),
            (format!("GET /{}/events", &token[1..]), "127.0.0.1", "403"),
            ("GET /".to_owned(), "127.0.0.1", "403"),
        ] {
            assert_eq!(status(request.clone(), host).await?, wanted, "{request} to {host}");
        }
        assert!(!bed.page(admin(bed)).await?.url.contains(token));
        Ok(())
    })
}
