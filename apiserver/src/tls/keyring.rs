//! The certificate in use, and the one before it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use prometheus_client::metrics::gauge::Gauge;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::time::Instant;

use super::{certificates, provider, sha256_hex};

/// How long a replaced certificate is still accepted from a replica. Replicas learn of a new one at
/// different times: a kubelet can take two minutes to update a mounted Secret.
const OVERLAP: Duration = Duration::from_secs(600);

/// A certificate with its key.
#[derive(Debug)]
pub(crate) struct TlsIdentity {
    pub key: Arc<CertifiedKey>,
    pub leaf: CertificateDer<'static>,
    /// The TLS server name by which one replica asks another for this very certificate.
    pub peer_name: String,
    /// In Unix seconds.
    not_after: i64,
}

impl TlsIdentity {
    pub fn from_pem(certificate: &[u8], key: &[u8]) -> Result<Self, String> {
        let chain = certificates(certificate)?;
        let leaf = chain[0].clone();
        let (_, parsed) = x509_parser::parse_x509_certificate(&leaf)
            .map_err(|error| format!("malformed certificate: {error}"))?;
        let not_after = parsed.validity().not_after.timestamp();
        // The parser's own error could quote the key.
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| "no valid PEM private key")?;
        let key = CertifiedKey::from_der(chain, key, &provider()).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => "the key does not match the certificate".into(),
            other => other.to_string(),
        })?;
        let peer_name = format!("{}.replica.invalid", &sha256_hex(&leaf)[..32]);
        Ok(Self { key: Arc::new(key), leaf, peer_name, not_after })
    }
}

#[derive(Debug, Default)]
struct Identities {
    current: Option<Arc<TlsIdentity>>,
    previous: Option<(Arc<TlsIdentity>, Instant)>,
}

#[derive(Debug)]
pub(crate) struct Keyring {
    identities: RwLock<Identities>,
    expiry: Gauge,
}

impl Keyring {
    pub fn new(expiry: Gauge) -> Self {
        Self { identities: RwLock::default(), expiry }
    }

    /// Serves `identity` to new connections. Open ones go on as they are.
    pub fn install(&self, identity: TlsIdentity) {
        let mut identities = self.identities.write();
        if identities.current.as_ref().is_some_and(|current| current.key.cert == identity.key.cert)
        {
            return;
        }
        self.expiry.set(identity.not_after);
        if let Some(replaced) = identities.current.replace(Arc::new(identity)) {
            identities.previous = Some((replaced, Instant::now()));
            tracing::info!("API server: switched to a new serving certificate");
        }
    }

    /// The identities by which replicas know each other, newest first.
    pub fn identities(&self) -> Vec<Arc<TlsIdentity>> {
        let identities = self.identities.read();
        let recent =
            identities.previous.iter().filter(|(_, replaced)| replaced.elapsed() < OVERLAP);
        identities.current.iter().chain(recent.map(|(identity, _)| identity)).cloned().collect()
    }

    /// Whether a client that proved it has the key of `leaf` is one of us.
    pub fn is_replica(&self, leaf: &CertificateDer<'_>) -> bool {
        self.identities().iter().any(|identity| identity.leaf == *leaf)
    }
}

impl ResolvesServerCert for Keyring {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let identities = self.identities();
        let asked = identities.iter().find(|known| hello.server_name() == Some(&known.peer_name));
        asked.or(identities.first()).map(|identity| identity.key.clone())
    }
}
