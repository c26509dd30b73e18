//! The limits on what clients may use. Each default is well above real use.

use std::time::Duration;

/// Bounds on what clients can make the server hold or wait for.
///
/// One user, or for connections one address, gets at most a quarter of the connections, requests
/// and watches that others have left, though always two. `system:masters` has no such share.
#[derive(Clone, Debug)]
pub struct Limits {
    /// Open connections other than WebSockets, which count as watches. One more is closed at once.
    pub connections: usize,
    /// Requests in flight other than watches, discovery and health. One more gets 429.
    pub requests: usize,
    /// Open watches. One more gets 429.
    pub watchers: usize,
    /// The size of a request's line and headers. A larger one gets 431, or 414 for its line.
    pub header_bytes: usize,
    /// The size of a label or field selector. A larger one gets 400.
    pub selector_bytes: usize,
    /// The size of a request body. A larger one gets 413. Large bodies share twice this much.
    pub body_bytes: usize,
    /// The time for a TLS handshake.
    pub handshake_time: Duration,
    /// The time for a request other than a watch, and again for its reply.
    pub request_time: Duration,
    /// How long a client may leave a reply unread, or take to send a body, before it is cut off.
    pub stall_time: Duration,
    /// How long a connection may carry no request, and a WebSocket be quiet before a ping.
    pub idle_time: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 1024,
            requests: 256,
            watchers: 2048,
            // Each of a user's groups is one header, and directory users have hundreds.
            header_bytes: 64 << 10,
            selector_bytes: 8 << 10,
            // A scheduler without a node cache posts whole Node objects.
            body_bytes: 32 << 20,
            handshake_time: Duration::from_secs(10),
            request_time: Duration::from_secs(60),
            stall_time: Duration::from_secs(30),
            // Longer than kube-apiserver's 90 s, so that it is the one to close.
            idle_time: Duration::from_secs(120),
        }
    }
}
