//! Chandler in the place of the livenessprobe sidecar.

use chandler_e2e::bed::http_get;
use chandler_e2e::pair::SHORT_LEASE;
use chandler_e2e::prelude::*;
use chandler_e2e::process::free_port;
use tokio::net::TcpStream;

/// Starts a replica, and returns it with the port of the driver's `/healthz` once that is open.
async fn start(launch: Launch<'_>) -> Result<(Replica, u16)> {
    let port = free_port()?;
    let replica = launch.args([format!("--health-endpoint=127.0.0.1:{port}")]).start().await?;
    replica.logged("serving the driver's health").await?;
    Ok((replica, port))
}

async fn health(port: u16) -> Result<String> {
    let (status, body) = http_get(port, "/healthz").await?;
    Ok(format!("{status} {body}"))
}

fn open_files(chandler: &Replica) -> Result<usize> {
    Ok(std::fs::read_dir(format!("/proc/{}/fd", chandler.pid()))?.count())
}

#[test]
fn each_request_is_answered_from_a_probe_of_its_own() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let (chandler, port) = start(bed.chandler()).await?;
        chandler.ready().await?;
        let before = driver.calls_of(Method::Probe).await?.len();
        let faults = [
            (Fault::on(Method::Probe).not_ready(), "500 driver responded but is not ready"),
            (
                Fault::on(Method::Probe).fail(Code::FailedPrecondition, "no backend"),
                "500 rpc error: code = FailedPrecondition desc = no backend",
            ),
            (
                Fault::on(Method::Probe).hang(),
                "500 rpc error: code = DeadlineExceeded desc = context deadline exceeded",
            ),
        ];
        for (fault, expected) in faults {
            let fault = driver.inject(fault).await?;
            assert_eq!(health(port).await?, expected);
            assert_eq!(chandler.get("/healthz").await?.0, 200, "Chandler itself is healthy");
            driver.clear(fault).await?;
            assert_eq!(health(port).await?, "200 ok");
        }
        assert_eq!(driver.calls_of(Method::Probe).await?.len(), before + 6);
        chandler.logged("the driver failed its probe").await?;
        assert_eq!(http_get(port, "/metrics").await?.0, 404);
        Ok(())
    })
}

#[test]
fn a_driver_that_is_absent_or_frozen_fails_and_leaves_no_connection_open() -> Result<()> {
    Bed::test(async |bed| {
        let (chandler, port) = start(bed.chandler().args(["--probe-timeout=500ms"])).await?;
        assert!(health(port).await?.starts_with("500 cannot connect to the driver"));
        let driver = bed.driver().await?;
        chandler.ready().await?;
        wait("a good probe", async || Ok(health(port).await? == "200 ok")).await?;

        let files = || open_files(&chandler);
        let before = files()?;
        driver.process.signal(Signal::STOP)?;
        for answer in futures::future::try_join_all((0..20).map(|_| health(port))).await? {
            assert!(answer.starts_with("500 "), "{answer}");
        }
        // The controller may have opened a watch meanwhile.
        wait("the probes' connections to close", async || Ok(files()? < before + 10)).await?;
        driver.process.signal(Signal::CONT)?;
        wait("a good probe", async || Ok(health(port).await? == "200 ok")).await
    })
}

#[test]
fn idle_clients_neither_use_up_the_controllers_files_nor_keep_the_kubelet_out() -> Result<()> {
    Bed::test(async |bed| {
        let _driver = bed.driver().await?;
        let (chandler, port) = start(bed.chandler()).await?;
        chandler.ready().await?;
        let (before, mut idle) = (open_files(&chandler)?, Vec::new());
        for _ in 0..300 {
            idle.push(TcpStream::connect(("127.0.0.1", port)).await?);
        }
        assert_eq!(health(port).await?, "200 ok");
        let held = open_files(&chandler)?.saturating_sub(before);
        assert!(held < 100, "{held} more files are open");
        wait("the rest to close", async || Ok(open_files(&chandler)? < before + 10)).await
    })
}

#[test]
fn a_standby_answers_and_so_does_a_replica_that_has_never_reached_kube_apiserver() -> Result<()> {
    Bed::test(async |bed| {
        let (_driver, proxy) = (bed.driver().await?, bed.proxy().await?);
        let leader = bed.chandler().args(SHORT_LEASE).start().await?;
        leader.logged("became leader").await?;
        proxy.stall();
        let (standby, port) = start(bed.chandler().args(SHORT_LEASE).api().through(&proxy)).await?;
        assert_eq!(health(port).await?, "200 ok");
        assert_eq!(standby.get("/readyz").await?.0, 500);

        proxy.resume();
        standby.ready().await?;
        assert_eq!(health(port).await?, "200 ok");
        drop(proxy);
        let is_healthy = async || Ok(health(port).await? == "200 ok");
        stays(Duration::from_secs(2), "the driver is healthy", is_healthy).await?;
        assert!(!standby.log().contains("started part="));
        Ok(())
    })
}
