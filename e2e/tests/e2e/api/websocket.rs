//! Watches over WebSocket, from a WebSocket library.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use chandler_apiserver::Limits;
use chandler_crds::RowSink;
use chandler_e2e::prelude::*;
use chandler_e2e::wait::DEADLINE;
use futures::{SinkExt, StreamExt};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role};

use super::direct::{Credential, Direct, everywhere, provisions};
use super::embedded::{Embedded, Setup, row};
use super::limits::flood;

const ORIGIN: (&str, &str) = ("origin", "https://dashboard.example");
const PROTOCOL: &str = "sec-websocket-protocol";
const VERSION: &str = "sec-websocket-version";
/// The subprotocol that dashboards offer beside their token.
const BINARY: &str = "base64.binary.k8s.io";

type Headers<'a> = [(&'static str, &'a str)];

struct Socket {
    stream: WebSocketStream<TokioIo<Upgraded>>,
    protocol: Option<String>,
}

/// Asks for a watch over WebSocket, and returns the socket or the status of the refusal.
async fn dial(client: &Direct, url: &str, headers: &Headers<'_>) -> Result<Result<Socket, u16>> {
    let mut client = client.with("connection", "Upgrade")?.with("upgrade", "websocket")?;
    client = client.with("sec-websocket-key", "MDEyMzQ1Njc4OWFiY2RlZg==")?;
    if headers.iter().all(|(name, _)| *name != VERSION) {
        client = client.with(VERSION, "13")?;
    }
    for (name, value) in headers {
        client = client.with(name, value)?;
    }
    let response = client.open("GET", url, "").await?;
    if response.status() != 101 {
        return Ok(Err(response.status().as_u16()));
    }
    let protocol = response.headers().get(PROTOCOL).map(|name| name.to_str()).transpose()?;
    let protocol = protocol.map(str::to_owned);
    let connection = TokioIo::new(hyper::upgrade::on(response).await?);
    let stream = WebSocketStream::from_raw_socket(connection, Role::Client, None).await;
    Ok(Ok(Socket { stream, protocol }))
}

impl Socket {
    async fn open(client: &Direct, url: &str, headers: &Headers<'_>) -> Result<Self> {
        dial(client, url, headers).await?.map_err(|code| anyhow::anyhow!("{url} gave {code}"))
    }

    async fn next(&mut self) -> Result<Message> {
        let message = timeout(DEADLINE, self.stream.next()).await.context("no message came")?;
        Ok(message.context("the socket has ended")??)
    }

    /// The next message in brief: an event's type and what it is about, or a control frame.
    async fn brief(&mut self) -> Result<String> {
        let text = match self.next().await? {
            Message::Text(text) => text,
            Message::Ping(_) => return Ok("ping".into()),
            Message::Pong(data) => return Ok(format!("pong {}", str::from_utf8(&data)?)),
            Message::Close(Some(frame)) => {
                // This sends our half of the closing handshake, if the server still listens.
                let _ = self.stream.flush().await;
                return Ok(format!("close {}", frame.code));
            }
            other => bail!("unexpected {other:?}"),
        };
        ensure!(text.ends_with("}\n"), "{text:?} does not end its line");
        let event: Value = serde_json::from_str(&text)?;
        let about = match event.text("/object/kind") {
            "Status" => event["object"]["code"].to_string(),
            "Table" => format!("Table {}", event.text("/object/rows/0/cells/0")),
            _ => event["object"].name().to_owned(),
        };
        Ok(format!("{} {about}", event.text("/type")))
    }

    /// All messages up to the close frame.
    async fn rest(mut self) -> Result<Vec<String>> {
        let mut seen = vec![self.brief().await?];
        while !seen.iter().any(|message| message.starts_with("close")) {
            seen.push(self.brief().await.with_context(|| format!("after {seen:?}"))?);
        }
        Ok(seen)
    }
}

fn token_protocol(token: &str) -> String {
    format!("base64url.bearer.authorization.k8s.io.{}", BASE64_URL_SAFE_NO_PAD.encode(token))
}

/// An account that may watch ConfigMaps and Provisions in the bed's namespace.
pub async fn viewer(bed: &Bed) -> Result<Account> {
    let rights = Rights(Default::default()).with_local("", "configmaps", "watch");
    bed.account("viewer", &rights.with_local(&bed.api_group, "provisions", "watch")).await
}

fn watch_url(bed: &Bed) -> String {
    provisions(bed) + "?watch=1"
}

async fn watchers(server: &Embedded, count: f64) -> Result<()> {
    wait(&format!("{count} watchers"), async || Ok(server.metric("watchers", &[])? == count)).await
}

/// The same expectations hold for a built-in resource, and for ours by either way.
#[test]
fn handshakes_and_frames_are_those_of_a_built_in_resource() -> Result<()> {
    Bed::test(async |bed| {
        let server = Setup::default().serving(bed, &["a", "b"]).await?;
        bed.register_api(server.port).await?;
        for name in ["a", "b"] {
            bed.create(CONFIG_MAP.named(name)).await?;
        }
        let token = token_protocol(&viewer(bed).await?.token);
        let offer = format!("{token}, {BINARY}");
        let usual = [ORIGIN, (PROTOCOL, offer.as_str())];

        let check = async |client: Direct, path: String, all: String| -> Result<()> {
            let url = format!("{path}?watch=1&fieldSelector=metadata.name!=kube-root-ca.crt");
            let refusals: [(&Headers, u16); 8] = [
                (&[ORIGIN], 403),
                (&[usual[1]], 403),
                (&[("origin", "null"), usual[1]], 403),
                (&[ORIGIN, usual[1], (VERSION, "8")], 400),
                (&[ORIGIN, (PROTOCOL, &format!("{offer}, another"))], 400),
                (&[ORIGIN, (PROTOCOL, &token)], 401),
                (&[ORIGIN, (PROTOCOL, &format!("{token}, {offer}"))], 401),
                (&[ORIGIN, (PROTOCOL, &format!("{}, {BINARY}", token_protocol("wrong")))], 401),
            ];
            for (index, (headers, code)) in refusals.into_iter().enumerate() {
                assert_eq!(dial(&client, &url, headers).await?.err(), Some(code), "{path} {index}");
            }
            assert_eq!(dial(&client, &format!("{all}?watch=1"), &usual).await?.err(), Some(403));
            let invalid = format!("{url}&labelSelector=(");
            assert_eq!(dial(&client, &invalid, &usual).await?.err(), Some(400));

            let mut socket = Socket::open(&client, &url, &usual).await?;
            assert_eq!(socket.protocol.as_deref(), Some(BINARY));
            let mut initial = [socket.brief().await?, socket.brief().await?];
            initial.sort();
            assert_eq!(initial, ["ADDED a", "ADDED b"], "{path}");
            socket.stream.send(Message::text("ignored")).await?;
            socket.stream.send(Message::Ping("there?".into())).await?;
            assert_eq!(socket.brief().await?, "pong there?", "{path}");
            let normal = CloseFrame { code: 1000.into(), reason: "".into() };
            socket.stream.close(Some(normal)).await?;
            assert_eq!(socket.rest().await?, ["close 1000"], "{path}");

            let table = ("accept", "application/json;as=Table;v=v1;g=meta.k8s.io");
            let short = format!("{path}?watch=1&fieldSelector=metadata.name=a&timeoutSeconds=2");
            let socket = Socket::open(&client, &short, &[ORIGIN, usual[1], table]).await?;
            assert_eq!(socket.rest().await?, ["ADDED Table a", "close 1000"], "{path}");
            Ok(())
        };
        let client = async |port| Direct::new(bed, port, Credential::None).await;
        let all = everywhere(bed, "provisions");
        tokio::try_join!(
            check(
                client(bed.cluster.port).await?,
                bed.path(CONFIG_MAP),
                "/api/v1/configmaps".into()
            ),
            check(client(bed.cluster.port).await?, provisions(bed), all.clone()),
            check(client(server.port).await?, provisions(bed), all),
        )?;

        // No version is too old for a built-in resource while the cluster is young.
        let too_old = watch_url(bed) + "&resourceVersion=1";
        let socket = Socket::open(&client(bed.cluster.port).await?, &too_old, &usual).await?;
        assert_eq!(socket.rest().await?, ["ERROR 410", "close 1000"]);
        watchers(&server, 0.0).await
    })
}

#[test]
fn a_page_of_another_origin_cannot_borrow_a_client_certificate_on_the_port() -> Result<()> {
    Bed::test(async |bed| {
        let server = Setup::default().serving(bed, &[]).await?;
        let (admin, url) = (Direct::admin(bed, server.port).await?, watch_url(bed));
        let own = format!("https://127.0.0.1:{}", server.port);
        assert_eq!(Socket::open(&admin, &url, &[("origin", &own)]).await?.protocol, None);
        assert_eq!(dial(&admin, &url, &[ORIGIN]).await?.err(), Some(403));
        // The certificate comes first, so a token beside it is neither checked nor repeated.
        let unused = [("origin", own.as_str()), (PROTOCOL, &token_protocol("unused"))];
        assert_eq!(Socket::open(&admin, &url, &unused).await?.protocol, None);

        let offer = format!("{}, {BINARY}", token_protocol(&viewer(bed).await?.token));
        let with_token = [ORIGIN, (PROTOCOL, offer.as_str())];
        Socket::open(&admin, &url, &with_token).await?;
        let all = everywhere(bed, "provisions?watch=1");
        assert_eq!(dial(&admin, &all, &with_token).await?.err(), Some(403));
        Ok(())
    })
}

#[test]
fn sockets_through_a_standby_count_as_watches_and_close_when_a_replica_steps_down() -> Result<()> {
    Bed::test(async |bed| {
        let limits = Limits { watchers: 16, ..Limits::default() };
        let leader = Setup { name: "leader", limits, ..Setup::default() };
        let leader = leader.serving(bed, &[]).await?;
        // Fewer than the sockets below, each of which kube-apiserver gives a connection.
        let limits = Limits { connections: 12, ..Limits::default() };
        let standby = Setup { name: "standby", limits, ..Setup::default() }.start(bed).await?;
        standby.follow(leader.port);
        bed.register_api(standby.port).await?;
        let (url, token) = (watch_url(bed), viewer(bed).await?.token);
        let tenant = Direct::new(bed, bed.cluster.port, Credential::Token(&token)).await?;
        let admin = Direct::admin(bed, bed.cluster.port).await?;

        let _plain = tenant.watch(&provisions(bed), "").await?;
        let mut sockets = Vec::new();
        for (client, share) in [(&tenant, 3), (&admin, 12)] {
            for _ in 0..share {
                sockets.push(Socket::open(client, &url, &[ORIGIN]).await?);
            }
            assert_eq!(dial(client, &url, &[ORIGIN]).await?.err(), Some(429));
        }
        leader.store.put(row(bed, "data", "")?);
        for socket in &mut sockets {
            assert_eq!(socket.brief().await?, "ADDED data");
        }
        sockets.truncate(2);
        watchers(&leader, 3.0).await?;

        standby.leader.send_replace(None);
        for socket in sockets {
            assert_eq!(socket.rest().await?, ["close 1000"]);
        }
        assert_eq!(dial(&tenant, &url, &[ORIGIN]).await?.err(), Some(429));

        standby.store.open(2, Vec::new());
        let socket = Socket::open(&tenant, &url, &[ORIGIN]).await?;
        standby.shutdown.cancel();
        let Embedded { task, .. } = standby;
        timeout(DEADLINE, task).await???;
        assert_eq!(socket.rest().await?, ["close 1000"]);
        Ok(())
    })
}

#[test]
fn a_client_that_sends_too_much_or_does_not_read_is_cut_off_and_a_quiet_one_is_not() -> Result<()> {
    Bed::test(async |bed| {
        let short = Duration::from_secs(2);
        let limits = Limits { stall_time: short, idle_time: short, ..Limits::default() };
        let server = Setup { limits, ..Setup::default() }.serving(bed, &[]).await?;
        let token = viewer(bed).await?.token;
        let client = Direct::new(bed, server.port, Credential::Token(&token)).await?;
        let only_last = watch_url(bed) + "&fieldSelector=metadata.name=last";
        let mut quiet = Socket::open(&client, &only_last, &[ORIGIN]).await?;

        let mut wordy = Socket::open(&client, &only_last, &[ORIGIN]).await?;
        wordy.stream.send(Message::text("x".repeat(5000))).await?;
        assert_eq!(wordy.rest().await?.pop().as_deref(), Some("close 1008"));
        watchers(&server, 1.0).await?;

        let mut pinger = Socket::open(&client, &only_last, &[ORIGIN]).await?;
        let ping = Message::Ping(vec![0; 125].into());
        let pings = async { while pinger.stream.feed(ping.clone()).await.is_ok() {} };
        timeout(DEADLINE, pings).await.context("unread pongs pile up")?;

        let _unread = Socket::open(&client, &watch_url(bed), &[ORIGIN]).await?;
        flood(bed, &server)?;
        watchers(&server, 1.0).await?;

        assert_eq!(quiet.brief().await?, "ping");
        server.store.put(row(bed, "last", "")?);
        wait("the event after the pings", async || Ok(quiet.brief().await? == "ADDED last")).await
    })
}
