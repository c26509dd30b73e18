//! The two TLS configurations: for serving, and for calling another replica.
//!
//! Neither judges a certificate by a CA during the handshake, but both check the handshake's
//! signature, which is what proves that the other side holds the certificate's key.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::NoServerSessionStorage;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::SingleCertAndKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};

use super::{Keyring, TlsIdentity, provider};

pub(crate) fn server_config(keyring: Arc<Keyring>) -> Result<ServerConfig, Error> {
    let provider = provider();
    let algorithms = provider.signature_verification_algorithms;
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(Arc::new(AnyClient { algorithms }))
        .with_cert_resolver(keyring);
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    // Our clients keep their connections, so sessions would only take memory.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(config)
}

/// Presents `identity`, and accepts only a server that presents the same certificate.
pub(crate) fn peer_config(identity: &TlsIdentity) -> Result<ClientConfig, Error> {
    let provider = provider();
    let algorithms = provider.signature_verification_algorithms;
    let verifier = PinnedServer { algorithms, leaf: identity.leaf.clone() };
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity.key.clone())));
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}

/// The methods that rustls asks of both kinds of verifier.
macro_rules! check_handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, certificate, signature, &self.algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

/// Asks for a client certificate and accepts any. `auth` verifies it for each request.
#[derive(Debug)]
struct AnyClient {
    algorithms: WebPkiSupportedAlgorithms,
}

impl ClientCertVerifier for AnyClient {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    check_handshake_signatures!();
}

#[derive(Debug)]
struct PinnedServer {
    algorithms: WebPkiSupportedAlgorithms,
    leaf: CertificateDer<'static>,
}

impl ServerCertVerifier for PinnedServer {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if *leaf == self.leaf {
            Ok(ServerCertVerified::assertion())
        } else {
            Err(CertificateError::ApplicationVerificationFailure.into())
        }
    }

    check_handshake_signatures!();
}

#[cfg(test)]
mod tests {
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    /// Makes the same identity each time it is called.
    fn new_identity() -> impl Fn() -> TlsIdentity {
        let made = rcgen::generate_simple_self_signed(["api.test".to_owned()]).unwrap();
        let (certificate, key) = (made.cert.pem(), made.signing_key.serialize_pem());
        move || TlsIdentity::from_pem(certificate.as_bytes(), key.as_bytes()).unwrap()
    }

    /// Connects the two sides, and tells whether each accepts the other as a replica.
    async fn meet(caller: &TlsIdentity, keyring: &Arc<Keyring>) -> bool {
        let (near, far) = tokio::io::duplex(1 << 16);
        let connector = TlsConnector::from(Arc::new(peer_config(caller).unwrap()));
        let acceptor = TlsAcceptor::from(Arc::new(server_config(keyring.clone()).unwrap()));
        let name = caller.peer_name.clone().try_into().unwrap();
        match tokio::join!(connector.connect(name, near), acceptor.accept(far)) {
            (Ok(_), Ok(seen)) => {
                keyring.is_replica(&seen.get_ref().1.peer_certificates().unwrap()[0])
            }
            _ => false,
        }
    }

    #[tokio::test]
    async fn replicas_accept_each_other_across_a_renewal_and_reject_another_key() {
        let (old, new, stranger) = (new_identity(), new_identity(), new_identity());
        let keyring = Arc::new(Keyring::new(Default::default()));
        keyring.install(old());
        keyring.install(new());

        assert!(meet(&new(), &keyring).await);
        assert!(meet(&old(), &keyring).await);
        assert!(!meet(&stranger(), &keyring).await);
        let mut without_key = new();
        let wrong_key = stranger().key.key.clone();
        without_key.key =
            Arc::new(rustls::sign::CertifiedKey::new(new().key.cert.clone(), wrong_key));
        assert!(!meet(&without_key, &keyring).await);
    }
}
