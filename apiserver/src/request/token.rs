//! The `continue` token of a paged list.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::store::{Key, Version};

/// Where the next page starts. It grants nothing: each page is authorized and scoped anew.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ContinueToken {
    /// The version of the list's snapshot.
    pub version: Version,
    /// The last row that was sent.
    pub after: Key,
}

impl ContinueToken {
    pub fn encode(&self) -> String {
        let Self { version, after: Key { namespace, name } } = self;
        URL_SAFE_NO_PAD.encode(format!("{version}/{namespace}/{name}"))
    }

    pub fn decode(token: &str) -> Option<Self> {
        let text = String::from_utf8(URL_SAFE_NO_PAD.decode(token).ok()?).ok()?;
        let (version, key) = text.split_once('/')?;
        let (namespace, name) = key.split_once('/')?;
        Some(Self { version: version.parse().ok()?, after: Key::new(Some(namespace), name) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn a_token_round_trips_and_needs_no_escaping(
            version: u128, namespace in "[a-z0-9-]{0,10}", name in ".{1,20}",
        ) {
            let token = ContinueToken { version, after: Key::new(Some(&namespace), &name) };
            let text = token.encode();
            prop_assert!(text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b)));
            prop_assert_eq!(ContinueToken::decode(&text), Some(token));
        }

        #[test]
        fn only_a_version_and_a_key_make_a_token(text in "[0-9a/]{0,8}") {
            let parts: Vec<_> = text.splitn(3, '/').collect();
            let valid = parts.len() == 3 && parts[0].parse::<u32>().is_ok();
            prop_assert_eq!(ContinueToken::decode(&URL_SAFE_NO_PAD.encode(&text)).is_some(), valid);
            prop_assert_eq!(ContinueToken::decode(&format!("{text}!")), None);
        }
    }
}
