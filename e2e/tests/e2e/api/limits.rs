//! Past each limit a client gets a quick Status or a closed stream, and the others go on.

use chandler_apiserver::Limits;
use chandler_crds::RowSink;
use chandler_e2e::prelude::*;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpSocket, TcpStream};

use super::direct::{Credential, Direct, Events, provisions};
use super::embedded::{ECHO, Embedded, Setup, row};

async fn limited(bed: &Bed, limits: Limits) -> Result<(Embedded, Direct)> {
    let server = Setup { limits, ..Setup::default() }.serving(bed, &[]).await?;
    let client = Direct::admin(bed, server.port).await?;
    Ok((server, client))
}

/// Puts more than the buffers of two sockets and a proxy can hold.
pub fn flood(bed: &Bed, server: &Embedded) -> Result<()> {
    let message = "x".repeat(128 << 10);
    for index in 0..256 {
        server.store.put(row(bed, &format!("big-{index}"), &message)?);
    }
    Ok(())
}

async fn closes(mut socket: TcpStream) -> Result<()> {
    let read = tokio::time::timeout(chandler_e2e::wait::DEADLINE, socket.read_u8()).await;
    ensure!(read.context("the connection stays open")?.is_err(), "the server sent something");
    Ok(())
}

#[test]
fn oversized_headers_selectors_and_bodies_are_refused() -> Result<()> {
    Bed::test(async |bed| {
        let (_server, client) =
            limited(bed, Limits { body_bytes: 100, ..Limits::default() }).await?;
        let path = provisions(bed);
        for (terms, code) in [(1500, 200), (2500, 400)] {
            for selector in ["labelSelector=a=b", "fieldSelector=,,,"] {
                let (name, term) = selector.split_once('=').context("no name")?;
                let query = format!("{path}?{name}={}", vec![term; terms].join(","));
                assert_eq!(client.code(&query).await?, code, "{name} of {terms} terms");
            }
        }
        assert_eq!(client.send("POST", ECHO, &"x".repeat(100)).await?.code, 200);
        assert_eq!(client.send("POST", ECHO, &"x".repeat(101)).await?.json()["code"], 413);

        let padded = async |size| client.with("x-padding", &"x".repeat(size))?.code(&path).await;
        assert_eq!(padded(60 << 10).await?, 200);
        // The server may close before the client has finished sending.
        ensure!(matches!(padded(200 << 10).await, Ok(431) | Err(_)));
        assert_eq!(client.code(&path).await?, 200);
        Ok(())
    })
}

/// Runs curl with no credential against `path`. Unlike our own client, it can speak HTTP/2, send
/// a request line of any length, and send slowly.
fn curl(bed: &Bed, port: u16, path: &str) -> Result<std::process::Command> {
    let host = format!("{}:{port}", bed.service_host());
    let mut curl = chandler_e2e::keeper::command("curl")?;
    curl.args(["--silent", "--noproxy", "*", "--output", "/dev/null"]);
    curl.args(["--write-out", "%{http_version} %{http_code}"]);
    curl.arg("--resolve").arg(format!("{host}:127.0.0.1"));
    curl.arg("--cacert").arg(&bed.cluster.pki.serving.path).arg(format!("https://{host}{path}"));
    Ok(curl)
}

/// The protocol's version and the status, whatever became of the rest of the exchange.
async fn status(curl: std::process::Command) -> Result<String> {
    let output = tokio::process::Command::from(curl).kill_on_drop(true).output().await?;
    Ok(String::from_utf8(output.stdout)?)
}

#[test]
fn a_long_request_line_gets_414_or_431_over_http_1_and_431_over_http_2() -> Result<()> {
    Bed::test(async |bed| {
        let ask = async |server: &Embedded, protocol: &str, length: usize| {
            let mut curl = curl(bed, server.port, &format!("/livez?{}", "x".repeat(length)))?;
            curl.arg(protocol);
            status(curl).await
        };
        let (server, _) = limited(bed, Limits::default()).await?;
        assert_eq!(ask(&server, "--http1.1", 60_000).await?, "1.1 200");
        assert_eq!(ask(&server, "--http2", 60_000).await?, "2 200");
        let refusal = ask(&server, "--http1.1", 70_000).await?;
        ensure!(["1.1 414", "1.1 431"].contains(&refusal.as_str()), "{refusal}");

        // curl itself sends no more than 64 KiB of headers over HTTP/2.
        let (server, _) =
            limited(bed, Limits { header_bytes: 16 << 10, ..Limits::default() }).await?;
        assert_eq!(ask(&server, "--http2", 20_000).await?, "2 431");
        Ok(())
    })
}

#[test]
fn slow_senders_hold_up_only_large_bodies_and_only_for_a_time() -> Result<()> {
    Bed::test(async |bed| {
        let (body_bytes, stall_time) = (1 << 20, Duration::from_secs(10));
        let (server, client) =
            limited(bed, Limits { body_bytes, stall_time, ..Limits::default() }).await?;
        let large = "x".repeat(body_bytes);
        std::fs::write(bed.dir.join("large"), &large)?;
        let admin = bed.cluster.pki.client.issue_client("admin", &["system:masters"])?;
        let (certificate, key) = admin.write(&bed.dir, "slow")?;
        let mut senders = tokio::task::JoinSet::new();
        for _ in 0..2 {
            let mut curl = curl(bed, server.port, ECHO)?;
            curl.arg("--cert").arg(&certificate).arg("--key").arg(&key);
            curl.args(["--http1.1", "--limit-rate", "16k", "--request", "POST", "--upload-file"]);
            curl.arg(bed.dir.join("large"));
            senders.spawn(status(curl));
        }

        wait("a large body to find no room", async || {
            // The refusal may close the connection before the client has finished sending.
            let _ = client.send("POST", ECHO, &large).await;
            Ok(server.metric("rejected_total", &[("limit", "body_memory")])? > 0.0)
        })
        .await?;
        assert_eq!(client.send("POST", ECHO, "small").await?.code, 200);
        let cut_off = async || Ok(server.metric("requests_total", &[("code", "504")])? == 2.0);
        wait("the slow senders to be cut off", cut_off).await?;
        ensure!(client.send("POST", ECHO, &large).await?.text == format!("api got {large}"));
        Ok(())
    })
}

#[test]
fn bodies_that_wait_for_room_do_not_block_the_others_on_their_connection() -> Result<()> {
    Bed::test(async |bed| {
        let (leader, _) = limited(bed, Limits { body_bytes: 1 << 20, ..Limits::default() }).await?;
        let standby = Setup { name: "standby", ..Setup::default() }.start(bed).await?;
        standby.follow(leader.port);
        let (client, large) = (Direct::admin(bed, standby.port).await?, "x".repeat(1 << 20));
        let posts = (0..6).map(|_| client.send("POST", ECHO, &large));
        for reply in futures::future::try_join_all(posts).await? {
            ensure!(reply.text == format!("api got {large}"), "{:.200}", reply.text);
        }
        Ok(())
    })
}

/// A client of `port` as a service account of the bed's namespace that may read Provisions.
async fn tenant(bed: &Bed, name: &str, port: u16) -> Result<Direct> {
    let rights = Rights(Default::default()).with_local(&bed.api_group, "provisions", "list watch");
    Direct::new(bed, port, Credential::Token(&bed.account(name, &rights).await?.token)).await
}

/// Opens watches until one gets 429, or until there are `most`.
async fn all_watches(bed: &Bed, client: &Direct, most: usize) -> Result<Vec<Events>> {
    let mut watches = Vec::new();
    while watches.len() < most {
        match client.watch(&provisions(bed), "").await {
            Ok(watch) => watches.push(watch),
            Err(error) if chandler_e2e::rest::status_code(&error) == Some(429) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(watches)
}

#[test]
fn a_tenant_behind_kube_apiserver_gets_only_its_share_of_the_watches() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let chandler = bed.chandler().api().start().await?;
        bed.register_api(chandler.secure_port).await?;
        eventually("the rows", async || bed.rows("provisions").await).await?;

        let greedy = tenant(bed, "greedy", bed.cluster.port).await?;
        let watches = all_watches(bed, &greedy, 520).await?;
        assert_eq!(watches.len(), 512);
        let sibling = tenant(bed, "sibling", bed.cluster.port).await?;
        assert_eq!(all_watches(bed, &sibling, 1).await?.len(), 0);
        Direct::admin(bed, bed.cluster.port).await?.watch(&provisions(bed), "").await.map(drop)
    })
}

#[test]
fn a_tenant_has_one_share_of_the_leader_through_any_replica() -> Result<()> {
    Bed::test(async |bed| {
        let (leader, _) = limited(bed, Limits { watchers: 16, ..Limits::default() }).await?;
        let standby = Setup { name: "standby", ..Setup::default() }.start(bed).await?;
        standby.follow(leader.port);

        let watches = all_watches(bed, &tenant(bed, "greedy", standby.port).await?, 16).await?;
        assert_eq!(watches.len(), 4);
        let direct =
            tenant(bed, "greedy", leader.port).await?.with("x-chandler-tenant", "other")?;
        assert_eq!(all_watches(bed, &direct, 16).await?.len(), 0);
        let admin = Direct::admin(bed, standby.port).await?;
        assert_eq!(all_watches(bed, &admin, 16).await?.len(), 12);
        Ok(())
    })
}

#[test]
fn a_tenants_unread_lists_leave_room_for_other_requests() -> Result<()> {
    Bed::test(async |bed| {
        let (server, admin) = limited(bed, Limits { requests: 4, ..Limits::default() }).await?;
        flood(bed, &server)?;
        let greedy = tenant(bed, "greedy", server.port).await?;
        let mut unread = Vec::new();
        for code in [200, 200, 429, 429] {
            let reply = greedy.open("GET", &provisions(bed), "").await?;
            assert_eq!(reply.status(), code);
            unread.push(reply);
        }
        assert_eq!(admin.code(&(provisions(bed) + "?limit=1")).await?, 200);
        Ok(())
    })
}

#[test]
fn one_address_gets_only_its_share_of_the_connections() -> Result<()> {
    Bed::test(async |bed| {
        let limits =
            Limits { connections: 8, handshake_time: Duration::from_hours(1), ..Limits::default() };
        let (server, client) = limited(bed, limits).await?;
        wait("no connections", async || Ok(server.metric("connections", &[])? == 0.0)).await?;
        let mut silent = Vec::new();
        for _ in 0..8 {
            let socket = TcpSocket::new_v4()?;
            socket.bind(([127, 0, 0, 2], 0).into())?;
            silent.push(socket.connect(([127, 0, 0, 1], server.port).into()).await?);
        }
        assert_eq!(client.code("/apis").await?, 200);
        assert_eq!(server.metric("rejected_total", &[("limit", "connections")])?, 6.0);
        Ok(())
    })
}

#[test]
fn one_watcher_too_many_is_told_to_retry_until_a_place_is_free() -> Result<()> {
    Bed::test(async |bed| {
        let (server, client) = limited(bed, Limits { watchers: 2, ..Limits::default() }).await?;
        let path = provisions(bed);
        let (first, _second) = (client.watch(&path, "").await?, client.watch(&path, "").await?);

        let reply = client.get(&format!("{path}?watch=1")).await?;
        assert_eq!((reply.code, reply.json().text("/reason")), (429, "TooManyRequests"));
        assert_eq!(server.metric("rejected_total", &[("limit", "watchers")])?, 1.0);
        assert_eq!(client.code(&path).await?, 200);
        drop(first);
        eventually("a free place", async || client.watch(&path, "").await.map(drop)).await
    })
}

#[test]
fn too_many_requests_get_429_while_discovery_and_health_still_answer() -> Result<()> {
    Bed::test(async |bed| {
        let (server, client) = limited(bed, Limits { requests: 1, ..Limits::default() }).await?;
        flood(bed, &server)?;
        let unread = client.open("GET", &provisions(bed), "").await?;

        let one = provisions(bed) + "?limit=1";
        assert_eq!(client.code(&one).await?, 429);
        assert_eq!((client.code("/apis").await?, client.code("/readyz").await?), (200, 200));
        drop(unread);
        wait("a free place", async || Ok(client.code(&one).await? == 200)).await
    })
}

#[test]
fn a_watcher_that_never_reads_is_cut_off_and_holds_up_nobody() -> Result<()> {
    Bed::test(async |bed| {
        let limits = Limits { stall_time: Duration::from_secs(2), ..Limits::default() };
        let (server, client) = limited(bed, limits).await?;
        let path = provisions(bed);
        let _unread = client.open("GET", &format!("{path}?watch=1"), "").await?;
        let mut reader = client.watch(&path, "fieldSelector=metadata.name=last").await?;

        flood(bed, &server)?;
        server.store.put(row(bed, "last", "")?);
        reader.expect("ADDED").await?;
        wait("the cut", async || Ok(server.metric("watchers", &[])? == 1.0)).await?;
        server.store.remove(Some(&bed.namespace), "last");
        reader.expect("DELETED").await.map(drop)
    })
}

#[test]
fn a_stalled_watcher_behind_kube_apiserver_does_not_end_the_watches_beside_it() -> Result<()> {
    Bed::test(async |bed| {
        let stall_time = Duration::from_secs(1);
        let (server, _) = limited(bed, Limits { stall_time, ..Limits::default() }).await?;
        bed.register_api(server.port).await?;
        let (client, path) = (Direct::admin(bed, bed.cluster.port).await?, provisions(bed));
        let mut stalled = client.watch(&path, "").await?;
        let mut reader = client.watch(&path, "fieldSelector=metadata.name=last").await?;

        flood(bed, &server)?;
        stays(8 * stall_time, "both are open", async || Ok(server.metric("watchers", &[])? == 2.0))
            .await?;
        server.store.put(row(bed, "last", "")?);
        reader.expect("ADDED").await?;
        while let Ok(Some(event)) = stalled.next().await {
            ensure!(event["object"].name() != "last", "the stalled watch was kept");
        }
        wait("its place", async || Ok(server.metric("watchers", &[])? == 1.0)).await
    })
}

#[test]
fn one_connection_too_many_is_closed_at_once() -> Result<()> {
    Bed::test(async |bed| {
        let limits =
            Limits { connections: 2, handshake_time: Duration::from_hours(1), ..Limits::default() };
        let (server, client) = limited(bed, limits).await?;
        let connect = async || TcpStream::connect(("127.0.0.1", server.port)).await;
        wait("no connections", async || Ok(server.metric("connections", &[])? == 0.0)).await?;
        let silent = [connect().await?, connect().await?];

        closes(connect().await?).await?;
        assert_eq!(server.metric("rejected_total", &[("limit", "connections")])?, 1.0);
        drop(silent);
        wait("a free place", async || Ok(client.code("/livez").await? == 200)).await
    })
}

#[test]
fn silent_and_idle_connections_are_closed_and_a_quiet_watch_is_not() -> Result<()> {
    Bed::test(async |bed| {
        let short = Duration::from_secs(2);
        let limits = Limits { handshake_time: short, idle_time: short, ..Limits::default() };
        let (server, client) = limited(bed, limits).await?;
        let mut events = client.watch(&provisions(bed), "").await?;
        assert_eq!(client.code("/livez").await?, 200);

        closes(TcpStream::connect(("127.0.0.1", server.port)).await?).await?;
        let only_the_watch = async || Ok(server.metric("connections", &[])? == 1.0);
        wait("the idle connection to close", only_the_watch).await?;
        stays(4 * short, "the watch is open", only_the_watch).await?;
        server.store.put(row(bed, "late", "")?);
        events.expect("ADDED").await.map(drop)
    })
}
