//! A loopback TCP proxy that a test can delay, stall, cut or silence.

use std::net::Ipv4Addr;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep_until};

/// How many reads may be on their way in one direction. It is too many to slow a delayed stream.
const READS_UNDER_WAY: usize = 256;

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
        Self::distant(backends, Duration::ZERO).await
    }

    /// The same, with this much added to each round trip, half of it in each direction.
    pub async fn distant(backends: &[u16], round_trip: Duration) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let port = listener.local_addr()?.port();
        let flow = watch::Sender::new(Flow::Open);
        let cuts = watch::Sender::new(Cut::Close);
        let serving =
            serve(listener, backends.to_vec(), round_trip / 2, flow.subscribe(), cuts.subscribe());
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
    delay: Duration,
    flow: watch::Receiver<Flow>,
    mut cuts: watch::Receiver<Cut>,
) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        cuts.mark_unchanged();
        let mut cuts = cuts.clone();
        let forwarding = forward(client, backends.clone(), delay, flow.clone());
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

async fn forward(
    client: TcpStream,
    backends: Vec<u16>,
    delay: Duration,
    flow: watch::Receiver<Flow>,
) -> Result<()> {
    let addresses: Vec<_> =
        backends.iter().map(|&port| (Ipv4Addr::LOCALHOST, port).into()).collect();
    let server = TcpStream::connect(addresses.as_slice()).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (from_client, to_client) = client.into_split();
    let (from_server, to_server) = server.into_split();
    let up = pump(from_client, to_server, delay, flow.clone());
    tokio::try_join!(up, pump(from_server, to_client, delay, flow))?;
    Ok(())
}

/// Reads on while earlier bytes wait, so that the delays of a stream's pieces do not add up.
async fn pump(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    delay: Duration,
    mut flow: watch::Receiver<Flow>,
) -> Result<()> {
    let (sender, mut under_way) = mpsc::channel(if delay.is_zero() { 1 } else { READS_UNDER_WAY });
    let read = async move {
        let mut buffer = vec![0; 16 << 10];
        loop {
            let bytes = from.read(&mut buffer).await.map(|length| buffer[..length].to_vec());
            let is_last = !bytes.as_ref().is_ok_and(|bytes| !bytes.is_empty());
            if sender.send((Instant::now() + delay, bytes)).await.is_err() || is_last {
                return anyhow::Ok(());
            }
        }
    };
    let write = async {
        while let Some((due, bytes)) = under_way.recv().await {
            let bytes = bytes?;
            // Even a sleep that is over waits for the timer's next tick.
            if due > Instant::now() {
                sleep_until(due).await;
            }
            flow.wait_for(|flow| *flow == Flow::Open).await?;
            to.write_all(&bytes).await?;
        }
        Ok(to.shutdown().await?)
    };
    tokio::try_join!(read, write).map(drop)
}
