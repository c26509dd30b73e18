//! Names and identities of rows. They derive from what a row stands for, so they are the same on
//! every replica and after every restart.

use chandler_crds::{DRIVER_LABEL, LastError};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use k8s_openapi::jiff::Timestamp;

use super::queue::Failure;

/// How much of a row's subject its name shows, so that tables fit a terminal.
const MAX_HINT: usize = 16;

/// Metadata for a cluster-scoped row, named `<hint>-<hash>`. `identity` tells the row from the
/// driver's others, and the hash keeps drivers apart.
pub fn cluster_metadata(
    driver: &str,
    hint: &str,
    identity: &[&str],
    created: Timestamp,
) -> ObjectMeta {
    let name = Some(cluster_name(driver, hint, identity));
    ObjectMeta { name, ..metadata(driver, identity, created) }
}

/// The name in [`cluster_metadata`].
pub fn cluster_name(driver: &str, hint: &str, identity: &[&str]) -> String {
    let hash = digest(driver, identity);
    let readable = hint
        .chars()
        .take(MAX_HINT)
        .map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' });
    let digits =
        (0..8).filter_map(|place| char::from_digit((hash / 36u128.pow(place) % 36) as u32, 36));
    let name = format!(
        "{}-{}",
        readable.collect::<String>().trim_matches('-'),
        digits.collect::<String>()
    );
    name.trim_start_matches('-').to_owned()
}

/// What every row has, but for its name.
pub fn metadata(driver: &str, identity: &[&str], created: Timestamp) -> ObjectMeta {
    ObjectMeta {
        uid: Some(
            uuid::Builder::from_custom_bytes(digest(driver, identity).to_be_bytes())
                .into_uuid()
                .to_string(),
        ),
        creation_timestamp: Some(Time(created)),
        labels: Some([(DRIVER_LABEL.to_owned(), driver.to_owned())].into()),
        ..ObjectMeta::default()
    }
}

fn digest(driver: &str, identity: &[&str]) -> u128 {
    crate::base::digest::of(&[&[driver], identity].concat())
}

pub fn last_error(failure: &Failure, time: Timestamp) -> LastError {
    let (code, message) = match &failure.driver {
        Some(error) => (error.code_name(), &error.message),
        None => (failure.problem.reason.as_str(), &failure.problem.message),
    };
    LastError { code: code.to_owned(), message: message.clone(), time: Time(time) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_valid_short_and_distinct_between_drivers() {
        let name = |driver| {
            cluster_metadata(
                driver,
                "Attach-Data_web1.and-much-more",
                &["x"],
                Timestamp::UNIX_EPOCH,
            )
            .name
            .unwrap()
        };
        assert!(name("a").starts_with("attach-data-web1-"), "{}", name("a"));
        assert_eq!(name("a").len(), MAX_HINT + 9);
        assert_ne!(name("a"), name("b"));
    }
}
