//! `chandler ui`: one live page on loopback.
//!
//! Watches fill a [`mirror`] of the API's rows. The [`server`] renders the page's sections from it,
//! and pushes each one again when it has changed. All that the user has chosen is in the URL.

mod address;
mod claims;
mod drivers;
mod follow;
mod mirror;
mod page;
mod pools;
mod server;
#[cfg(test)]
mod tests;

use std::io::{self, IsTerminal, Write};
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::rand::SystemRandom;
use tempfile::NamedTempFile;
use tokio::net::TcpListener;
use tokio::sync::watch;

use self::mirror::Mirror;
use crate::reader::Reader;

pub struct Settings {
    pub port: u16,
    pub no_browser: bool,
    /// The only namespace whose rows are watched.
    pub namespace: Option<String>,
    pub cluster: String,
}

/// What the watches and the server share.
struct App {
    reader: Reader,
    settings: Settings,
    token: String,
    mirror: watch::Sender<Mirror>,
}

/// Serves the page until Ctrl-C.
pub async fn run(reader: Reader, settings: Settings) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, settings.port)).await;
    let listener =
        listener.with_context(|| format!("cannot listen on 127.0.0.1:{}", settings.port))?;
    let random = ring::rand::generate(&SystemRandom::new())
        .map_err(|_| anyhow!("the system gives no random numbers"))?;
    let token = BASE64_URL_SAFE_NO_PAD.encode::<[u8; 18]>(random.expose());
    let address = format!("http://{}/{token}/", listener.local_addr()?);

    writeln!(io::stdout(), "{address}")?;
    let mut _redirect = None;
    if io::stdout().is_terminal() {
        writeln!(
            io::stderr(),
            "Whoever has this address sees what you see. Ctrl-C stops the page."
        )?;
        if !settings.no_browser {
            match open_browser(&address) {
                Ok(file) => _redirect = Some(file),
                Err(error) => {
                    writeln!(io::stderr(), "Open it yourself, since no browser started: {error}")?
                }
            }
        }
    }

    let app = Arc::new(App { reader, settings, token, mirror: watch::Sender::default() });
    tokio::select! {
        never = follow::run(&app) => match never {},
        outcome = axum::serve(listener, server::router(app.clone())) => Ok(outcome?),
        outcome = tokio::signal::ctrl_c() => Ok(outcome?),
    }
}

/// Every local user can read a browser's command line, so the token goes in a private file.
fn open_browser(address: &str) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::with_suffix("-chandler.html")?;
    writeln!(file, r#"<!doctype html><meta http-equiv="refresh" content="0;url={address}">"#)?;
    open::that_detached(file.path())?;
    Ok(file)
}
