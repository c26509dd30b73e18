//! Opens listening sockets.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};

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

fn open(Endpoint { host, port }: &Endpoint) -> io::Result<TcpListener> {
    match host.as_deref() {
        Some(host) if !host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified()) => {
            TcpListener::bind((host, *port))
        }
        // As in Go, "every address" means both families wherever the kernel has IPv6.
        _ => TcpListener::bind((Ipv6Addr::UNSPECIFIED, *port))
            .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port))),
    }
}
