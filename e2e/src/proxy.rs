//! A loopback TCP proxy that a test can stall, cut or silence.

use std::net::Ipv4Addr;
use std::pin::pin;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Open,
    Stalled,
}

/// How the open connections end.
#[derive(Clone, Copy, PartialEq)]
enum Cut {
    Close,
    Silence,
}

/// Forwards each connection to the first of its backends that accepts it, as a Service would.
pub struct Proxy {
    /// The port that it listens on.
    pub port: u16,
    flow: watch::Sender<Flow>,
    cuts: watch::Sender<Cut>,
    task: JoinHandle<()>,
}

impl Proxy {
    /// Starts a proxy to these loopback ports.
    pub async fn to(backends: &[u16]) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let port = listener.local_addr()?.port();
        let flow = watch::Sender::new(Flow::Open);
        let cuts = watch::Sender::new(Cut::Close);
        let serving = serve(listener, backends.to_vec(), flow.subscribe(), cuts.subscribe());
        Ok(Self { port, flow, cuts, task: tokio::spawn(serving) })
    }

    /// Holds back all bytes in both directions. Connections stay open, and new ones are accepted.
    pub fn stall(&self) {
        self.flow.send_replace(Flow::Stalled);
    }

    /// Delivers what was held back, and goes on.
    pub fn resume(&self) {
        self.flow.send_replace(Flow::Open);
    }

    /// Closes every open connection, dropping what was held back. New ones are still accepted.
    pub fn cut(&self) {
        self.cuts.send_replace(Cut::Close);
    }

    /// Lets every open connection go silent for good, as when a firewall forgets it. New ones work.
    pub fn silence(&self) {
        self.cuts.send_replace(Cut::Silence);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn serve(
    listener: TcpListener,
    backends: Vec<u16>,
    flow: watch::Receiver<Flow>,
    mut cuts: watch::Receiver<Cut>,
) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        cuts.mark_unchanged();
        let mut cuts = cuts.clone();
        let forwarding = forward(client, backends.clone(), flow.clone());
        connections.spawn(async move {
            let mut forwarding = pin!(forwarding);
            tokio::select! {
                biased;
                _ = cuts.changed() => {}
                _ = &mut forwarding => return,
            }
            // The sockets stay open for as long as `forwarding` is kept.
            cuts.wait_for(|cut| *cut == Cut::Close).await.ok();
        });
    }
}

async fn forward(client: TcpStream, backends: Vec<u16>, flow: watch::Receiver<Flow>) -> Result<()> {
    let addresses: Vec<_> =
        backends.iter().map(|&port| (Ipv4Addr::LOCALHOST, port).into()).collect();
    let server = TcpStream::connect(addresses.as_slice()).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (from_client, to_client) = client.into_split();
    let (from_server, to_server) = server.into_split();
    let up = pump(from_client, to_server, flow.clone());
    tokio::try_join!(up, pump(from_server, to_client, flow))?;
    Ok(())
}

async fn pump(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    mut flow: watch::Receiver<Flow>,
) -> Result<()> {
    let mut buffer = vec![0; 16 << 10];
    loop {
        let length = from.read(&mut buffer).await?;
        flow.wait_for(|flow| *flow == Flow::Open).await?;
        if length == 0 {
            return Ok(to.shutdown().await?);
        }
        to.write_all(&buffer[..length]).await?;
    }
}
