//! A hash that never changes, for names that must be the same in every release.

/// The first 128 bits of the SHA-256 of `parts`, each ended by a zero byte.
pub fn of(parts: &[&str]) -> u128 {
    let mut hash = ring::digest::Context::new(&ring::digest::SHA256);
    for part in parts {
        hash.update(part.as_bytes());
        hash.update(&[0]);
    }
    hash.finish().as_ref().first_chunk().copied().map_or(0, u128::from_be_bytes)
}
