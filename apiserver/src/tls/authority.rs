//! Our own CA and serving certificate: when to renew which, and how. Nothing here does I/O.
//!
//! A renewal never breaks a client. A new CA joins the bundle beside the old one, and signs
//! nothing until the APIService has carried it for a while; an old CA leaves only once expired.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use k8s_openapi::ByteString;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;

use super::{TlsIdentity, certificates, provider, roots};

const HOUR: u64 = 3600;
const CERTIFICATE_LIFE: u64 = 365 * 24 * HOUR;
const AUTHORITY_LIFE: u64 = 10 * CERTIFICATE_LIFE;
/// Certificates start in the past, for clients whose clocks are behind.
const BACKDATE: u64 = HOUR;
/// Ample time for every kube-apiserver to take up a new `caBundle`.
const SETTLE: u64 = HOUR;

/// The Secret's keys. The first CA of the bundle is the one that signs.
pub(super) const BUNDLE: &str = "ca.crt";
const AUTHORITY_KEY: &str = "ca.key";
const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";

/// A certificate's dates, in Unix seconds.
#[derive(Clone, Copy, Debug)]
struct Validity {
    start: u64,
    end: u64,
}

impl Validity {
    fn of(certificate: &CertificateDer<'_>) -> Option<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
        let seconds = |time: x509_parser::time::ASN1Time| time.timestamp().try_into().unwrap_or(0);
        let validity = parsed.validity();
        Some(Self { start: seconds(validity.not_before), end: seconds(validity.not_after) })
    }

    fn is_due(self, now: u64) -> bool {
        now >= self.end - self.end.saturating_sub(self.start) / 3
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Keep,
    NewAuthority,
    NewCertificate,
}

/// `authority` and `certificate` are `None` when they are missing or of no use.
fn next_step(
    authority: Option<Validity>,
    certificate: Option<Validity>,
    published: bool,
    now: u64,
) -> Step {
    let Some(authority) = authority.filter(|authority| !authority.is_due(now)) else {
        return Step::NewAuthority;
    };
    let trusted = published && now >= authority.start + BACKDATE + SETTLE;
    match certificate {
        Some(certificate) if !(certificate.is_due(now) && trusted) => Step::Keep,
        _ => Step::NewCertificate,
    }
}

/// The contents of the Secret.
#[derive(Clone, Default, PartialEq)]
pub(super) struct SecretData(pub BTreeMap<String, ByteString>);

impl SecretData {
    pub fn get(&self, key: &str) -> &[u8] {
        self.0.get(key).map_or(&[], |value| &value.0)
    }

    pub fn identity(&self) -> Result<TlsIdentity, String> {
        TlsIdentity::from_pem(self.get(CERTIFICATE), self.get(KEY))
    }

    /// Whether another tool made this, such as cert-manager. It is not ours to overwrite.
    pub fn is_foreign(&self) -> bool {
        !self.get(CERTIFICATE).is_empty() && self.get(AUTHORITY_KEY).is_empty()
    }

    /// Brings the material up to date for `host`. `published` is the APIService's `caBundle`.
    pub fn renew(&mut self, host: &str, published: &[u8], now: u64) -> Result<(), rcgen::Error> {
        let step = |data: &Self| {
            let is_published = data.get(BUNDLE) == published;
            next_step(data.authority(), data.certificate(host, now), is_published, now)
        };
        if step(self) == Step::NewAuthority {
            self.add_authority(now)?;
        }
        if step(self) == Step::NewCertificate {
            self.issue(host, now)?;
        }
        Ok(())
    }

    fn authority(&self) -> Option<Validity> {
        Validity::of(&TlsIdentity::from_pem(self.get(BUNDLE), self.get(AUTHORITY_KEY)).ok()?.leaf)
    }

    /// The serving certificate's dates, if a client with the bundle would accept it.
    fn certificate(&self, host: &str, now: u64) -> Option<Validity> {
        let leaf = self.identity().ok()?.leaf;
        let validity = Validity::of(&leaf)?;
        let parsed = ParsedCertificate::try_from(&leaf).ok()?;
        // A replica whose clock is behind must not replace what another has just made.
        let time = UnixTime::since_unix_epoch(Duration::from_secs(now.max(validity.start)));
        let (roots, algorithms) =
            (roots(self.unexpired(now)), provider().signature_verification_algorithms);
        verify_server_cert_signed_by_trust_anchor(&parsed, &roots, &[], time, algorithms.all)
            .ok()?;
        verify_server_name(&parsed, &ServerName::try_from(host).ok()?).ok()?;
        Some(validity)
    }

    fn unexpired(&self, now: u64) -> impl Iterator<Item = CertificateDer<'static>> + use<> {
        let bundle = certificates(self.get(BUNDLE)).unwrap_or_default().into_iter();
        bundle.filter(move |authority| Validity::of(authority).is_some_and(|dates| now < dates.end))
    }

    fn add_authority(&mut self, now: u64) -> Result<(), rcgen::Error> {
        let mut params = dated(&format!("chandler-ca@{now}"), now, AUTHORITY_LIFE);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = KeyPair::generate()?;
        let newest = params.self_signed(&key)?.der().clone();
        let bundle = std::iter::once(newest).chain(self.unexpired(now));
        self.set(BUNDLE, bundle.map(|authority| pem(&authority)).collect());
        self.set(AUTHORITY_KEY, key.serialize_pem());
        Ok(())
    }

    fn issue(&mut self, host: &str, now: u64) -> Result<(), rcgen::Error> {
        let text = |key| String::from_utf8_lossy(self.get(key));
        let issuer =
            Issuer::from_ca_cert_pem(&text(BUNDLE), KeyPair::from_pem(&text(AUTHORITY_KEY))?)?;
        let mut params = dated("chandler-api", now, CERTIFICATE_LIFE);
        params.subject_alt_names = vec![rcgen::SanType::DnsName(host.try_into()?)];
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        self.set(CERTIFICATE, params.signed_by(&key, &issuer)?.pem());
        self.set(KEY, key.serialize_pem());
        Ok(())
    }

    fn set(&mut self, key: &str, pem: String) {
        self.0.insert(key.to_owned(), ByteString(pem.into_bytes()));
    }
}

fn dated(name: &str, now: u64, life: u64) -> CertificateParams {
    let at = |seconds| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds);
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (at(now.saturating_sub(BACKDATE)), at(now + life));
    params
}

fn pem(certificate: &CertificateDer<'_>) -> String {
    let lines: String = certificate.chunks(48).map(|line| STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "chandler.storage.svc";
    const START: u64 = 1_800_000_000;
    const DAY: u64 = 24 * HOUR;

    /// One pass of a replica whose APIService is up to date.
    fn renewed(data: &SecretData, host: &str, now: u64) -> SecretData {
        let mut next = data.clone();
        next.renew(host, data.get(BUNDLE), now).unwrap();
        next
    }

    #[test]
    fn a_due_certificate_waits_until_its_signer_is_published_and_settled() {
        let now = START;
        let life = |age, left| Some(Validity { start: now - age, end: now + left });
        let (young, settled) = (life(BACKDATE, 900 * DAY), life(DAY, 900 * DAY));
        let (fresh, due) = (life(199 * DAY, 101 * DAY), life(200 * DAY, 100 * DAY));
        let step =
            |authority, certificate, published| next_step(authority, certificate, published, now);
        assert_eq!(step(None, fresh, true), Step::NewAuthority);
        assert_eq!(step(due, fresh, true), Step::NewAuthority);
        assert_eq!(step(settled, fresh, true), Step::Keep);
        assert_eq!(step(settled, due, true), Step::NewCertificate);
        assert_eq!(step(settled, due, false), Step::Keep);
        assert_eq!(step(young, due, true), Step::Keep);
        assert_eq!(step(young, None, false), Step::NewCertificate);
    }

    #[test]
    fn a_client_or_replica_one_renewal_behind_connects_through_thirty_years_of_renewals() {
        let mut data = renewed(&SecretData::default(), HOST, START);
        let (mut authorities, mut leaves) = (0, 0);
        for now in (START..START + 30 * CERTIFICATE_LIFE).step_by(45 * DAY as usize) {
            let next = renewed(&data, HOST, now);
            for (server, client) in [(&next, &data), (&data, &next)] {
                let mut mixed = server.clone();
                mixed.0.insert(BUNDLE.into(), client.0[BUNDLE].clone());
                assert!(mixed.certificate(HOST, now).is_some(), "day {}", (now - START) / DAY);
            }
            assert!(certificates(next.get(BUNDLE)).unwrap().len() <= 2);
            authorities += usize::from(next.get(BUNDLE) != data.get(BUNDLE));
            leaves += usize::from(next.get(CERTIFICATE) != data.get(CERTIFICATE));
            data = next;
        }
        assert_eq!(authorities, 4);
        assert!((38..=45).contains(&leaves), "{leaves}");
    }

    #[test]
    fn a_new_service_name_or_a_broken_key_gets_a_new_certificate_from_the_same_ca() {
        let good = renewed(&SecretData::default(), HOST, START);
        assert!(renewed(&good, HOST, START - DAY) == good, "a slow clock changes nothing");
        let mut broken = good.clone();
        broken.set(KEY, "garbage".into());
        for (data, host) in [(&good, "other.storage.svc"), (&broken, HOST)] {
            let next = renewed(data, host, START);
            assert!(next.certificate(host, START).is_some());
            assert_eq!(next.get(BUNDLE), good.get(BUNDLE));
        }
    }
}
