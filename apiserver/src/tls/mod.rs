//! The serving certificate: where it comes from, and how it changes without a restart.

mod authority;
mod files;
mod keyring;
mod managed;
mod verify;

use std::fmt::Write;
use std::path::PathBuf;
use std::sync::Arc;

use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

pub use self::files::CertificateError;
pub(crate) use self::files::CertificateFiles;
pub(crate) use self::keyring::{Keyring, TlsIdentity};
pub use self::managed::ManagedCertificate;
pub(crate) use self::managed::Manager;
pub(crate) use self::verify::{peer_config, server_config};

/// Where the serving certificate comes from. All replicas must use the same source: they know
/// each other by its key.
#[derive(Clone, Debug)]
pub enum CertificateSource {
    /// PEM files, read again whenever they change.
    Files {
        /// The certificate, followed by any intermediates.
        certificate: PathBuf,
        /// Its private key.
        key: PathBuf,
    },
    /// A CA and a certificate of our own, kept in a Secret.
    Managed(ManagedCertificate),
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but it is what kube links")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The certificates of a PEM bundle: at least one.
pub(crate) fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        _ => Err("no valid PEM certificate".to_owned()),
    }
}

pub(crate) fn roots(
    authorities: impl IntoIterator<Item = CertificateDer<'static>>,
) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities);
    roots
}

pub(crate) fn sha256_hex(bytes: &[u8]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
    digest.as_ref().iter().fold(String::with_capacity(64), |mut hex, byte| {
        // Writing to a String cannot fail.
        let _ = write!(hex, "{byte:02x}");
        hex
    })
}
