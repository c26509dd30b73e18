//! Reads flag values in the spellings that Go accepts. An error says what was expected.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use chandler_controller::Part;
use chandler_controller::config::Scoring;

use super::settings::{Endpoint, LogFormat};

pub(crate) type Parsed<T> = Result<T, String>;

/// Go counts a duration in nanoseconds, in an `int64`.
const LONGEST: Duration = Duration::from_nanos(i64::MAX.unsigned_abs());

/// `sun_path` holds 108 bytes, the terminator included.
const LONGEST_SOCKET_PATH: usize = 107;

pub(super) fn boolean(text: &str) -> Parsed<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err("expected true or false".to_owned()),
    }
}

/// A Go integer literal: a leading `0x`, `0o`, `0b` or `0` picks the base.
pub(super) fn integer<T: TryFrom<i128>>(text: &str) -> Parsed<T> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text).to_ascii_lowercase();
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x", digits)) => (16, digits),
        Some(("0o", digits)) => (8, digits),
        Some(("0b", digits)) => (2, digits),
        _ if unsigned.starts_with('0') => (8, unsigned.as_str()),
        _ => (10, unsigned.as_str()),
    };
    let magnitude = match u64::from_str_radix(&digits.replace('_', ""), radix) {
        // `from_str_radix` accepts a sign of its own, which would let `++1` and `0x+1` pass.
        Ok(magnitude) if !digits.contains('+') => i128::from(magnitude),
        _ => return Err("expected a whole number".to_owned()),
    };
    let number = if text.starts_with('-') { -magnitude } else { magnitude };
    T::try_from(number).map_err(|_| "the number is out of range".to_owned())
}

pub(super) fn count(text: &str) -> Parsed<NonZeroUsize> {
    let number = usize::try_from(integer::<i32>(text)?).ok();
    number.and_then(NonZeroUsize::new).ok_or_else(|| "must be at least 1".to_owned())
}

pub(super) fn number(text: &str) -> Parsed<f64> {
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite());
    number.ok_or_else(|| "expected a number".to_owned())
}

/// A duration that may be zero.
pub(crate) fn duration(text: &str) -> Parsed<Duration> {
    let has_digit = text.contains(|c: char| c.is_ascii_digit());
    let parsed = match text.parse::<kube::core::Duration>() {
        Ok(parsed) if has_digit => parsed,
        _ => return Err("expected a duration with a unit, such as 30s or 1m30s".to_owned()),
    };
    match Duration::from(parsed) {
        duration if duration > LONGEST => Err("the duration is too long".to_owned()),
        duration if parsed.is_negative() && !duration.is_zero() => {
            Err("must not be negative".to_owned())
        }
        duration => Ok(duration),
    }
}

/// A duration above zero.
pub(super) fn period(text: &str) -> Parsed<Duration> {
    let period = Some(duration(text)?).filter(|period| !period.is_zero());
    period.ok_or_else(|| "must be above zero".to_owned())
}

/// `None` for the empty string, which is how charts leave a flag unset.
pub(super) fn optional<T>(text: &str, parse: fn(&str) -> Parsed<T>) -> Parsed<Option<T>> {
    (!text.is_empty()).then(|| parse(text)).transpose()
}

pub(super) fn text(text: &str) -> Parsed<String> {
    Ok(text.to_owned())
}

pub(super) fn path(text: &str) -> Parsed<PathBuf> {
    Ok(text.into())
}

pub(super) fn socket(text: &str) -> Parsed<PathBuf> {
    let path = text.strip_prefix("unix://").or_else(|| text.strip_prefix("unix:"));
    match path.or_else(|| text.starts_with('/').then_some(text)) {
        None | Some("") => Err("expected an absolute path or a unix:// address".to_owned()),
        Some(path) if path.len() > LONGEST_SOCKET_PATH => {
            Err(format!("a socket's path can be at most {LONGEST_SOCKET_PATH} bytes long"))
        }
        Some(path) => Ok(path.into()),
    }
}

pub(super) fn ip(text: &str) -> Parsed<IpAddr> {
    text.parse().map_err(|_| "expected an IP address".to_owned())
}

pub(crate) fn endpoint(text: &str) -> Parsed<Endpoint> {
    let expected = "expected HOST:PORT or :PORT";
    let (host, port) = text.rsplit_once(':').ok_or(expected)?;
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    let port = port.parse().map_err(|_| expected)?;
    Ok(Endpoint { host: (!host.is_empty()).then(|| host.to_owned()), port })
}

pub(super) fn url_path(text: &str) -> Parsed<String> {
    let valid = text.starts_with('/') && text.bytes().all(|byte| byte.is_ascii_graphic());
    valid.then(|| text.to_owned()).ok_or_else(|| "expected a path such as /metrics".to_owned())
}

/// A lower-case DNS subdomain, the form of most Kubernetes names.
pub(crate) fn name(text: &str) -> Parsed<String> {
    let is_label = |label: &str| {
        let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        !label.is_empty() && label.trim_matches('-') == label && label.bytes().all(allowed)
    };
    let valid = text.len() <= 253 && text.split('.').all(is_label);
    valid
        .then(|| text.to_owned())
        .ok_or_else(|| "expected lower-case letters, digits, dashes and dots".to_owned())
}

pub(crate) fn api_group(text: &str) -> Parsed<String> {
    match name(text)? {
        group if !group.contains('.') => Err("a group needs at least one dot".to_owned()),
        group if group == "chandler.dev" => Err("the journal's CRD has that group".to_owned()),
        group if group.ends_with(".k8s.io") => Err("Kubernetes reserves that group".to_owned()),
        group => Ok(group),
    }
}

/// The prefix is followed by a dash and a UID, so it may itself end in a dash or a dot.
pub(super) fn volume_name_prefix(text: &str) -> Parsed<String> {
    name(&format!("{text}-0")).map(|_| text.to_owned())
}

pub(super) fn non_empty(text: &str) -> Parsed<String> {
    Some(text.to_owned()).filter(|text| !text.is_empty()).ok_or_else(|| "must not be empty".into())
}

pub(super) fn uuid_length(text: &str) -> Parsed<Option<usize>> {
    match integer::<i64>(text)? {
        -1 => Ok(None),
        length @ 1..=32 => Ok(usize::try_from(length).ok()),
        _ => Err("expected 1 to 32, or -1 for the whole UID".to_owned()),
    }
}

pub(super) fn pool_count(text: &str) -> Parsed<u16> {
    let count = u16::try_from(integer::<i64>(text)?).ok();
    count.filter(|count| *count <= 5000).ok_or_else(|| "expected 0 to 5000".to_owned())
}

pub(super) fn page_size(text: &str) -> Parsed<i32> {
    Some(integer(text)?).filter(|size| *size >= 0).ok_or_else(|| "must not be negative".to_owned())
}

pub(super) fn parts(text: &str) -> Parsed<Vec<Part>> {
    let names: Vec<_> = text.split(',').map(str::trim).collect();
    if !names.iter().all(|name| Part::ALL.iter().any(|part| part.as_str() == *name)) {
        return Err("expected some of provisioner, attacher, resizer and snapshotter".to_owned());
    }
    Ok(Part::ALL.into_iter().filter(|part| names.contains(&part.as_str())).collect())
}

pub(super) fn scoring(text: &str) -> Parsed<Scoring> {
    match text {
        "spread" => Ok(Scoring::Spread),
        "pack" => Ok(Scoring::Pack),
        _ => Err("expected spread or pack".to_owned()),
    }
}

pub(super) fn log_format(text: &str) -> Parsed<LogFormat> {
    match text {
        "text" => Ok(LogFormat::Text),
        "json" => Ok(LogFormat::Json),
        _ => Err("expected text or json".to_owned()),
    }
}

pub(super) fn labels(text: &str) -> Parsed<Vec<(String, String)>> {
    let label = |(key, value): (&str, &str)| (key.to_owned(), value.to_owned());
    Ok(pairs(text, ':')?.into_iter().map(label).collect())
}

pub(super) fn gates(text: &str) -> Parsed<Vec<(String, bool)>> {
    let gate = |(name, value): (&str, &str)| {
        let enabled = boolean(value).map_err(|expected| format!("{expected} for each gate"))?;
        Ok((name.to_owned(), enabled))
    };
    pairs(text, '=')?.into_iter().map(gate).collect()
}

fn pairs(text: &str, separator: char) -> Parsed<Vec<(&str, &str)>> {
    let items = text.split(',').filter(|item| !item.trim().is_empty());
    items
        .map(|item| match item.split_once(separator) {
            Some((key, value)) if !key.trim().is_empty() => Ok((key.trim(), value.trim())),
            _ => Err(format!("expected NAME{separator}VALUE pairs with commas between them")),
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn integers_take_go_s_bases() {
        let cases = [("10", 10), ("+7", 7), ("-1", -1), ("0", 0), ("010", 8), ("0x1F", 31)];
        for (text, expected) in cases.into_iter().chain([("0b11", 3), ("1_000", 1000)]) {
            assert_eq!(integer(text), Ok(expected), "{text}");
        }
        for text in ["", "-", "--1", "-+1", "1.5", "08", "0x", "ten", "4294967296"] {
            assert!(integer::<i32>(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_duration_needs_a_unit_and_fits_go_s_range() {
        assert_eq!(duration("1m30s"), Ok(Duration::from_secs(90)));
        assert_eq!(duration("2.5m"), Ok(Duration::from_secs(150)));
        assert_eq!(duration("0"), Ok(Duration::ZERO));
        for text in ["", "-", "30", "1d", "-1s", "s", "9999999h"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_socket_is_a_path_or_a_unix_address() {
        for text in ["/csi/csi.sock", "unix:///csi/csi.sock", "unix:/csi/csi.sock"] {
            assert_eq!(socket(text), Ok("/csi/csi.sock".into()));
        }
        for text in ["", "csi.sock", "tcp://127.0.0.1:1", "unix://", &"/a".repeat(54)] {
            assert!(socket(text).is_err(), "{text}");
        }
    }

    #[test]
    fn an_endpoint_may_leave_out_its_host() {
        assert_eq!(endpoint(":8080"), Ok(Endpoint { host: None, port: 8080 }));
        assert_eq!(endpoint("[::1]:80"), Ok(Endpoint { host: Some("::1".into()), port: 80 }));
        assert!(endpoint("8080").is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn integers_read_back_in_each_base(n: u32) {
            for text in [format!("{n}"), format!("{n:#x}"), format!("0{n:o}"), format!("{n:#b}")] {
                prop_assert_eq!(integer(&text), Ok(n));
                prop_assert_eq!(integer(&format!("-{text}")), Ok(-i64::from(n)));
            }
        }

        #[test]
        fn the_parts_of_a_duration_add_up(h in 0u64..999, m in 0u64..999, s in 0u64..999) {
            let expected = Duration::from_secs(h * 3600 + m * 60 + s);
            prop_assert_eq!(duration(&format!("{h}h{m}m{s}s")), Ok(expected));
        }
    }
}
