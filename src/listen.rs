//! Opens listening sockets.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use anyhow::{Context, Result};

use crate::flags::Endpoint;

/// Listens on `endpoint`, ready for any runtime. `flag` names it in the error.
pub fn bind(endpoint: &Endpoint, flag: &str) -> Result<TcpListener> {
    let listener = open(endpoint).and_then(|listener| {
        listener.set_nonblocking(true)?;
        Ok(listener)
    });
    listener.with_context(|| format!("cannot listen on {endpoint} for {flag}"))
}

/// As in Go, no address or `0.0.0.0` means both families wherever the kernel has IPv6.
pub fn address(ip: Option<IpAddr>, port: u16) -> SocketAddr {
    let ip = match ip.filter(|ip| !ip.is_unspecified()) {
        Some(ip) => ip,
        None if TcpListener::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok() => {
            Ipv6Addr::UNSPECIFIED.into()
        }
        None => Ipv4Addr::UNSPECIFIED.into(),
    };
    SocketAddr::new(ip, port)
}

fn open(Endpoint { host, port }: &Endpoint) -> io::Result<TcpListener> {
    match host.as_deref().map(|host| host.parse().map_err(|_| host)).transpose() {
        Ok(ip) => TcpListener::bind(address(ip, *port)),
        Err(name) => TcpListener::bind((name, *port)),
    }
}
