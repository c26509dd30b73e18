//! Asks the driver whether it is healthy, apart from the controller's own connection.

use std::time::Duration;

use bytes::Bytes;
use chandler_csi::ProbeResponse;
use prost::Message;
use tokio::time::{Instant, sleep, timeout_at};
use tonic::Status;

use super::{DriverError, Transport};

const REDIAL_GAP: Duration = Duration::from_millis(100);
/// A flag may name any timeout, and a clock can overflow.
const LONGEST_TIMEOUT: Duration = Duration::from_hours(1);

/// Why a driver does not count as healthy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProbeError {
    /// Its socket took no connection in time.
    #[error("cannot connect to the driver: {0}")]
    Unreachable(String),
    /// The call failed, or timed out.
    #[error(transparent)]
    Failed(DriverError),
    /// It says so itself. The text is the body that livenessprobe answers with.
    #[error("driver responded but is not ready")]
    NotReady,
}

/// Connects and calls Probe, all within `timeout`. A driver that is restarting has that long.
pub async fn probe(transport: &Transport, timeout: Duration) -> Result<(), ProbeError> {
    let deadline = Instant::now() + timeout.min(LONGEST_TIMEOUT);
    let mut cause = "it does not answer".to_owned();
    let dial = async {
        loop {
            match (transport.dial)().await {
                Ok((link, _lost)) => return link,
                Err(error) => cause = error.to_string(),
            }
            sleep(REDIAL_GAP).await;
        }
    };
    let link = timeout_at(deadline, dial).await.map_err(|_| ProbeError::Unreachable(cause))?;

    let failed = |status: Status| ProbeError::Failed(DriverError::new(&status, &[]));
    let left = deadline.saturating_duration_since(Instant::now());
    let reply =
        match timeout_at(deadline, link.call("/csi.v1.Identity/Probe", Bytes::new(), left)).await {
            Ok(Ok(reply)) => reply,
            Ok(Err(status)) if Instant::now() < deadline => return Err(failed(status)),
            // Servers cancel the call at the deadline that we sent them.
            _ => return Err(failed(Status::deadline_exceeded("context deadline exceeded"))),
        };
    let reply = ProbeResponse::decode(reply)
        .map_err(|error| failed(Status::unavailable(format!("unreadable reply: {error}"))))?;
    // By the specification, a driver that leaves the field out is ready.
    if reply.ready == Some(false) { Err(ProbeError::NotReady) } else { Ok(()) }
}
