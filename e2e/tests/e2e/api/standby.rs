//! A standby answers with the leader's rows, and trusts no other server with a request.

use chandler_apiserver::CertificateSource;
use chandler_crds::RowSink;
use chandler_e2e::prelude::*;

use super::direct::{Credential, Direct, provisions};
use super::embedded::{ECHO, Embedded, Setup, row};

async fn pair(bed: &Bed) -> Result<(Embedded, Embedded)> {
    let leader = Setup { name: "leader", ..Setup::default() }.serving(bed, &["data"]).await?;
    let standby = Setup { name: "standby", ..Setup::default() }.start(bed).await?;
    standby.follow(leader.port);
    Ok((leader, standby))
}

#[test]
fn a_standby_serves_the_leaders_rows_and_routes_under_the_callers_rights() -> Result<()> {
    Bed::test(async |bed| {
        let (leader, standby) = pair(bed).await?;
        let (client, path) = (Direct::admin(bed, standby.port).await?, provisions(bed));
        let list = Direct::admin(bed, leader.port).await?.get(&path).await?.json();
        assert_eq!(client.get(&path).await?.json(), list);
        assert_eq!(client.code(&format!("{path}/absent")).await?, 404);
        assert_eq!(client.code(&format!("{path}?watch=1&labelSelector=(")).await?, 400);
        assert_eq!(client.send("POST", ECHO, "hello").await?.text, "leader got hello");
        assert_eq!(Direct::new(bed, standby.port, Credential::None).await?.code(&path).await?, 403);

        let since_list = format!("resourceVersion={}", list.text("/metadata/resourceVersion"));
        let mut events = client.watch(&path, &since_list).await?;
        leader.store.put(row(bed, "data", "changed")?);
        assert_eq!(events.expect("MODIFIED").await?["status"]["message"], "changed");

        standby.leader.send_replace(None);
        assert_eq!(events.next().await?, None);
        assert_eq!(client.code(&path).await?, 503);
        standby.store.open(2, Vec::new());
        assert_eq!(client.watch(&path, &since_list).await?.expect("ERROR").await?["code"], 410);
        Ok(())
    })
}

#[test]
fn a_dead_leader_ends_forwarded_watches_and_makes_requests_retry() -> Result<()> {
    Bed::test(async |bed| {
        let (leader, standby) = pair(bed).await?;
        let client = Direct::admin(bed, standby.port).await?;
        let mut events = client.watch(&provisions(bed), "").await?;
        events.expect("ADDED").await?;

        leader.shutdown.cancel();
        leader.task.await??;
        assert_eq!(events.next().await?, None);
        assert_eq!((client.code(&provisions(bed)).await?, client.code("/apis").await?), (503, 200));
        Ok(())
    })
}

#[test]
fn two_standbys_that_name_each_other_make_one_hop() -> Result<()> {
    Bed::test(async |bed| {
        let (first, second) = pair(bed).await?;
        first.store.close();
        first.follow(second.port);
        assert_eq!(Direct::admin(bed, second.port).await?.code(&provisions(bed)).await?, 503);
        let forwarded = |server: &Embedded| server.metric("forwarded_requests_total", &[]);
        assert_eq!((forwarded(&second)?, forwarded(&first)?), (1.0, 0.0));
        Ok(())
    })
}

#[test]
fn a_leader_without_our_serving_key_gets_no_request() -> Result<()> {
    Bed::test(async |bed| {
        let same_name = bed.cluster.pki.serving.issue_server(&[&bed.service_host()])?;
        let (certificate, key) = same_name.write(&bed.dir, "other")?;
        let certificate = Some(CertificateSource::Files { certificate, key });
        let other = Setup { name: "other", certificate, ..Setup::default() };
        let other = other.serving(bed, &["planted"]).await?;
        let standby = Setup::default().start(bed).await?;
        standby.follow(other.port);

        assert_eq!(Direct::admin(bed, standby.port).await?.code(&provisions(bed)).await?, 503);
        assert_eq!(other.metric("requests_total", &[])?, 0.0);
        Ok(())
    })
}

#[test]
fn a_standby_that_is_one_renewal_ahead_still_reaches_the_leader() -> Result<()> {
    Bed::test(async |bed| {
        let leader = Setup::default().serving(bed, &["data"]).await?;
        let (certificate, key) = (bed.dir.join("ahead.crt"), bed.dir.join("ahead.key"));
        std::fs::copy(bed.dir.join("tls.crt"), &certificate)?;
        std::fs::copy(bed.dir.join("tls.key"), &key)?;
        let certificate = Some(CertificateSource::Files { certificate, key });
        let standby = Setup { name: "ahead", certificate, ..Setup::default() }.start(bed).await?;

        let renewed = chandler_e2e::cluster::pki::Authority::new("renewed", &bed.dir)?;
        renewed.issue_server(&[&bed.service_host()])?.write(&bed.dir, "ahead")?;
        let admin = bed.cluster.pki.client.issue_client("admin", &["system:masters"])?;
        let credential = Credential::Certificate(admin);
        let client = Direct::trusting(&renewed.pem(), bed, standby.port, credential).await?;
        wait("the renewal", async || Ok(client.code("/readyz").await? == 200)).await?;
        standby.follow(leader.port);
        assert_eq!(client.code(&(provisions(bed) + "/data")).await?, 200);
        Ok(())
    })
}
