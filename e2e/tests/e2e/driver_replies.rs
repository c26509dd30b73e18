//! Replies that are odd on the wire, made by a relay between Chandler and the test driver.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Instant;

use bytes::Bytes;
use chandler_e2e::prelude::*;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

const CONNECTED: &str = "connected to the CSI driver";

/// A call that the driver has answered, for a test to change.
struct Exchange {
    method: String,
    request: Bytes,
    headers: HeaderMap,
    body: Bytes,
    trailers: HeaderMap,
    /// Closes the connection that the call came on.
    hang_up: CancellationToken,
}

impl Exchange {
    /// Whether this is CreateVolume for a class that [`marked`] made.
    fn creates(&self, mark: &str) -> bool {
        let mark = format!("marked-{mark}");
        self.method.ends_with("/CreateVolume")
            && memchr::memmem::find(&self.request, mark.as_bytes()).is_some()
    }

    fn fail(&mut self, fields: &[(&'static str, &[u8])]) -> Result<()> {
        self.body.clear();
        self.trailers.clear();
        for (name, value) in fields {
            self.trailers.insert(*name, HeaderValue::from_bytes(value)?);
        }
        Ok(())
    }
}

type Edit = Arc<dyn Fn(&mut Exchange) -> Result<()> + Send + Sync>;

struct Relay {
    socket: PathBuf,
    /// While set, every connection is closed soon after it was made.
    flaky: Arc<AtomicBool>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    fn start(
        bed: &Bed,
        edit: impl Fn(&mut Exchange) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (socket, flaky) = (bed.dir.join("relay.sock"), Arc::<AtomicBool>::default());
        let (listener, driver) = (UnixListener::bind(&socket)?, bed.socket.clone());
        let (edit, is_flaky): (Edit, _) = (Arc::new(edit), flaky.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(serve(stream, driver.clone(), edit.clone(), is_flaky.clone()));
            }
        });
        Ok(Self { socket, flaky, _task: AbortOnDropHandle::new(task) })
    }

    async fn chandler(&self, bed: &Bed) -> Result<Replica> {
        bed.add_node("n1", "a").await?;
        let flags =
            ["--leader-election", "--retry-interval-start=100ms", "--retry-interval-max=1s"];
        let chandler = bed.chandler().socket(&self.socket).args(flags).start().await?;
        chandler.ready().await?;
        Ok(chandler)
    }
}

async fn serve(stream: UnixStream, driver: PathBuf, edit: Edit, flaky: Arc<AtomicBool>) {
    let hang_up = CancellationToken::new();
    let service = service_fn(|request| {
        let (driver, edit, hang_up) = (driver.clone(), edit.clone(), hang_up.clone());
        async move {
            let mut exchange = ask(driver, request, hang_up.clone()).await?;
            edit(&mut exchange)?;
            ensure!(!hang_up.is_cancelled(), "the connection is closing");
            let frames = [Frame::data(exchange.body), Frame::trailers(exchange.trailers)];
            let frames = futures::stream::iter(frames.map(Ok::<_, Infallible>));
            let mut response = Response::new(StreamBody::new(frames));
            *response.headers_mut() = exchange.headers;
            anyhow::Ok(response)
        }
    });
    let dies = async {
        loop {
            // Long enough for the calls that set up a connection, also on a busy machine.
            tokio::time::sleep(Duration::from_millis(500)).await;
            if flaky.load(Ordering::Relaxed) {
                break;
            }
        }
    };
    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    tokio::select! {
        biased;
        () = hang_up.cancelled() => {}
        () = dies => {}
        _ = server.serve_connection(TokioIo::new(stream), service) => {}
    }
}

async fn ask(
    driver: PathBuf,
    request: Request<Incoming>,
    hang_up: CancellationToken,
) -> Result<Exchange> {
    let (head, request) = request.into_parts();
    let (method, request) = (head.uri.path().to_owned(), request.collect().await?.to_bytes());
    let stream = TokioIo::new(UnixStream::connect(driver).await?);
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await?;
    tokio::spawn(connection);
    let response = sender.send_request(Request::from_parts(head, Full::new(request.clone())));
    let (head, body) = response.await?.into_parts();
    let body = body.collect().await?;
    let trailers = body.trailers().unwrap_or(&head.headers).clone();
    let headers = HeaderMap::from_iter([(http::header::CONTENT_TYPE, "application/grpc".parse()?)]);
    Ok(Exchange { method, request, headers, body: body.to_bytes(), trailers, hang_up })
}

/// Makes a class and a claim called `mark`, whose requests [`Exchange::creates`] can tell.
async fn marked(bed: &Bed, mark: &str) -> Result<()> {
    let parameters = json!({"parameters": {"mark": format!("marked-{mark}")}});
    bed.create(bed.class(mark).with(parameters)).await?;
    bed.create(bed.claim(mark, mark, "1Gi")).await.map(drop)
}

fn connections(chandler: &Replica) -> usize {
    chandler.log().matches(CONNECTED).count()
}

/// A gRPC frame with `message` in gzip's format, as one stored block.
fn gzip_frame(message: &[u8]) -> Result<Bytes> {
    let step = |crc: u32, _| if crc & 1 == 1 { (crc >> 1) ^ 0xEDB8_8320 } else { crc >> 1 };
    let crc = !message.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), step));
    let length = u16::try_from(message.len())?;
    let mut gzip = vec![0x1F, 0x8B, 8, 0, 0, 0, 0, 0, 0, 0xFF, 1];
    gzip.extend(length.to_le_bytes());
    gzip.extend((!length).to_le_bytes());
    gzip.extend(message);
    gzip.extend(crc.to_le_bytes());
    gzip.extend(u32::from(length).to_le_bytes());
    Ok([&[1][..], &u32::try_from(gzip.len())?.to_be_bytes(), &gzip].concat().into())
}

#[test]
fn replies_that_are_gzipped_unasked_are_read() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let relay = Relay::start(bed, |exchange| {
            if let Some(message) = exchange.body.get(5..) {
                exchange.body = gzip_frame(message)?;
                exchange.headers.insert("grpc-encoding", "gzip".parse()?);
            }
            Ok(())
        })?;
        let _chandler = relay.chandler(bed).await?;
        marked(bed, "data").await?;
        bed.bound("data").await.map(drop)
    })
}

#[test]
fn the_drivers_code_survives_bad_details_and_a_message_that_is_not_utf8() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let relay = Relay::start(bed, |exchange| {
            if exchange.creates("details") {
                exchange.fail(&[
                    ("grpc-status", b"10"),
                    ("grpc-message", b"pool%20busy"),
                    ("grpc-status-details-bin", b"not base64!"),
                ])?;
            } else if exchange.creates("latin") {
                exchange
                    .fail(&[("grpc-status", b"4"), ("grpc-message", b"d%E9lai d\xE9pass%E9")])?;
            }
            Ok(())
        })?;
        let _chandler = relay.chandler(bed).await?;
        for (claim, text) in [
            ("details", "code = Aborted desc = pool busy"),
            ("latin", "code = DeadlineExceeded desc = d\u{FFFD}lai d\u{FFFD}pass\u{FFFD}"),
        ] {
            marked(bed, claim).await?;
            bed.event_saying(claim, "ProvisioningFailed", text).await?;
        }
        Ok(())
    })
}

#[test]
fn a_volume_whose_reply_had_an_unreadable_status_is_not_leaked() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let mended = Arc::new(AtomicBool::new(false));
        let is_mended = mended.clone();
        let relay = Relay::start(bed, move |exchange| {
            if exchange.creates("data") && !is_mended.load(Ordering::Relaxed) {
                exchange.fail(&[("grpc-status", b"fine")])?;
            }
            Ok(())
        })?;
        let _chandler = relay.chandler(bed).await?;
        marked(bed, "data").await?;
        bed.event_saying("data", "ProvisioningFailed", "code = Unavailable").await?;
        assert_eq!(driver.volumes().await?.len(), 1);

        bed.delete(CLAIM, "data").await?;
        bed.gone(CLAIM, "data").await?;
        mended.store(true, Ordering::Relaxed);
        wait("the volume to be deleted", async || Ok(driver.volumes().await?.is_empty())).await
    })
}

#[test]
fn an_error_text_of_two_megabytes_is_an_error_like_any_other() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let relay = Relay::start(bed, |exchange| {
            if exchange.creates("wordy") {
                exchange.fail(&[("grpc-status", b"13"), ("grpc-message", &vec![b'x'; 2 << 20])])?;
            }
            Ok(())
        })?;
        let chandler = relay.chandler(bed).await?;
        marked(bed, "wordy").await?;
        bed.event_saying("wordy", "ProvisioningFailed", "code = Internal desc = xxx").await?;
        marked(bed, "other").await?;
        bed.bound("other").await?;
        assert_eq!(connections(&chandler), 1);
        Ok(())
    })
}

#[test]
fn a_reply_that_always_breaks_its_connection_fails_only_its_own_call() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let breaks = Arc::new(AtomicUsize::new(0));
        let counter = breaks.clone();
        let relay = Relay::start(bed, move |exchange| {
            if exchange.creates("poison") {
                exchange.hang_up.cancel();
                counter.fetch_add(1, Ordering::Relaxed);
            }
            Ok(())
        })?;
        let chandler = relay.chandler(bed).await?;
        let broken = || breaks.load(Ordering::Relaxed);
        marked(bed, "poison").await?;
        wait("a second attempt", async || Ok(broken() >= 2)).await?;

        // This call stays open while the other claim breaks two more connections.
        let held = Fault::on(Method::CreateVolume).parameter("mark", "marked-slow").hold_reply();
        let held = driver.inject(held).await?;
        marked(bed, "slow").await?;
        let name = format!("pvc-{}", bed.get(CLAIM, "slow").await?.uid());
        wait("the slow call", async || Ok(driver.volume(&name).await?.is_some())).await?;
        let before = broken();
        wait("two more attempts", async || Ok(broken() >= before + 2)).await?;
        driver.clear(held).await?;
        bed.bound("slow").await?;

        let calls = driver.calls_of(Method::CreateVolume).await?;
        assert_eq!(calls.iter().filter(|call| call.volume == name).count(), 1);
        assert_eq!(connections(&chandler), 1);
        Ok(())
    })
}

#[test]
fn reconnects_back_off_while_connections_die_young_and_the_leader_stays() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let relay = Relay::start(bed, |_| Ok(()))?;
        let chandler = relay.chandler(bed).await?;
        marked(bed, "first").await?;
        bed.bound("first").await?;
        let leaders = async || {
            let leases = bed.list(LEASE).await?;
            let leader = |lease: &Value| {
                ["holderIdentity", "acquireTime"].map(|field| lease["spec"][field].clone())
            };
            anyhow::Ok(Vec::from_iter(leases.iter().map(leader)))
        };
        wait("all three Leases", async || Ok(leaders().await?.len() == 3)).await?;
        let before = leaders().await?;

        // The gaps before the last three are a second each. Load only makes them longer.
        relay.flaky.store(true, Ordering::Relaxed);
        wait("nine connections", async || Ok(connections(&chandler) >= 9)).await?;
        let (started, seen) = (Instant::now(), connections(&chandler));
        wait("three more", async || Ok(connections(&chandler) >= seen + 3)).await?;
        ensure!(started.elapsed() >= Duration::from_secs(2), "it took {:?}", started.elapsed());

        relay.flaky.store(false, Ordering::Relaxed);
        marked(bed, "second").await?;
        bed.bound("second").await?;
        assert_eq!(leaders().await?, before);
        Ok(())
    })
}
