//! Carries unary gRPC calls to the driver.
//!
//! This sits directly on HTTP/2, because a tonic channel hides two things that matter here: the
//! moment when the connection is lost, and whether an `Internal` is the driver's answer or a
//! reply that broke on the way. Mistaking the second for the first would leak a volume.
//!
//! One bad reply can end an HTTP/2 connection, which must not look like a driver that is down.
//! So a connection that carries no calls tells whether the driver is there. Calls share a second
//! one, and once that has broken, each call gets a connection of its own.

use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use futures::FutureExt;
use futures::future::BoxFuture;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::reply;

/// Far above gRPC's usual 4 MiB: a driver may list every volume in one page.
const MAX_REPLY_BYTES: usize = 256 << 20;
/// An error's text travels in a header, and some drivers put a backend's whole output there.
/// This is what Go's gRPC client takes.
const MAX_HEADER_BYTES: u32 = 16 << 20;
/// A flag for compression, then the length.
const FRAME_HEADER_BYTES: usize = 5;

/// One connection.
pub trait Link: Send + Sync {
    /// Sends an encoded request to `method`. Any failure but the driver's own is `Unavailable`.
    fn call(
        &self,
        method: &'static str,
        request: Bytes,
        timeout: Duration,
    ) -> BoxFuture<'static, Result<Bytes, Status>>;
}

/// A connection, and a future that ends when it is lost.
pub type Dialed = (Arc<dyn Link>, BoxFuture<'static, ()>);

/// The way to reach a driver.
pub struct Transport {
    pub(super) address: String,
    pub(super) dial: Box<dyn Fn() -> BoxFuture<'static, io::Result<Dialed>> + Send + Sync>,
}

impl Transport {
    /// A driver behind a Unix socket.
    pub fn unix(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self::new(path.display().to_string(), move || dial_unix(path.clone()).boxed())
    }

    /// A driver behind `dial`, which fails with `InvalidInput` if `address` can never work.
    pub fn new(
        address: String,
        dial: impl Fn() -> BoxFuture<'static, io::Result<Dialed>> + Send + Sync + 'static,
    ) -> Self {
        Self { address, dial: Box::new(dial) }
    }
}

type Sender = http2::SendRequest<Full<Bytes>>;

async fn dial_unix(path: PathBuf) -> io::Result<Dialed> {
    let (idle, closed) = connect(&path).await?;
    let (shared, _) = connect(&path).await?;
    let unreachable = CancellationToken::new();
    let route = Route { path, shared, unreachable: unreachable.clone(), idle };
    let lost = unreachable.run_until_cancelled_owned(closed).map(drop).boxed();
    Ok((Arc::new(Http2(Arc::new(route))), lost))
}

/// Opens a connection. The future ends when it does.
async fn connect(path: &Path) -> io::Result<(Sender, BoxFuture<'static, ()>)> {
    let stream = UnixStream::connect(path).await.map_err(|error| explain(path, error))?;
    let (sender, connection) = http2::Builder::new(TokioExecutor::new())
        .max_header_list_size(MAX_HEADER_BYTES)
        .handshake(TokioIo::new(stream))
        .await
        .map_err(io::Error::other)?;
    Ok((sender, tokio::spawn(connection).map(drop).boxed()))
}

/// Tells a path that can never be a socket from a driver that is not up yet.
fn explain(path: &Path, error: io::Error) -> io::Error {
    let cause = match std::fs::metadata(path) {
        Ok(file) if file.is_dir() => "it is a directory",
        Ok(file) if !file.file_type().is_socket() => "it is not a socket",
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => "its parent is a file",
        _ if path.as_os_str().is_empty() => "the path is empty",
        _ => return error,
    };
    io::Error::new(io::ErrorKind::InvalidInput, cause)
}

/// The connections to one running driver.
struct Route {
    path: PathBuf,
    shared: Sender,
    /// Cancelled when the socket takes no further connection, which counts as a loss.
    unreachable: CancellationToken,
    /// The connection that carries no calls.
    idle: Sender,
}

impl Route {
    /// The connection for the next call.
    async fn sender(&self) -> io::Result<Sender> {
        if !self.shared.is_closed() {
            return Ok(self.shared.clone());
        }
        // Whoever listens now has not been probed, and may be another driver.
        if self.idle.is_closed() {
            return Err(io::Error::other("the connection is lost"));
        }
        let (own, _) = connect(&self.path).await.inspect_err(|_| self.unreachable.cancel())?;
        Ok(own)
    }
}

struct Http2(Arc<Route>);

impl Link for Http2 {
    fn call(
        &self,
        method: &'static str,
        request: Bytes,
        timeout: Duration,
    ) -> BoxFuture<'static, Result<Bytes, Status>> {
        let route = self.0.clone();
        let call = async move {
            let mut sender = route.sender().await.map_err(|error| broken(&error))?;
            let request = http::Request::post(format!("http://localhost{method}"))
                .header("content-type", "application/grpc")
                .header("te", "trailers")
                .header("grpc-timeout", grpc_timeout(timeout))
                .body(Full::new(frame(&request)?))
                .map_err(|error| broken(&error))?;
            let response = sender.send_request(request).await.map_err(|error| broken(&error))?;
            let (head, body) = response.into_parts();
            let body = Limited::new(body, MAX_REPLY_BYTES).collect().await;
            let body = body.map_err(|error| broken(&*error))?;
            let trailers = body.trailers().cloned();
            reply::read(&head, trailers.as_ref(), body.to_bytes())
        };
        call.boxed()
    }
}

fn broken(error: &dyn std::error::Error) -> Status {
    let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
    Status::unavailable(format!("no reply from the driver: {error}{cause}"))
}

/// The header takes at most eight digits. Rounding up lets our own timer go off first.
fn grpc_timeout(timeout: Duration) -> String {
    const MAX: u128 = 99_999_999;
    match timeout.as_nanos().div_ceil(1_000_000) {
        millis @ ..=MAX => format!("{millis}m"),
        millis => format!("{}S", millis.div_ceil(1000).min(MAX)),
    }
}

fn frame(message: &[u8]) -> Result<Bytes, Status> {
    let mut frame = BytesMut::with_capacity(FRAME_HEADER_BYTES + message.len());
    frame.put_u8(0);
    frame.put_u32(u32::try_from(message.len()).map_err(|error| broken(&error))?);
    frame.put_slice(message);
    Ok(frame.freeze())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_timeout_fits_the_header() {
        assert_eq!(grpc_timeout(Duration::from_micros(1500)), "2m");
        assert_eq!(grpc_timeout(Duration::from_hours(48)), "172800S");
        assert_eq!(grpc_timeout(Duration::MAX), "99999999S");
    }

    #[tokio::test]
    async fn a_path_that_can_never_be_a_socket_differs_from_an_absent_driver() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let kind = async |path: PathBuf| dial_unix(path).await.err().unwrap().kind();
        for path in ["src", "Cargo.toml", "Cargo.toml/csi.sock", &"x".repeat(200)] {
            assert_eq!(kind(root.join(path)).await, io::ErrorKind::InvalidInput, "{path}");
        }
        assert_eq!(kind("absent.sock".into()).await, io::ErrorKind::NotFound);
    }
}
