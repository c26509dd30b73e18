//! Picks the proxy for kube-apiserver by the rules of Go's `http.ProxyFromEnvironment`.
//!
//! kube applies none in a pod, sends loopback through the proxy, and refuses a `NO_PROXY` with an
//! entry that Go would pass over.

use std::net::IpAddr;

use anyhow::{Context, Result};
use http::Uri;
use ipnet::IpNet;

use crate::flags::Environment;

pub(super) fn for_server(server: &Uri, env: &Environment) -> Result<Option<Uri>> {
    let either = |name: &str| env.get(name).or_else(|| env.get(&name.to_ascii_lowercase()));
    let (variable, default_port) = match server.scheme_str() {
        Some("http") => ("HTTP_PROXY", 80),
        _ => ("HTTPS_PROXY", 443),
    };
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']).to_ascii_lowercase();
    let port = server.port_u16().unwrap_or(default_port);
    let is_local = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let no_proxy = either("NO_PROXY").unwrap_or_default().to_ascii_lowercase();
    if is_local || no_proxy.split(',').any(|entry| exempts(entry.trim(), &host, port)) {
        return Ok(None);
    }
    let with_scheme = |proxy: &str| match proxy.contains("://") {
        true => proxy.parse(),
        false => format!("http://{proxy}").parse(),
    };
    // The value may hold a password, so the error does not quote it.
    either(variable).map(with_scheme).transpose().with_context(|| format!("invalid {variable}"))
}

fn exempts(entry: &str, host: &str, port: u16) -> bool {
    let ip = host.parse::<IpAddr>().ok();
    if let Ok(network) = entry.parse::<IpNet>() {
        return ip.is_some_and(|ip| network.contains(&ip));
    }
    let name = match entry.rsplit_once(':') {
        Some((name, only)) if entry.parse::<IpAddr>().is_err() => {
            if only.parse() != Ok(port) {
                return false;
            }
            name.trim_matches(['[', ']'])
        }
        _ => entry,
    };
    match (name.parse::<IpAddr>(), name.strip_prefix("*.").or(name.strip_prefix('.'))) {
        _ if entry == "*" => true,
        (Ok(exempt), _) => ip == Some(exempt),
        _ if ip.is_some() || name.is_empty() => false,
        (_, Some(domain)) => host.ends_with(&format!(".{domain}")),
        (_, None) => host == name || host.ends_with(&format!(".{name}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy(server: &str, no_proxy: &str) -> Option<Uri> {
        let variables = [("https_proxy", "proxy.test:3128"), ("NO_PROXY", no_proxy)];
        let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        for_server(&server.parse().unwrap(), &Environment { variables, ..Default::default() })
            .unwrap()
    }

    #[test]
    fn a_proxy_without_a_scheme_speaks_http() {
        assert_eq!(proxy("https://api.test", "").unwrap(), "http://proxy.test:3128");
    }

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        let cases = [
            ("https://127.0.0.1:6443", "", true),
            ("https://LOCALHOST", "", true),
            ("http://api.test", "", true),
            ("https://192.0.2.1", "a b,, 192.0.2.0/24,", true),
            ("https://192.0.2.1", "192.0.2.1:443", true),
            ("https://192.0.2.1", "192.0.2.1:80,2.1,198.51.100.0/24", false),
            ("https://[2001:db8::1]:6443", "2001:db8::1", true),
            ("https://[2001:db8::1]:6443", "[2001:db8::1]:6443", true),
            ("https://api.corp.test", "CORP.test", true),
            ("https://api.corp.test", "*.corp.test", true),
            ("https://corp.test", ".corp.test", false),
            ("https://mycorp.test", "corp.test", false),
            ("https://api.test", "other.test,*", true),
        ];
        for (server, no_proxy, direct) in cases {
            assert_eq!(proxy(server, no_proxy).is_none(), direct, "{server} with {no_proxy:?}");
        }
    }
}
