//! Spreads volumes over segments exactly as the Go provisioner does, so that a takeover moves
//! no StatefulSet's later ordinals.

/// The index, below `count`, of the segment that a claim prefers.
///
/// A StatefulSet's claims are named `<template>-<set>-<ordinal>`. Hashing only the set's last
/// word keeps one ordinal's claims together, and adding the ordinal walks round the segments.
pub fn first_choice(claim_name: &str, count: usize) -> usize {
    let (text, ordinal) = split_ordinal(claim_name).unwrap_or((claim_name, 0));
    (fnv1(text).wrapping_add(ordinal) as usize).checked_rem(count).unwrap_or(0)
}

fn split_ordinal(name: &str) -> Option<(&str, u32)> {
    let (stem, digits) = name.rsplit_once('-')?;
    let ordinal =
        digits.bytes().all(|byte| byte.is_ascii_digit()).then(|| digits.parse().ok())??;
    Some((stem.rsplit('-').next()?, ordinal))
}

fn fnv1(text: &str) -> u32 {
    text.bytes()
        .fold(2_166_136_261, |hash: u32, byte| hash.wrapping_mul(16_777_619) ^ u32::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_start_where_the_go_provisioner_starts_them() {
        assert_eq!(fnv1("my-claim"), 2_574_695_748);
        let cases = [
            ("my-claim", 0),
            ("data-web-0", 0),
            ("logs-my-web-1", 1),
            ("claim-007", 0),
            ("data-web-4294967295", 2),
            ("data-web-4294967296", 1),
        ];
        for (name, start) in cases {
            assert_eq!(first_choice(name, 3), start, "{name}");
        }
    }

    #[test]
    fn statefulset_replicas_rotate_over_zones_and_one_replicas_claims_share_a_zone() {
        let starts = |template: &str| {
            (0..3).map(|n| first_choice(&format!("{template}-x-{n}"), 3)).collect::<Vec<_>>()
        };
        let mut data = starts("data");
        assert_eq!(data, starts("log"));
        data.sort_unstable();
        assert_eq!(data, [0, 1, 2]);
    }
}
