//! Turns a request's path, query and headers into typed values. Nothing here does I/O.

pub(crate) mod accept;
mod options;
mod path;
pub(crate) mod selector;
mod token;
mod websocket;

pub(crate) use options::{Freshness, IncludeObject, ListOptions, Query, WatchOptions, WatchStart};
pub(crate) use path::{ResourcePath, Verb};
pub(crate) use token::ContinueToken;
pub(crate) use websocket::Handshake;
