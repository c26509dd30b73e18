//! The wire protocol, through kube-apiserver's proxy.

use chandler_crds::RowSink;
use chandler_e2e::prelude::*;

use super::direct::{Direct, everywhere, provisions};
use super::embedded::{Setup, row};

const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

#[test]
fn a_closed_store_says_retry_while_the_api_stays_available() -> Result<()> {
    Bed::test(async |bed| {
        let server = Setup::default().start(bed).await?;
        bed.register_api(server.port).await?;
        let client = Direct::admin(bed, bed.cluster.port).await?;
        for (suffix, code) in [("", 503), ("/data", 503), ("?watch=1", 429)] {
            let reply = client.get(&(provisions(bed) + suffix)).await?;
            assert_eq!((reply.code, reply.json().text("/kind")), (code, "Status"));
            assert_eq!(reply.headers["retry-after"], "1");
        }
        server.store.open(1, Vec::new());
        assert_eq!(client.get(&provisions(bed)).await?.json()["items"], json!([]));
        Ok(())
    })
}

#[test]
fn each_mistake_gets_the_status_that_a_built_in_resource_gives() -> Result<()> {
    Bed::test(async |bed| {
        let server = Setup::default().serving(bed, &["data"]).await?;
        bed.register_api(server.port).await?;
        let client = Direct::admin(bed, bed.cluster.port).await?;
        let mistakes = [
            ("/absent", "*/*"),
            ("/absent/part", "*/*"),
            ("?labelSelector=a+b", "*/*"),
            ("?labelSelector=a+in+(b", "*/*"),
            ("?fieldSelector=spec.colour=red", "*/*"),
            ("?fieldSelector=metadata.name", "*/*"),
            ("?limit=many", "*/*"),
            ("?continue=nonsense", "*/*"),
            ("?resourceVersionMatch=Exact", "*/*"),
            ("?resourceVersion=0&resourceVersionMatch=Exact", "*/*"),
            ("?sendInitialEvents=true", "*/*"),
            ("?watch=1&sendInitialEvents=true", "*/*"),
            ("?watch=1&resourceVersionMatch=NotOlderThan", "*/*"),
            ("?includeObject=All", "application/json;as=Table;g=meta.k8s.io;v=v1"),
            ("", "text/html"),
            ("", METADATA),
        ];
        for (suffix, accept) in mistakes {
            let client = client.with("accept", accept)?;
            let ours = client.get(&(provisions(bed) + suffix)).await?.json();
            let theirs = client.get(&(bed.path(CONFIG_MAP) + suffix)).await?.json();
            for field in ["kind", "apiVersion", "status", "code", "reason"] {
                assert_eq!(ours[field], theirs[field], "{suffix} as {accept}: {ours} {theirs}");
            }
        }
        assert_eq!(client.code(&everywhere(bed, "provisions/data")).await?, 404);
        assert_eq!(client.send("DELETE", &(provisions(bed) + "/data"), "").await?.code, 405);
        Ok(())
    })
}

#[test]
fn a_metadata_client_lists_gets_and_watches() -> Result<()> {
    Bed::test(async |bed| {
        let server = Setup::default().serving(bed, &["data"]).await?;
        bed.register_api(server.port).await?;
        let (client, path) = (Direct::admin(bed, bed.cluster.port).await?, provisions(bed));
        let list = client.with("accept", METADATA_LIST)?.get(&path).await?.json();
        assert_eq!(list["kind"], "PartialObjectMetadataList");
        let client = client.with("accept", METADATA)?;
        let object = client.get(&format!("{path}/data")).await?.json();
        assert_eq!(list.items("/items"), std::slice::from_ref(&object));
        ensure!(object["kind"] == "PartialObjectMetadata" && object["spec"].is_null());

        let streamed =
            "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=1";
        let mut events = client.watch(&path, streamed).await?;
        assert_eq!(events.expect("ADDED").await?, object);
        let bookmark = events.expect("BOOKMARK").await?;
        assert_eq!(bookmark.annotation("k8s.io/initial-events-end"), Some("true"));
        server.store.put(row(bed, "data", "changed")?);
        assert_eq!(events.expect("MODIFIED").await?["kind"], "PartialObjectMetadata");
        Ok(())
    })
}

#[test]
fn discovery_is_negotiated_and_cached_by_etag() -> Result<()> {
    Bed::test(async |bed| {
        let server = Setup::default().start(bed).await?;
        let client = Direct::admin(bed, server.port).await?;
        assert_eq!(client.get("/apis").await?.json()["groups"][0]["name"], bed.api_group);

        let media_type = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
        let client = client.with("accept", &format!("{media_type},application/json"))?;
        let reply = client.get("/apis").await?;
        assert_eq!(reply.headers["content-type"], media_type);
        assert_eq!(reply.json()["items"][0]["versions"][0]["resources"][0]["scope"], "Namespaced");
        let cached = client.with("if-none-match", reply.headers["etag"].to_str()?)?;
        assert_eq!(cached.code("/apis").await?, 304);
        Ok(())
    })
}

#[test]
fn shutdown_turns_unready_serves_on_and_then_ends_watches_cleanly() -> Result<()> {
    Bed::test(async |bed| {
        let setup = Setup { shutdown_delay: Duration::from_secs(5), ..Setup::default() };
        let server = setup.serving(bed, &["data"]).await?;
        bed.register_api(server.port).await?;
        let client = Direct::admin(bed, server.port).await?;
        let proxied = Direct::admin(bed, bed.cluster.port).await?;
        let mut events = proxied.watch(&provisions(bed), "allowWatchBookmarks=true").await?;
        events.expect("ADDED").await?;

        server.shutdown.cancel();
        ensure!(client.get("/readyz").await?.text.contains("[-]serving failed"));
        assert_eq!(client.code(&provisions(bed)).await?, 200);
        events.expect("BOOKMARK").await?;
        assert_eq!(events.next().await?, None);
        Ok(server.task.await??)
    })
}
