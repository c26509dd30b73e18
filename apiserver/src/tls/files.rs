//! A certificate that someone else keeps in files.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use super::{Keyring, TlsIdentity};
use crate::error_reporter::ErrorReporter;

/// Polled, since a kubelet updates a mounted Secret by swapping links that a file watch misses.
const PERIOD: Duration = Duration::from_secs(2);

/// Why certificate files cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    /// A file cannot be read.
    #[error("cannot read {}: {cause}", .path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The files hold no certificate with its key.
    #[error("cannot use the certificate {} with the key {}: {fault}", .certificate.display(), .key.display())]
    Unusable {
        /// The certificate's file.
        certificate: PathBuf,
        /// The key's file.
        key: PathBuf,
        /// What is wrong.
        fault: String,
    },
}

pub(crate) struct CertificateFiles {
    certificate: PathBuf,
    key: PathBuf,
    /// The contents that are in use.
    loaded: Option<[Vec<u8>; 2]>,
}

impl CertificateFiles {
    pub fn new(certificate: PathBuf, key: PathBuf) -> Self {
        Self { certificate, key, loaded: None }
    }

    pub fn load(&mut self, keyring: &Keyring) -> Result<(), CertificateError> {
        let read = |path: &PathBuf| {
            std::fs::read(path)
                .map_err(|cause| CertificateError::Read { path: path.clone(), cause })
        };
        let contents = [read(&self.certificate)?, read(&self.key)?];
        if self.loaded.as_ref() != Some(&contents) {
            let unusable = |fault| CertificateError::Unusable {
                certificate: self.certificate.clone(),
                key: self.key.clone(),
                fault,
            };
            keyring.install(TlsIdentity::from_pem(&contents[0], &contents[1]).map_err(unusable)?);
            self.loaded = Some(contents);
        }
        Ok(())
    }

    /// Reloads the files for ever. While they are invalid, the last valid pair stays in use.
    pub async fn follow(mut self, keyring: &Keyring) {
        let errors = ErrorReporter::default();
        loop {
            tokio::time::sleep(PERIOD).await;
            match self.load(keyring) {
                Ok(()) => errors.clear(),
                Err(error) => errors.report(&format!("keeping the serving certificate: {error}")),
            }
        }
    }
}
