//! The headers of a WebSocket handshake, read as kube-apiserver reads them.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::{HeaderMap, HeaderValue, header};

use crate::status::ApiError;

/// A browser cannot set `Authorization` on a WebSocket, so it offers its token as a subprotocol.
const TOKEN_PREFIX: &[u8] = b"base64url.bearer.authorization.k8s.io.";

/// A request to switch to WebSocket. It has no `Debug`, because it may hold a token.
pub(crate) struct Handshake<'a>(&'a HeaderMap);

impl<'a> Handshake<'a> {
    /// `None` for any other request.
    pub fn of(headers: &'a HeaderMap) -> Option<Self> {
        let has = |name, word: &[u8]| items(headers, name).any(|i| i.eq_ignore_ascii_case(word));
        let asked = has(header::UPGRADE, b"websocket") && has(header::CONNECTION, b"upgrade");
        asked.then_some(Self(headers))
    }

    /// The bearer token among the subprotocols.
    pub fn token(&self) -> Result<Option<String>, ApiError> {
        let mut tokens = self.offered().filter_map(|offer| offer.strip_prefix(TOKEN_PREFIX));
        let Some(encoded) = tokens.next() else { return Ok(None) };
        // The reply must name an offered subprotocol, and that must not be the token.
        if tokens.next().is_some() || self.protocols().next().is_none() {
            return Err(ApiError::unauthorized());
        }
        let decoded = BASE64_URL_SAFE_NO_PAD.decode(encoded).ok();
        let token = decoded.and_then(|bytes| String::from_utf8(bytes).ok());
        Ok(Some(token.ok_or_else(ApiError::unauthorized)?).filter(|token| !token.is_empty()))
    }

    /// Whether the sender may be a page of another site. A browser lets any page open a WebSocket
    /// and read from it, and adds the user's client certificate by itself.
    pub fn is_cross_origin(&self) -> bool {
        let Some(origin) = self.0.get(header::ORIGIN) else { return false };
        match (origin.as_bytes().strip_prefix(b"https://"), self.0.get(header::HOST)) {
            (Some(origin), Some(host)) => !origin.eq_ignore_ascii_case(host.as_bytes()),
            _ => true,
        }
    }

    /// Refuses what kube-apiserver refuses, and returns the subprotocol for the reply. Its name has
    /// no effect on the messages.
    pub fn negotiate(&self) -> Result<Option<HeaderValue>, ApiError> {
        // A sandboxed page sends `null`, which has no scheme.
        if !self.0.get(header::ORIGIN).is_some_and(|origin| origin.as_bytes().contains(&b':')) {
            return Err(ApiError::forbidden("a WebSocket needs a URL in its Origin header"));
        }
        let mut protocols = self.protocols();
        let first = protocols.next();
        if protocols.next().is_some() {
            return Err(ApiError::bad_request("offer at most one subprotocol besides a token"));
        }
        Ok(first.and_then(|name| HeaderValue::from_bytes(name).ok()))
    }

    fn offered(&self) -> impl Iterator<Item = &'a [u8]> {
        items(self.0, header::SEC_WEBSOCKET_PROTOCOL)
    }

    /// kube-apiserver passes a token on if another credential came first, so any caller may have one.
    fn protocols(&self) -> impl Iterator<Item = &'a [u8]> {
        self.offered().filter(|offer| !offer.starts_with(TOKEN_PREFIX))
    }
}

/// The comma-separated items of all of a header's lines.
fn items(headers: &HeaderMap, name: header::HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    let items = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    items.map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(lines: &[(&'static str, &str)]) -> HeaderMap {
        let parse = |(name, value): &(&'static str, &str)| {
            (header::HeaderName::from_static(name), value.parse().unwrap())
        };
        lines.iter().map(parse).collect()
    }

    #[test]
    fn a_handshake_has_both_upgrade_headers() {
        for (connection, upgrade, expected) in [
            ("keep-alive, Upgrade", "WebSocket", true),
            ("keep-alive", "websocket", false),
            ("upgrade", "SPDY/3.1", false),
        ] {
            let headers = headers(&[("connection", connection), ("upgrade", upgrade)]);
            assert_eq!(Handshake::of(&headers).is_some(), expected, "{connection} {upgrade}");
        }
    }

    #[test]
    fn subprotocols_give_one_token_and_one_name_that_is_never_the_token() {
        let cases = [
            ("", Ok(None), Ok(None)),
            ("chat", Ok(None), Ok(Some("chat"))),
            ("chat, other", Ok(None), Err(400)),
            ("@c2VjcmV0Pz8_, chat", Ok(Some("secret???")), Ok(Some("chat"))),
            ("chat,@c2VjcmV0", Ok(Some("secret")), Ok(Some("chat"))),
            ("chat,@", Ok(None), Ok(Some("chat"))),
            ("@c2VjcmV0", Err(401), Ok(None)),
            ("@c2VjcmV0,@c2VjcmV0,chat", Err(401), Ok(Some("chat"))),
            ("@YQ==,chat", Err(401), Ok(Some("chat"))),
            ("@_w,chat", Err(401), Ok(Some("chat"))),
        ];
        for (offer, token, protocol) in cases {
            let offer = offer.replace('@', str::from_utf8(TOKEN_PREFIX).unwrap());
            let headers = headers(&[("origin", "http://a"), ("sec-websocket-protocol", &offer)]);
            let handshake = Handshake(&headers);
            let token = token.map(|token| token.map(str::to_owned));
            assert_eq!(handshake.token().map_err(|e| e.code()), token, "{offer}");
            let protocol = protocol.map(|name| name.map(HeaderValue::from_static));
            assert_eq!(handshake.negotiate().map_err(|e| e.code()), protocol, "{offer}");
        }
    }

    #[test]
    fn an_origin_must_be_a_url_and_is_ours_only_with_our_scheme_host_and_port() {
        for (origin, is_accepted, is_cross_origin) in [
            ("https://API:8443", true, false),
            ("https://api", true, true),
            ("http://api:8443", true, true),
            ("https://api:8443.example", true, true),
            ("file://", true, true),
            ("null", false, true),
        ] {
            let headers = headers(&[("host", "api:8443"), ("origin", origin)]);
            assert_eq!(Handshake(&headers).negotiate().is_ok(), is_accepted, "{origin}");
            assert_eq!(Handshake(&headers).is_cross_origin(), is_cross_origin, "{origin}");
        }
    }
}
