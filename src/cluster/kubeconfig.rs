//! Turns kubeconfig files into client settings.
//!
//! kube's own conversion also reads the proxy variables, and fails on values that Go accepts.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::Config;
use kube::config::{Cluster, Kubeconfig, KubeconfigError};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use secrecy::ExposeSecret;

/// `proxy_url` is set only if the files name a proxy.
pub(super) fn load(paths: &[PathBuf], context: Option<&str>) -> Result<Config> {
    let blame = |paths: &[PathBuf]| {
        let names: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
        format!("cannot use kubeconfig {}", names.join(":"))
    };
    let mut merged = Kubeconfig::default();
    // As kubectl does, pass over a listed file that does not exist. If none does, say so.
    let is_missing = |path: &PathBuf| matches!(path.try_exists(), Ok(false));
    let are_all_missing = paths.iter().all(is_missing);
    for path in paths.iter().filter(|path| are_all_missing || !is_missing(path)) {
        let next = Kubeconfig::read_from(path).and_then(|next| merged.merge(tidy(next)));
        merged = next.map_err(explain).with_context(|| blame(std::slice::from_ref(path)))?;
    }
    resolve(&merged, context).with_context(|| blame(paths))
}

/// Unsets empty fields. client-go ignores them, but kube would use them as values.
fn tidy(mut file: Kubeconfig) -> Kubeconfig {
    for text in [&mut file.current_context, &mut file.kind, &mut file.api_version] {
        text.take_if(|text| text.is_empty());
    }
    for cluster in file.clusters.iter_mut().filter_map(|entry| entry.cluster.as_mut()) {
        tidy_path(&mut cluster.certificate_authority);
        cluster.certificate_authority_data = one_line(set(&cluster.certificate_authority_data));
    }
    for user in file.auth_infos.iter_mut().filter_map(|entry| entry.auth_info.as_mut()) {
        for path in [&mut user.token_file, &mut user.client_certificate, &mut user.client_key] {
            tidy_path(path);
        }
        for text in [&mut user.username, &mut user.impersonate, &mut user.impersonate_uid] {
            text.take_if(|text| text.is_empty());
        }
        user.client_certificate_data = one_line(set(&user.client_certificate_data));
        let key = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
        user.client_key_data = one_line(key).map(Into::into);
    }
    file
}

/// Unsets a path that was empty in the file. kube has already prefixed it with the file's folder.
fn tidy_path(path: &mut Option<String>) {
    path.take_if(|path| path.is_empty() || path.ends_with('/'));
}

/// Base64 may be wrapped over several lines.
fn one_line(base64: Option<&str>) -> Option<String> {
    Some(base64?.split_whitespace().collect::<String>()).filter(|joined| !joined.is_empty())
}

fn resolve(file: &Kubeconfig, context: Option<&str>) -> Result<Config> {
    let name = context.or(set(&file.current_context)).context("it has no current-context")?;
    let context = file.contexts.iter().find(|entry| entry.name == name);
    let context = context.and_then(|entry| entry.context.as_ref());
    let context = context.with_context(|| format!("it has no context named {name}"))?;
    let cluster = file.clusters.iter().find(|entry| entry.name == context.cluster);
    let cluster = cluster.and_then(|entry| entry.cluster.as_ref());
    let cluster =
        cluster.with_context(|| format!("it has no cluster named {}", context.cluster))?;

    let server = set(&cluster.server)
        .filter(|url| url.starts_with("https://") || url.starts_with("http://"));
    let server = server.context("the cluster's server must start with https://")?;
    let mut config = Config::new(server.parse().context("the cluster's server is not a URL")?);
    config.default_namespace = set(&context.namespace).unwrap_or("default").to_owned();
    config.root_cert = authorities(cluster)?;
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or(false);
    config.tls_server_name = set(&cluster.tls_server_name).map(str::to_owned);
    config.proxy_url =
        set(&cluster.proxy_url).map(str::parse).transpose().context("bad proxy-url")?;
    if let Some(name) = set(&context.user) {
        let user = file.auth_infos.iter().find(|entry| entry.name == name);
        let user = user.with_context(|| format!("it has no user named {name}"))?;
        config.auth_info = user.auth_info.clone().unwrap_or_default();
    }
    if let Some(exec) = config.auth_info.exec.as_mut().filter(|exec| exec.provide_cluster_info) {
        exec.cluster = Some(cluster.try_into().map_err(explain)?);
    }
    Ok(config)
}

fn authorities(cluster: &Cluster) -> Result<Option<Vec<Vec<u8>>>> {
    let pem = match (set(&cluster.certificate_authority_data), set(&cluster.certificate_authority))
    {
        (Some(data), _) => BASE64_STANDARD
            .decode(data)
            .map_err(|_| anyhow!("certificate-authority-data is not base64"))?,
        (None, Some(path)) => fs::read(path).with_context(|| format!("cannot read {path}"))?,
        (None, None) => return Ok(None),
    };
    let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem);
    let certificates: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(pem).map(|found| found.map(|der| der.to_vec())).collect();
    let certificates = certificates.unwrap_or_default();
    ensure!(!certificates.is_empty(), "its certificate authority is not a certificate in PEM");
    Ok(Some(certificates))
}

/// As in client-go, an empty field is an unset one.
fn set(field: &Option<String>) -> Option<&str> {
    field.as_deref().filter(|value| !value.is_empty())
}

fn explain(error: KubeconfigError) -> anyhow::Error {
    match error {
        KubeconfigError::ReadConfig(error, _) => error.into(),
        // The parser's own message quotes the file, which holds credentials.
        KubeconfigError::Parse(error) => match error.location() {
            Some(at) => anyhow!("line {}, column {} cannot be read", at.line(), at.column()),
            None => anyhow!("it is not a kubeconfig"),
        },
        other => anyhow!("{other}"),
    }
}
