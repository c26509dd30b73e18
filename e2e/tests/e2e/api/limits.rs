//! Past each limit a client gets a quick Status or a closed stream, and the others go on.

use chandler_apiserver::Limits;
use chandler_crds::RowSink;
use chandler_e2e::prelude::*;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::direct::{Direct, provisions};
use super::embedded::{ECHO, Embedded, Setup, row};

async fn limited(bed: &Bed, limits: Limits) -> Result<(Embedded, Direct)> {
    let server = Setup { limits, ..Setup::default() }.serving(bed, &[]).await?;
    let client = Direct::admin(bed, server.port).await?;
    Ok((server, client))
}

/// Puts more than the buffers of two sockets and a proxy can hold.
fn flood(bed: &Bed, server: &Embedded) -> Result<()> {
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
