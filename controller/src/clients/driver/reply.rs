//! Reads a unary gRPC reply: its status and its one message.
//!
//! What cannot be read is not the driver's answer. It becomes `Unavailable`, so that the call
//! counts as one that may have had its effect.

use std::io::Read;

use bytes::{Buf, Bytes};
use flate2::read::GzDecoder;
use http::{HeaderMap, HeaderValue};
use percent_encoding::percent_decode;
use tonic::{Code, Status};

/// Eight times what gRPC takes by default. A few bytes can inflate to this, on the controller's thread.
const MAX_INFLATED_BYTES: usize = 32 << 20;

/// The message of a reply, or else the error that it stands for.
pub fn read(
    head: &http::response::Parts,
    trailers: Option<&HeaderMap>,
    body: Bytes,
) -> Result<Bytes, Status> {
    // A reply with no message may carry its status in its headers.
    let fields = trailers.unwrap_or(&head.headers);
    let Some(status) = fields.get("grpc-status") else {
        return Err(Status::unavailable(format!("HTTP {} with no status", head.status)));
    };
    match code(status) {
        Some(Code::Ok) => unframe(body, head.headers.get("grpc-encoding")),
        Some(code) => Err(Status::new(code, error_text(fields))),
        None => Err(Status::unavailable(format!(
            "the driver's reply has an unreadable status: {}",
            error_text(fields)
        ))),
    }
}

/// tonic's parser is not used: it panics on bad base64 in the details, which nothing here reads,
/// and gives `Unknown`, a final code, for whatever it cannot read.
fn code(status: &HeaderValue) -> Option<Code> {
    let number: i32 = status.to_str().ok()?.parse().ok()?;
    let code = Code::from_i32(number);
    (code as i32 == number).then_some(code)
}

fn error_text(fields: &HeaderMap) -> String {
    let encoded = fields.get("grpc-message").map(HeaderValue::as_bytes).unwrap_or_default();
    percent_decode(encoded).decode_utf8_lossy().into_owned()
}

fn unframe(mut frame: Bytes, encoding: Option<&HeaderValue>) -> Result<Bytes, Status> {
    let (flag, length) = (frame.try_get_u8(), frame.try_get_u32());
    let is_whole = length.is_ok_and(|length| usize::try_from(length) == Ok(frame.len()));
    match flag {
        Ok(0) if is_whole => Ok(frame),
        Ok(1) if is_whole && encoding.is_some_and(|name| name == "gzip") => inflate(&frame),
        Ok(1) if is_whole => {
            Err(Status::unavailable("the driver's reply is compressed, and not with gzip"))
        }
        _ => Err(Status::unavailable("the driver's reply is not one whole message")),
    }
}

/// We ask for no compression, but some servers apply it anyway.
fn inflate(compressed: &[u8]) -> Result<Bytes, Status> {
    let mut message = Vec::new();
    let mut bounded = GzDecoder::new(compressed).take(MAX_INFLATED_BYTES as u64 + 1);
    match bounded.read_to_end(&mut message) {
        Ok(..=MAX_INFLATED_BYTES) => Ok(message.into()),
        Ok(_) => Err(Status::unavailable(format!(
            "the driver's reply inflates to over {MAX_INFLATED_BYTES} bytes"
        ))),
        Err(error) => Err(Status::unavailable(format!("the driver's reply is bad gzip: {error}"))),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::Compression;
    use flate2::write::GzEncoder;

    use super::*;

    fn framed(flag: u8, message: &[u8]) -> Bytes {
        [&[flag][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
    }

    fn gzip(message: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(message).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn a_reply_that_is_cut_short_counts_as_unavailable() {
        let whole = framed(0, b"volume");
        assert_eq!(unframe(whole.clone(), None).unwrap(), "volume");
        for length in 0..whole.len() {
            assert_eq!(unframe(whole.slice(..length), None).unwrap_err().code(), Code::Unavailable);
        }
    }

    #[test]
    fn only_whole_gzip_of_a_bounded_size_is_inflated() {
        let inflated = |encoding, message: &[u8]| {
            unframe(framed(1, message), Some(&HeaderValue::from_static(encoding)))
        };
        let whole = gzip(b"volume");
        assert_eq!(inflated("gzip", &whole).unwrap(), "volume");
        assert_eq!(inflated("snappy", &whole).unwrap_err().code(), Code::Unavailable);
        for length in 0..whole.len() {
            assert_eq!(inflated("gzip", &whole[..length]).unwrap_err().code(), Code::Unavailable);
        }
        let error = inflated("gzip", &gzip(&vec![0; MAX_INFLATED_BYTES + 1])).unwrap_err();
        assert!(error.message().contains("inflates to over"), "{error}");
    }

    #[test]
    fn only_the_numbers_that_grpc_defines_are_codes() {
        let parsed = |text| code(&HeaderValue::from_static(text));
        assert_eq!(parsed("0"), Some(Code::Ok));
        assert_eq!(parsed("2"), Some(Code::Unknown));
        assert_eq!(parsed("16"), Some(Code::Unauthenticated));
        assert_eq!(["", "17", "-1", "OK", "4294967296"].map(parsed), [None; 5]);
    }
}
