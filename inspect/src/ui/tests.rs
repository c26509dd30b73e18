//! The page with more rows than an end-to-end test has time to make.

use anyhow::Result;
use chandler_crds::Reason;
use k8s_openapi::jiff::Timestamp;
use serde_json::{from_value, json};

use super::address::Address;
use super::mirror::{Feeds, Mirror};
use super::page::{Scene, sections};

fn crowded(count: usize) -> Result<Mirror> {
    let mut feeds = Feeds::default();
    for n in 0..count {
        let key = ("shop".to_owned(), format!("row-{n:04}"));
        let metadata = json!({"namespace": key.0, "name": key.1});
        let reason = [Reason::NoPod, Reason::NoCapacity][n % 2];
        let claim = json!({
            "metadata": metadata,
            "spec": {"driver": "d", "storageClassName": "fast", "volumeName": ""},
            "status": {"phase": "Blocked", "reason": reason, "message": "", "since": "2026-01-01T00:00:00Z", "attempts": 0},
        });
        let pool = json!({
            "metadata": metadata,
            "spec": {"driver": "d", "labels": {"node": key.1}, "storageClassNames": ["fast"]},
            "status": {"state": "Fresh", "nodeCount": 1, "volumeCount": 1, "used": "8Ei", "free": "7Ei", "percentFull": n * 100 / count},
        });
        feeds.provisions.rows.insert(key.clone(), from_value(claim)?);
        feeds.pools.rows.insert(key, from_value(pool)?);
    }
    Ok(Mirror { groups: [("live".to_owned(), feeds)].into(), ..Mirror::default() })
}

fn render(mirror: &Mirror, address: &Address) -> Result<String> {
    let sections = sections(&Scene { mirror, address, now: Timestamp::UNIX_EPOCH })?;
    Ok(sections.into_iter().map(|(_, html)| html).collect())
}

#[test]
fn the_page_stops_growing_with_the_cluster_and_puts_the_worst_first() -> Result<()> {
    let [large, larger] = [1000, 5000].map(|count| render(&crowded(count)?, &Address::default()));
    let (large, larger) = (large?, larger?);
    assert_eq!(large.matches("<a ").count(), larger.matches("<a ").count());
    assert!(larger.contains("the fullest of 5 pools") && larger.contains("Show all 2500"));
    assert!(larger.find("NoCapacity") < larger.find("NoPod"));
    assert!(larger.contains("<h3>row-4950 ") && !larger.contains("<h3>row-0000 "));
    Ok(())
}

#[test]
fn an_offset_past_the_end_gives_the_last_page() -> Result<()> {
    let address = Address {
        reason: "NoPod".into(),
        claims: usize::MAX,
        pools: usize::MAX,
        ..Address::default()
    };
    let html = render(&crowded(104)?, &address)?;
    assert!(html.contains("51–52 of 52") && html.contains("103–104 of 104"), "{html}");
    assert!(!html.contains("Next →"));
    Ok(())
}
