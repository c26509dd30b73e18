//! Whom the cluster trusts: its CAs and its front proxy's headers, from the ConfigMap that
//! kube-apiserver keeps for extension servers.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::HeaderMap;
use percent_encoding::percent_decode_str;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use x509_parser::x509::AttributeTypeAndValue;

use super::User;
use crate::tls;

/// What a client's certificate proves. Each CA is asked separately: under a merged trust store,
/// any user of the cluster could pass for the proxy.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Proof {
    pub is_proxy: bool,
    pub user: Option<User>,
}

pub(super) struct Trust {
    client_ca: Option<Arc<dyn ClientCertVerifier>>,
    proxy_ca: Option<Arc<dyn ClientCertVerifier>>,
    /// Empty accepts every name under the proxy's CA.
    proxy_names: Vec<String>,
    username_headers: Vec<String>,
    uid_headers: Vec<String>,
    group_headers: Vec<String>,
    extra_prefixes: Vec<String>,
}

impl Trust {
    pub fn parse(data: &BTreeMap<String, String>) -> Result<Self, String> {
        let value = |key: &str| data.get(key).filter(|value| !value.trim().is_empty());
        let authority = |key: &str| {
            value(key).map(|pem| verifier(pem)).transpose().map_err(|e| format!("{key}: {e}"))
        };
        let list = |key: &str| {
            let list = value(key).map(|json| serde_json::from_str::<Option<Vec<String>>>(json));
            Ok::<_, String>(
                list.transpose().map_err(|e| format!("{key}: {e}"))?.flatten().unwrap_or_default(),
            )
        };
        Ok(Self {
            client_ca: authority("client-ca-file")?,
            proxy_ca: authority("requestheader-client-ca-file")?,
            proxy_names: list("requestheader-allowed-names")?,
            username_headers: list("requestheader-username-headers")?,
            uid_headers: list("requestheader-uid-headers")?,
            group_headers: list("requestheader-group-headers")?,
            extra_prefixes: list("requestheader-extra-headers-prefix")?,
        })
    }

    pub fn knows_a_proxy(&self) -> bool {
        self.proxy_ca.is_some()
    }

    pub fn examine(&self, chain: &[CertificateDer<'_>], now: UnixTime) -> Proof {
        let Some((leaf, intermediates)) = chain.split_first() else { return Proof::default() };
        let Some(subject) = subject(leaf) else { return Proof::default() };
        let issued_by = |authority: &Option<Arc<dyn ClientCertVerifier>>| {
            authority
                .as_ref()
                .is_some_and(|ca| ca.verify_client_cert(leaf, intermediates, now).is_ok())
        };
        let allowed = self.proxy_names.is_empty() || self.proxy_names.contains(&subject.name);
        Proof {
            is_proxy: allowed && issued_by(&self.proxy_ca),
            user: Some(subject).filter(|user| !user.name.is_empty() && issued_by(&self.client_ca)),
        }
    }

    /// The user that the headers name. Only for a request whose [`Proof::is_proxy`] holds.
    pub fn proxied_user(&self, headers: &HeaderMap) -> Option<User> {
        let mut user = User {
            name: values(headers, &self.username_headers).next()?,
            uid: values(headers, &self.uid_headers).next(),
            groups: values(headers, &self.group_headers).collect(),
            extra: BTreeMap::new(),
        };
        for prefix in self.extra_prefixes.iter().map(|prefix| prefix.to_ascii_lowercase()) {
            for (name, value) in headers {
                let Some(key) = name.as_str().strip_prefix(&prefix) else { continue };
                let key = percent_decode_str(key).decode_utf8().unwrap_or(key.into());
                let value = String::from_utf8_lossy(value.as_bytes());
                user.extra.entry(key.into_owned()).or_default().push(value.into_owned());
            }
        }
        Some(user)
    }
}

fn values<'a>(headers: &'a HeaderMap, names: &'a [String]) -> impl Iterator<Item = String> + 'a {
    let values = names.iter().flat_map(|name| headers.get_all(name.as_str()));
    let values = values.filter(|value| !value.is_empty());
    values.map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
}

fn verifier(pem: &str) -> Result<Arc<dyn ClientCertVerifier>, String> {
    let roots = tls::roots(tls::certificates(pem.as_bytes())?);
    let builder = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), tls::provider());
    builder.build().map_err(|error| error.to_string())
}

/// The user that a certificate claims to be: its common name, in its organizations.
fn subject(leaf: &CertificateDer<'_>) -> Option<User> {
    let (_, certificate) = x509_parser::parse_x509_certificate(leaf).ok()?;
    let text = |attribute: &AttributeTypeAndValue| attribute.as_str().ok().map(str::to_owned);
    let subject = certificate.subject();
    let credential = format!("X509SHA256={}", tls::sha256_hex(leaf));
    Some(User {
        // Of several, Go takes the last; we must see the same user as kube-apiserver.
        name: subject.iter_common_name().last().and_then(text).unwrap_or_default(),
        uid: None,
        groups: subject.iter_organization().filter_map(text).collect(),
        extra: [("authentication.kubernetes.io/credential-id".into(), vec![credential])].into(),
    })
}

#[cfg(test)]
mod tests {
    use rcgen::{
        BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose,
        IsCa, KeyPair,
    };

    use super::*;

    type Authority = CertifiedIssuer<'static, KeyPair>;

    fn authority() -> Authority {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
    }

    fn issue(
        ca: &Authority,
        name: &str,
        usage: ExtendedKeyUsagePurpose,
    ) -> CertificateDer<'static> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.distinguished_name.push(DnType::OrganizationName, "team");
        params.extended_key_usages = vec![usage];
        params.signed_by(&KeyPair::generate().unwrap(), ca).unwrap().der().clone()
    }

    fn trust(client: &Authority, proxy: &Authority) -> Trust {
        let data = [
            ("client-ca-file", client.pem()),
            ("requestheader-client-ca-file", proxy.pem()),
            ("requestheader-allowed-names", r#"["proxy"]"#.into()),
            ("requestheader-username-headers", r#"["X-Remote-User"]"#.into()),
            ("requestheader-group-headers", r#"["X-Remote-Group"]"#.into()),
            ("requestheader-extra-headers-prefix", r#"["X-Remote-Extra-"]"#.into()),
        ];
        Trust::parse(&data.map(|(key, value)| (key.to_owned(), value)).into()).unwrap()
    }

    #[test]
    fn only_an_allowed_name_under_the_proxy_ca_is_the_proxy() {
        use ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
        let (client, proxy) = (authority(), authority());
        let trust = trust(&client, &proxy);
        let examine = |leaf| trust.examine(&[leaf], UnixTime::now());

        assert_eq!(
            examine(issue(&proxy, "proxy", ClientAuth)),
            Proof { is_proxy: true, user: None }
        );
        assert_eq!(examine(issue(&proxy, "other", ClientAuth)), Proof::default());
        assert_eq!(examine(issue(&proxy, "proxy", ServerAuth)), Proof::default());
        assert_eq!(examine(issue(&authority(), "proxy", ClientAuth)), Proof::default());
        let Proof { is_proxy, user } = examine(issue(&client, "proxy", ClientAuth));
        assert!(!is_proxy);
        assert_eq!(user.map(|u| (u.name, u.groups)), Some(("proxy".into(), vec!["team".into()])));
    }

    #[test]
    fn proxy_headers_keep_groups_unsplit_decode_extras_and_ignore_an_unlisted_uid() {
        let lines = [
            ("x-remote-user", "zoë"),
            ("x-remote-uid", "1"),
            ("x-remote-group", "a,b"),
            ("x-remote-group", ""),
            ("x-remote-extra-a.io%2fkey", "1"),
            ("x-remote-extra-a.io%2fkey", "2"),
        ];
        let line = |(name, value): (&str, &str)| {
            (name.parse().unwrap(), http::HeaderValue::from_bytes(value.as_bytes()).unwrap())
        };
        let user =
            trust(&authority(), &authority()).proxied_user(&lines.into_iter().map(line).collect());
        let extra = [("a.io/key".into(), vec!["1".into(), "2".into()])].into();
        assert_eq!(
            user,
            Some(User { name: "zoë".into(), uid: None, groups: vec!["a,b".into()], extra })
        );
    }
}
