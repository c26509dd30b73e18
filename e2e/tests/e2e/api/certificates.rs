//! Certificates change without a restart, whoever keeps them.

use base64::prelude::{BASE64_STANDARD, Engine};
use chandler_apiserver::{CertificateSource, ManagedCertificate};
use chandler_crds::RowSink;
use chandler_e2e::cluster::pki::Authority;
use chandler_e2e::prelude::*;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use super::direct::{Credential, Direct, provisions};
use super::embedded::{Embedded, Setup, row};

const SECRET_NAME: &str = "chandler-tls";
const EXPIRY: &str = "certificate_expiry_timestamp_seconds";

fn managed(bed: &Bed, name: &'static str) -> Setup {
    let certificate = Some(CertificateSource::Managed(ManagedCertificate {
        namespace: bed.namespace.clone(),
        secret: SECRET_NAME.into(),
        service: "chandler".into(),
    }));
    let rights = Rights::documented().with_local("", "secrets", "get create update");
    let rights = rights.with("apiregistration.k8s.io", "apiservices", "get patch");
    Setup { name, certificate, rights, ..Setup::default() }
}

/// Whether a new connection to `server` verifies under `authority`.
async fn verifies(bed: &Bed, server: &Embedded, authority: &str) -> Result<bool> {
    let client = Direct::trusting(authority, bed, server.port, Credential::None).await?;
    Ok(client.code("/livez").await.is_ok())
}

fn decoded(object: &Value, pointer: &str) -> Result<String> {
    Ok(String::from_utf8(BASE64_STANDARD.decode(object.text(pointer))?)?)
}

/// A Secret as Chandler would have made it years ago: both certificates are due.
fn aged_secret(bed: &Bed) -> Result<Value> {
    let now = rcgen::date_time_ymd(1970, 1, 1) + std::time::UNIX_EPOCH.elapsed()?;
    let aged = |names: Vec<String>| -> Result<CertificateParams> {
        let mut params = CertificateParams::new(names)?;
        params.not_before = now - Duration::from_hours(24 * 300);
        params.not_after = now + Duration::from_hours(24 * 30);
        Ok(params)
    };
    let mut params = aged(Vec::new())?;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "old CA");
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let certificate = aged(vec![bed.service_host()])?.signed_by(&key, &authority)?;
    let data = [
        ("ca.crt", &*authority.pem()),
        ("ca.key", &authority.key().serialize_pem()),
        ("tls.crt", &certificate.pem()),
        ("tls.key", &key.serialize_pem()),
    ];
    Ok(bed.secret(SECRET_NAME, &data))
}

#[test]
fn new_certificate_files_are_served_and_open_watches_go_on() -> Result<()> {
    Bed::test(async |bed| {
        let server = Setup::default().serving(bed, &[]).await?;
        let mut events = Direct::admin(bed, server.port).await?.watch(&provisions(bed), "").await?;
        let new = Authority::new("new", &bed.dir)?;
        let identity = new.issue_server(&[&bed.service_host()])?;
        identity.write(&bed.dir, "tls")?;
        wait("the new certificate", async || verifies(bed, &server, &new.pem()).await).await?;
        server.store.put(row(bed, "data", "")?);
        events.expect("ADDED").await.map(drop)
    })
}

#[test]
fn a_certificate_file_that_does_not_match_its_key_is_not_served() -> Result<()> {
    Bed::test(async |bed| {
        let (_driver, chandler) = (bed.driver().await?, bed.chandler().api().start().await?);
        chandler.ready().await?;
        let other = Authority::new("new", &bed.dir)?.issue_server(&[&bed.service_host()])?;
        std::fs::write(bed.dir.join("tls/tls.crt"), &other.certificate)?;
        chandler.logged("keeping the serving certificate").await?;

        let old = bed.cluster.pki.serving.pem();
        let client = Direct::trusting(&old, bed, chandler.secure_port, Credential::None).await?;
        assert_eq!(client.code("/livez").await?, 200);
        Ok(())
    })
}

#[test]
fn replicas_that_start_together_agree_on_one_certificate_and_publish_its_ca() -> Result<()> {
    Bed::test(async |bed| {
        let (leader, standby) = tokio::try_join!(
            managed(bed, "a").serving(bed, &["data"]),
            managed(bed, "b").start(bed)
        )?;
        standby.follow(leader.port);
        bed.register_api_with(standby.port, None).await?;
        eventually("the rows", async || bed.get_text(&(provisions(bed) + "/data")).await).await?;

        let secret = bed.get(SECRET, SECRET_NAME).await?;
        let bundle = |service: &Value| service["spec"]["caBundle"] == secret["data"]["ca.crt"];
        ensure!(bundle(&bed.get(API_SERVICE, &bed.api_service()).await?));
        let insecure = json!({"spec": {"caBundle": null, "insecureSkipTLSVerify": true}});
        bed.patch(API_SERVICE, &bed.api_service(), insecure).await?;
        let repaired = bed.until(API_SERVICE, &bed.api_service(), bundle).await?;
        assert_eq!(repaired["spec"]["insecureSkipTLSVerify"], Value::Null);
        assert_eq!(bed.get(SECRET, SECRET_NAME).await?, secret, "nothing is written at rest");
        Ok(())
    })
}

#[test]
fn the_ca_and_the_certificate_are_renewed_without_a_failed_request() -> Result<()> {
    Bed::test(async |bed| {
        let aged = bed.create(aged_secret(bed)?).await?;
        let old_authority = decoded(&aged, "/data/ca.crt")?;
        let server = managed(bed, "a").serving(bed, &[]).await?;
        bed.register_api_with(server.port, None).await?;
        let secret = bed.get(SECRET, SECRET_NAME).await?;
        let bundle = decoded(&secret, "/data/ca.crt")?;
        let new_authority = bundle.strip_suffix(&old_authority).context("the old CA is gone")?;
        ensure!(!new_authority.is_empty(), "no new CA joined the bundle");
        assert_eq!(secret["data"]["tls.crt"], aged["data"]["tls.crt"], "the CA must settle first");

        // Taking the certificate away stands in for the hour that the new CA waits.
        let client = Direct::admin(bed, bed.cluster.port).await?;
        let mut events = client.watch(&provisions(bed), "").await?;
        let expiry = server.metric(EXPIRY, &[])?;
        bed.patch(SECRET, SECRET_NAME, json!({"data": {"tls.crt": null}})).await?;
        wait("the renewal", async || {
            assert_eq!(client.code(&provisions(bed)).await?, 200);
            assert!(verifies(bed, &server, &bundle).await?);
            verifies(bed, &server, new_authority).await
        })
        .await?;
        ensure!(server.metric(EXPIRY, &[])? > expiry);
        server.store.put(row(bed, "data", "")?);
        events.expect("ADDED").await.map(drop)
    })
}
