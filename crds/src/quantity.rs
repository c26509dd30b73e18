//! Kubernetes quantities as exact byte counts, with no floating point on the way.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

/// Each binary suffix with its power of two.
pub(crate) const BINARY_SUFFIXES: [(&str, u32); 6] =
    [("Ki", 10), ("Mi", 20), ("Gi", 30), ("Ti", 40), ("Pi", 50), ("Ei", 60)];

/// Each decimal suffix with its power of ten.
const DECIMAL_SUFFIXES: [(&str, i32); 10] = [
    ("n", -9),
    ("u", -6),
    ("m", -3),
    ("", 0),
    ("k", 3),
    ("M", 6),
    ("G", 9),
    ("T", 12),
    ("P", 15),
    ("E", 18),
];

/// Why a quantity is no byte count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    /// It is not in the quantity grammar.
    #[error("is not a quantity")]
    Malformed,
    /// It is below zero.
    #[error("is negative")]
    Negative,
    /// It is 2^63 bytes or more.
    #[error("does not fit in 64 bits")]
    TooLarge,
}

/// Reads a quantity as bytes. A fraction of a byte rounds up, as it does in Kubernetes.
pub fn parse(text: &str) -> Result<i64, QuantityError> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let number_end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (number, suffix) = unsigned.split_at(number_end.unwrap_or(unsigned.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || whole.len() + fraction.len() == 0 {
        return Err(QuantityError::Malformed);
    }
    let (shift, exponent) = scale(suffix)?;
    let digits = shifted(whole.bytes().chain(fraction.bytes()), shift);
    if digits.iter().all(|&digit| digit == 0) {
        return Ok(0);
    }
    if text.starts_with('-') {
        return Err(QuantityError::Negative);
    }
    let exponent = i64::from(exponent).saturating_sub_unsigned(fraction.len() as u64);
    round_up(&digits, exponent).ok_or(QuantityError::TooLarge)
}

/// Writes bytes exactly, with the largest binary suffix that divides them.
pub fn from_bytes(bytes: i64) -> Quantity {
    let divides = |(_, shift): &&(&str, u32)| bytes != 0 && bytes.trailing_zeros() >= *shift;
    Quantity(match BINARY_SUFFIXES.iter().rev().find(divides) {
        Some((suffix, shift)) => format!("{}{suffix}", bytes >> shift),
        None => bytes.to_string(),
    })
}

/// The powers of two and of ten that a suffix stands for.
fn scale(suffix: &str) -> Result<(u32, i32), QuantityError> {
    if let Some((_, shift)) = BINARY_SUFFIXES.iter().find(|(name, _)| *name == suffix) {
        return Ok((*shift, 0));
    }
    if let Some((_, exponent)) = DECIMAL_SUFFIXES.iter().find(|(name, _)| *name == suffix) {
        return Ok((0, *exponent));
    }
    let exponent = suffix.strip_prefix(['e', 'E']).and_then(|digits| digits.parse().ok());
    exponent.map(|exponent| (0, exponent)).ok_or(QuantityError::Malformed)
}

/// The decimal digits of `ascii * 2^shift`, least significant first, at any length.
fn shifted(ascii: impl DoubleEndedIterator<Item = u8>, shift: u32) -> Vec<u8> {
    let mut digits = Vec::new();
    let mut carry = 0u128;
    for digit in ascii.rev() {
        carry += u128::from(digit - b'0') << shift;
        digits.push((carry % 10) as u8);
        carry /= 10;
    }
    while carry > 0 {
        digits.push((carry % 10) as u8);
        carry /= 10;
    }
    digits
}

/// `digits * 10^exponent`, rounded up; `None` on overflow.
fn round_up(digits: &[u8], exponent: i64) -> Option<i64> {
    let dropped = usize::try_from(exponent.saturating_neg()).unwrap_or(0).min(digits.len());
    let (fraction, whole) = digits.split_at(dropped);
    let push = |value: i64, &digit: &u8| value.checked_mul(10)?.checked_add(digit.into());
    let value = whole.iter().rev().try_fold(0, push)?;
    let value = value.checked_mul(10i64.checked_pow(u32::try_from(exponent).unwrap_or(0))?)?;
    value.checked_add(fraction.iter().any(|&digit| digit != 0).into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_legal_spelling_is_read_exactly() {
        let cases = [
            ("1.5Gi", 1_610_612_736),
            ("1500M", 1_500_000_000),
            ("12e8", 1_200_000_000),
            ("12E8", 1_200_000_000),
            ("1E", 1_000_000_000_000_000_000),
            ("100m", 1),
            ("1288490188800m", 1_288_490_189),
            ("+.5Ki", 512),
            ("5.", 5),
            ("15e-1", 2),
            ("1e-400", 1),
            ("-0", 0),
            ("0e999", 0),
            ("7Ei", 7 << 60),
            ("9223372036854775807", i64::MAX),
            ("1.000000000000000000000000000000000000000001Ki", 1025),
        ];
        for (text, bytes) in cases {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn an_invalid_byte_count_gets_the_matching_error() {
        for text in ["", ".", "Gi", "1.2.3", "1 Gi", "1gi", "1K", "1e", "1e1.5", "--1"] {
            assert_eq!(parse(text), Err(QuantityError::Malformed), "{text}");
        }
        for text in ["8Ei", "10E", "1e19", "9223372036854775808", "1e2000000000"] {
            assert_eq!(parse(text), Err(QuantityError::TooLarge), "{text}");
        }
        assert_eq!(parse("-1Gi"), Err(QuantityError::Negative));
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn written_bytes_read_back(value in 0..=i64::MAX, shift in 0u32..63) {
            let bytes = value >> shift << shift;
            prop_assert_eq!(parse(&from_bytes(bytes).0), Ok(bytes));
        }

        #[test]
        fn thousandths_of_a_unit_match_integer_arithmetic(thousandths in 0u64..8_000_000, unit in 0usize..5) {
            let (suffix, shift) = BINARY_SUFFIXES[unit];
            let text = format!("{}.{:03}{suffix}", thousandths / 1000, thousandths % 1000);
            let exact = (u128::from(thousandths) << shift).div_ceil(1000);
            prop_assert_eq!(parse(&text).ok(), i64::try_from(exact).ok());
        }

        #[test]
        fn any_text_gives_a_count_or_an_error(text in "[-+0-9.eEKMGimk]{0,24}") {
            prop_assert!(parse(&text).ok().is_none_or(|bytes| bytes >= 0));
        }
    }
}
