//! Carries a watch over WebSocket.
//!
//! The watch is an ordinary one, from the store or from the leader. Only its reply is framed anew,
//! so it is authorized, counted and ended like any other.

use std::time::Duration;

use axum::BoxError;
use axum::body::BodyDataStream;
use axum::extract::FromRequestParts;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use http::header;
use http::request::Parts;
use tokio::time::{sleep, timeout};

use super::Handler;
use crate::connection::CLOSE_TIMEOUT;
use crate::request::Handshake;
use crate::status::ApiError;

/// The largest message from a client. None has a meaning, but some clients send a few bytes to keep
/// a connection open.
const MESSAGE_BYTES: usize = 4 << 10;
/// The library's default is 128 KiB each way.
const BUFFER_BYTES: usize = 4 << 10;

impl Handler {
    /// Turns the reply of a watch into a WebSocket. A refusal stays an HTTP reply.
    pub(super) async fn upgrade(
        &self,
        request: &Parts,
        handshake: Handshake<'_>,
        watch: Response,
    ) -> Result<Response, ApiError> {
        if !watch.status().is_success() {
            return Ok(watch);
        }
        let mut upgrade = WebSocketUpgrade::from_request_parts(&mut request.clone(), &())
            .await
            .map_err(|fault| ApiError::bad_request(fault.body_text()))?
            .max_frame_size(MESSAGE_BYTES)
            .max_message_size(MESSAGE_BYTES)
            .read_buffer_size(BUFFER_BYTES)
            .write_buffer_size(BUFFER_BYTES);
        if let Some(protocol) = handshake.negotiate()? {
            upgrade.set_selected_protocol(protocol);
        }

        let (head, body) = watch.into_parts();
        let (stall_time, idle_time) = (self.limits.stall_time, self.limits.idle_time);
        let (stop, tracked) = (self.stop.clone(), self.websockets.token());
        let mut response = upgrade.on_upgrade(move |socket| async move {
            let events = body.into_data_stream();
            let watch = SocketWatch { socket, events, stall_time, idle_time };
            let shutdown = async {
                stop.cancelled().await;
                sleep(CLOSE_TIMEOUT).await;
            };
            tokio::select! {
                outcome = watch.run() => if let Err(error) = outcome {
                    tracing::debug!(%error, "WebSocket watch failed");
                },
                () = shutdown => {}
            }
            drop(tracked);
        });
        for warning in head.headers.get_all(header::WARNING) {
            response.headers_mut().append(header::WARNING, warning.clone());
        }
        Ok(response)
    }
}

struct SocketWatch {
    socket: WebSocket,
    /// Whole lines. It holds the watch's permit, which is all that counts the socket.
    events: BodyDataStream,
    stall_time: Duration,
    idle_time: Duration,
}

impl SocketWatch {
    async fn run(mut self) -> Result<(), BoxError> {
        loop {
            let messages = tokio::select! {
                chunk = self.events.next() => match chunk {
                    Some(chunk) => event_messages(&chunk?)?,
                    None => return self.close(close_code::NORMAL, "").await,
                },
                received = self.socket.recv() => match received {
                    // The library has queued any answer. Sending it before the next read keeps
                    // pongs from piling up for a client that does not read.
                    Some(Ok(_)) => Vec::new(),
                    Some(Err(_)) => {
                        return self.close(close_code::POLICY, "invalid or too large").await;
                    }
                    None => return Ok(()),
                },
                // Only a write finds out that the other end has vanished.
                () = sleep(self.idle_time) => vec![Message::Ping(Bytes::new())],
            };
            timeout(self.stall_time, self.send(messages)).await??;
        }
    }

    async fn send(&mut self, messages: Vec<Message>) -> Result<(), axum::Error> {
        for message in messages {
            self.socket.feed(message).await?;
        }
        self.socket.flush().await
    }

    /// Waits for the client's answer, or the connection could be reset before it has read the rest.
    async fn close(mut self, code: u16, reason: &'static str) -> Result<(), BoxError> {
        let farewell = Message::Close(Some(CloseFrame { code, reason: reason.into() }));
        timeout(self.stall_time, self.socket.send(farewell)).await??;
        let answer = async { while let Some(Ok(_)) = self.socket.recv().await {} };
        Ok(timeout(CLOSE_TIMEOUT, answer).await?)
    }
}

/// One text message for each event. It keeps its newline, as in kube-apiserver.
fn event_messages(lines: &[u8]) -> Result<Vec<Message>, std::str::Utf8Error> {
    Ok(str::from_utf8(lines)?.split_inclusive('\n').map(Message::text).collect())
}
