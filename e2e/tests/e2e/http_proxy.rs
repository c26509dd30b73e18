//! `HTTPS_PROXY` and `NO_PROXY`, by Go's rules.

use std::sync::Arc;

use chandler_e2e::prelude::*;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use crate::life_cycle::whole_life;

/// The resolver reads this as 127.0.0.1, yet it is not a spelling that is exempt from proxies.
const DISGUISED_LOOPBACK: &str = "127.1";

/// Starts an HTTP proxy that tunnels everything to `port`. Returns its URL and the heads that it got.
async fn tunnel_to(port: u16) -> Result<(String, Arc<Mutex<Vec<String>>>)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    let requests = Arc::new(Mutex::new(Vec::new()));
    let seen = requests.clone();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let seen = seen.clone();
            tokio::spawn(async move {
                let (mut client, mut head) = (BufReader::new(client), String::new());
                while client.read_line(&mut head).await? > "\r\n".len() {}
                seen.lock().push(head);
                let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    Ok((url, requests))
}

async fn disguised_kubeconfig(bed: &Bed) -> Result<String> {
    let account = bed.account("proxied", &Rights::documented()).await?;
    let mut config = bed.cluster.kubeconfig_for(bed.cluster.port, &account.token, &bed.namespace);
    let cluster = &mut config["clusters"][0]["cluster"];
    cluster["server"] = json!(format!("https://{DISGUISED_LOOPBACK}:{}", bed.cluster.port));
    cluster["tls-server-name"] = json!("localhost");
    std::fs::write(&account.kubeconfig, config.to_string())?;
    Ok(format!("--kubeconfig={}", account.kubeconfig.display()))
}

#[test]
fn requests_go_through_https_proxy() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let (proxy, requests) = tunnel_to(bed.cluster.port).await?;
        let launch = bed.chandler().args([disguised_kubeconfig(bed).await?]);
        let proxy = proxy.replace("://", "://me:p%40ss@");
        let launch = launch.env("HTTPS_PROXY", proxy).env("NO_PROXY", "other.test,127.2");
        let _chandler = launch.start().await?;
        whole_life(bed, &driver).await?;
        let mut requests = requests.lock().clone();
        requests.dedup();
        let [head] = &requests[..] else { bail!("the proxy got {requests:?}") };
        let connect = format!("CONNECT {DISGUISED_LOOPBACK}:{} HTTP/1.1", bed.cluster.port);
        assert!(head.starts_with(&connect) && head.contains("Basic bWU6cEBzcw=="), "{head}");
        Ok(())
    })
}

#[test]
fn a_server_in_no_proxy_or_on_loopback_is_reached_directly() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let (proxy, requests) = tunnel_to(bed.cluster.port).await?;
        let on_loopback = bed.chandler().env("HTTPS_PROXY", proxy);
        let exempt = on_loopback.clone().args([disguised_kubeconfig(bed).await?]);
        for launch in [on_loopback, exempt.env("no_proxy", format!("a.test, {DISGUISED_LOOPBACK}"))]
        {
            launch.start().await?.ready().await?;
        }
        assert_eq!(*requests.lock(), [""; 0]);
        Ok(())
    })
}
