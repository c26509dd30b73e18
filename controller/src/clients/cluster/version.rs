//! Resource versions, which may be of any length.

use std::fmt;

use smol_str::SmolStr;

/// A resourceVersion. It can be ordered only against others of the same resource.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Version(SmolStr);

impl Version {
    /// Whether this version is the older one. Only decimal numbers have an order.
    pub fn is_before(&self, other: &Self) -> bool {
        let are_numbers = self.is_number() && other.is_number();
        are_numbers && (self.0.len(), &self.0) < (other.0.len(), &other.0)
    }

    /// The version as a number, or its last 19 digits if it does not fit.
    pub fn truncated(&self) -> u64 {
        let last_digits = self.0.get(self.0.len().saturating_sub(19)..).unwrap_or_default();
        self.0.parse().or_else(|_| last_digits.parse()).unwrap_or_default()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn is_number(&self) -> bool {
        !self.0.is_empty() && self.0.bytes().all(|byte| byte.is_ascii_digit())
    }
}

impl From<&str> for Version {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_of_any_length_have_an_order_and_other_text_has_none() {
        let huge = "9".repeat(60);
        let ascending = ["9", "10", "18446744073709551615", "18446744073709551616", &huge];
        for (i, left) in ascending.into_iter().map(Version::from).enumerate() {
            for (j, right) in ascending.into_iter().map(Version::from).enumerate() {
                assert_eq!(left.is_before(&right), i < j, "{left} and {right}");
            }
            for other in ["", "abc"].map(Version::from) {
                assert!(!left.is_before(&other) && !other.is_before(&left));
            }
        }
    }

    #[test]
    fn a_version_beyond_64_bits_keeps_its_last_digits() {
        assert_eq!(Version::from("18446744073709551615").truncated(), u64::MAX);
        assert_eq!(Version::from("700000000000000000000000000042").truncated(), 42);
    }
}
