//! Streams a reply with time limits, so that a slow client cannot keep its rows in memory.

use std::io;
use std::pin::pin;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// How long a reply may take, and what it holds until the client has it.
pub(crate) struct Delivery<G> {
    /// The longest wait for the client to take one chunk.
    pub stall_time: Duration,
    /// The longest time for the whole reply.
    pub total_time: Duration,
    /// Cancelled when the client is too slow.
    pub on_stall: CancellationToken,
    /// Dropped with the body, so that a stalled stream counts against its limit until its buffers
    /// are freed.
    pub guard: G,
}

enum Frame {
    Chunk(Bytes),
    End,
}

impl<G: Send + 'static> Delivery<G> {
    /// The HTTP layer stops polling a body that is not read, so a timer inside it would never
    /// fire. A task therefore owns `source`, and hands over one chunk at a time.
    pub fn stream(self, source: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Body {
        let Self { stall_time, total_time, on_stall, guard } = self;
        let (sender, mut receiver) = mpsc::channel(1);
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                outcome = timeout(total_time, feed(source, &sender, stall_time)) => {
                    if outcome.flatten().is_err() {
                        on_stall.cancel();
                    }
                }
            }
        });
        Body::from_stream(stream::poll_fn(move |context| {
            let _held = &guard;
            receiver.poll_recv(context).map(|piece| match piece {
                Some(Frame::Chunk(chunk)) => Some(Ok(chunk)),
                Some(Frame::End) => None,
                None => Some(Err(io::Error::other("the reply was cut short"))),
            })
        }))
    }
}

async fn feed(
    source: impl Stream<Item = io::Result<Bytes>>,
    sender: &mpsc::Sender<Frame>,
    stall_time: Duration,
) -> Result<(), tokio::time::error::Elapsed> {
    let mut source = pin!(source);
    // Wait for space in the channel first, so that no encoded chunk sits in memory.
    while let Ok(slot) = timeout(stall_time, sender.reserve()).await? {
        match source.next().await {
            Some(Ok(chunk)) => slot.send(Frame::Chunk(chunk)),
            Some(Err(_)) => break,
            None => {
                slot.send(Frame::End);
                break;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use http_body_util::BodyExt;

    use super::*;

    #[tokio::test]
    async fn an_unread_reply_drops_its_source_after_one_chunk() {
        let encoded = Arc::new(AtomicUsize::new(0));
        let counter = encoded.clone();
        let source = stream::repeat_with(move || {
            counter.fetch_add(1, Ordering::Relaxed);
            Ok(Bytes::from_static(b"row"))
        });
        let stalled = CancellationToken::new();
        let (stall_time, total_time) = (Duration::from_millis(5), Duration::MAX);
        let delivery = Delivery { stall_time, total_time, on_stall: stalled.clone(), guard: () };
        let body = delivery.stream(source);

        stalled.cancelled().await;
        assert_eq!(Arc::into_inner(encoded).map(AtomicUsize::into_inner), Some(1));
        assert!(body.collect().await.is_err(), "a cut reply must not look complete");
    }
}
