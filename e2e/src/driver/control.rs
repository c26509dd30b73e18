//! The control socket's protocol: one JSON command and one JSON answer for each connection.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

use super::{Fault, FaultId};

#[derive(Serialize, Deserialize)]
pub(super) enum Command {
    Ping,
    Inject(Box<Fault>),
    /// One fault, or all.
    Clear(Option<FaultId>),
    Stop(String),
    Resume(String),
}

type Answer = Result<Option<FaultId>, String>;

pub(super) async fn ask(socket: &Path, command: Command) -> Result<Option<FaultId>> {
    let connection = UnixStream::connect(socket).await;
    let mut stream = connection.with_context(|| format!("connect to {}", socket.display()))?;
    send(&mut stream, &command).await?;
    receive::<Answer>(&mut stream).await?.map_err(|refusal| anyhow!(refusal))
}

pub(super) async fn answer(
    mut stream: UnixStream,
    obey: impl AsyncFnOnce(Command) -> Result<Option<FaultId>>,
) -> Result<()> {
    let command = receive(&mut stream).await?;
    let answer: Answer = obey(command).await.map_err(|error| format!("{error:#}"));
    send(&mut stream, &answer).await
}

async fn send(stream: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    stream.write_all(&serde_json::to_vec(message)?).await?;
    Ok(stream.shutdown().await?)
}

async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> Result<T> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).await?;
    Ok(serde_json::from_slice(&bytes)?)
}
