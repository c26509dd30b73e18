//! Sizes and ages as people read them.

use k8s_openapi::jiff::SignedDuration;

/// A size with at most one decimal, such as `1.5Ti`. It rounds down, so free space is never
/// overstated.
pub fn format_size(bytes: i64) -> String {
    let bytes = u128::try_from(bytes).unwrap_or(0);
    let units = crate::quantity::BINARY_SUFFIXES.iter().rev();
    let Some((suffix, shift)) = units.copied().find(|(_, shift)| bytes >> shift > 0) else {
        return bytes.to_string();
    };
    match (bytes * 10) >> shift {
        tenths if tenths % 10 == 0 || tenths >= 1000 => format!("{}{suffix}", tenths / 10),
        tenths => format!("{}.{}{suffix}", tenths / 10, tenths % 10),
    }
}

/// A duration in the manner of kubectl's AGE column: two units while the second still matters.
pub fn format_age(age: SignedDuration) -> String {
    const MINUTE: i64 = 60;
    const HOUR: i64 = 60 * MINUTE;
    const DAY: i64 = 24 * HOUR;
    let seconds = age.as_secs().max(0);
    let two_units = |(large, large_name), (small, small_name)| match seconds % large / small {
        0 => format!("{}{large_name}", seconds / large),
        rest => format!("{}{large_name}{rest}{small_name}", seconds / large),
    };
    match seconds {
        s if s < 2 * MINUTE => format!("{s}s"),
        s if s < 10 * MINUTE => two_units((MINUTE, 'm'), (1, 's')),
        s if s < 3 * HOUR => format!("{}m", s / MINUTE),
        s if s < 8 * HOUR => two_units((HOUR, 'h'), (MINUTE, 'm')),
        s if s < 2 * DAY => format!("{}h", s / HOUR),
        s if s < 8 * DAY => two_units((DAY, 'd'), (HOUR, 'h')),
        s => format!("{}d", s / DAY),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_round_down_to_one_decimal() {
        let cases = [
            (0, "0"),
            (1023, "1023"),
            (1 << 30, "1Gi"),
            (3 << 39, "1.5Ti"),
            ((2 << 30) - 1, "1.9Gi"),
            (1_000_000_000, "953Mi"),
            (i64::MAX, "7.9Ei"),
        ];
        for (bytes, text) in cases {
            assert_eq!(format_size(bytes), text);
        }
    }

    #[test]
    fn ages_read_as_kubectl_prints_them() {
        let cases = [
            (-5, "0s"),
            (119, "119s"),
            (125, "2m5s"),
            (180, "3m"),
            (3600, "60m"),
            (12_000, "3h20m"),
            (180_000, "2d2h"),
            (900_000, "10d"),
        ];
        for (seconds, text) in cases {
            assert_eq!(format_age(SignedDuration::from_secs(seconds)), text);
        }
    }
}
