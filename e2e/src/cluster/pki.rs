//! The cluster's certificate authorities.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};

/// The common name that kube-apiserver presents to aggregated API servers.
pub const FRONT_PROXY_NAME: &str = "front-proxy-client";

/// Three separate authorities, as in a production cluster.
pub struct Pki {
    /// Signs servers' certificates.
    pub serving: Authority,
    /// Signs users' certificates.
    pub client: Authority,
    /// Signs the certificate of the aggregator's proxy.
    pub front_proxy: Authority,
}

impl Pki {
    pub(super) fn new(dir: &Path) -> Result<Self> {
        Ok(Self {
            serving: Authority::new("serving-ca", dir)?,
            client: Authority::new("client-ca", dir)?,
            front_proxy: Authority::new("front-proxy-ca", dir)?,
        })
    }
}

/// A certificate authority.
pub struct Authority {
    /// The file that holds its certificate.
    pub path: PathBuf,
    issuer: CertifiedIssuer<'static, KeyPair>,
}

impl Authority {
    /// Makes an authority, and writes its certificate to `<dir>/<name>.crt`.
    pub fn new(name: &str, dir: &Path) -> Result<Self> {
        let mut params = subject(name, &[])?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let issuer = CertifiedIssuer::self_signed(params, new_key()?)?;
        let path = dir.join(format!("{name}.crt"));
        fs::write(&path, issuer.pem())?;
        Ok(Self { path, issuer })
    }

    /// Its certificate, as PEM.
    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    /// A serving certificate for these host names and addresses.
    pub fn issue_server(&self, names: &[&str]) -> Result<Identity> {
        self.issue(subject("server", names)?, ExtendedKeyUsagePurpose::ServerAuth)
    }

    /// A client certificate for a user, who is in at most one group.
    pub fn issue_client(&self, user: &str, groups: &[&str]) -> Result<Identity> {
        anyhow::ensure!(groups.len() <= 1, "rcgen writes one organisation at most");
        let mut params = subject(user, &[])?;
        if let Some(&group) = groups.first() {
            params.distinguished_name.push(DnType::OrganizationName, group);
        }
        self.issue(params, ExtendedKeyUsagePurpose::ClientAuth)
    }

    fn issue(
        &self,
        mut params: CertificateParams,
        usage: ExtendedKeyUsagePurpose,
    ) -> Result<Identity> {
        params.extended_key_usages = vec![usage];
        params.use_authority_key_identifier_extension = true;
        let key = new_key()?;
        let certificate = params.signed_by(&key, &self.issuer)?.pem();
        Ok(Identity { certificate, key: key.serialize_pem() })
    }
}

/// A key on the curve that clusters use. rcgen's default is P-384, which is far slower to verify.
pub(super) fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?)
}

fn subject(common_name: &str, names: &[&str]) -> Result<CertificateParams> {
    let names: Vec<_> = names.iter().map(|&name| name.to_owned()).collect();
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    Ok(params)
}

/// A certificate and its key, as PEM.
pub struct Identity {
    /// The certificate.
    pub certificate: String,
    /// The private key.
    pub key: String,
}

impl Identity {
    /// Writes `<dir>/<name>.crt` and `<dir>/<name>.key`, and returns their paths.
    pub fn write(&self, dir: &Path, name: &str) -> Result<(PathBuf, PathBuf)> {
        let paths = (dir.join(format!("{name}.crt")), dir.join(format!("{name}.key")));
        fs::write(&paths.0, &self.certificate)?;
        fs::write(&paths.1, &self.key)?;
        Ok(paths)
    }
}
