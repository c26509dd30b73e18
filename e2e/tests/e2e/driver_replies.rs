//! Replies that a driver may send and that a gRPC client must survive.
