//! The object that a user asks about, as kubectl would name it.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use chandler_crds::text::sanitize;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Kind {
    Pod,
    PersistentVolumeClaim,
    StatefulSet,
    VolumeSnapshot,
}

impl Kind {
    pub const ALL: [Self; 4] =
        [Self::Pod, Self::PersistentVolumeClaim, Self::StatefulSet, Self::VolumeSnapshot];

    /// The name that is printed, the plural, and the other name that kubectl knows.
    fn names(self) -> [&'static str; 3] {
        match self {
            Self::Pod => ["pod", "pods", "po"],
            Self::PersistentVolumeClaim => {
                ["pvc", "persistentvolumeclaims", "persistentvolumeclaim"]
            }
            Self::StatefulSet => ["statefulset", "statefulsets", "sts"],
            Self::VolumeSnapshot => ["volumesnapshot", "volumesnapshots", "vs"],
        }
    }

    pub fn plural(self) -> &'static str {
        self.names()[1]
    }

    /// The path of the kind's objects in a namespace.
    pub fn path(self, namespace: &str) -> String {
        let root = match self {
            Self::Pod | Self::PersistentVolumeClaim => "/api/v1",
            Self::StatefulSet => "/apis/apps/v1",
            Self::VolumeSnapshot => "/apis/snapshot.storage.k8s.io/v1",
        };
        format!("{root}/namespaces/{namespace}/{}", self.plural())
    }

    /// `kubectl get -o name` puts the API group after a dot.
    pub fn parse(text: &str) -> Option<Self> {
        let name = text.split('.').next()?.to_ascii_lowercase();
        Self::ALL.into_iter().find(|kind| kind.names().contains(&&*name))
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.names()[0])
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Subject {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

impl Subject {
    /// Reads `KIND/NAME`.
    pub fn parse(text: &str, namespace: &str) -> Result<Self> {
        let shown = sanitize(text, 300);
        let Some((kind, name)) = text.trim().split_once('/') else {
            bail!("{shown:?} needs a kind and a name, as in pod/web-0 or pvc/data");
        };
        let kind = Kind::parse(kind).with_context(|| {
            format!(
                "cannot explain {shown:?}: the kinds are pod, pvc, statefulset and volumesnapshot"
            )
        })?;
        ensure!(is_name(name), "{shown:?} does not end in a valid name");
        ensure!(is_name(namespace), "{:?} is not a valid namespace", sanitize(namespace, 300));
        Ok(Self { kind, namespace: namespace.to_owned(), name: name.to_owned() })
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind, self.name)
    }
}

/// Whether an object could have this name. Only such text may become part of a path.
pub fn is_name(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.len() <= 253
        && text.starts_with(is_plain)
        && text.chars().all(|c| is_plain(c) || c == '-' || c == '.')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn kubectls_spellings_are_understood() {
        for (text, wanted) in [
            ("po/a", "pod/a"),
            ("Pods/a.b", "pod/a.b"),
            ("persistentvolumeclaim/a\r", "pvc/a"),
            ("statefulset.apps/a", "statefulset/a"),
            ("volumesnapshot.snapshot.storage.k8s.io/a", "volumesnapshot/a"),
        ] {
            assert_eq!(
                Subject::parse(text, "shop").map(|it| it.to_string()).ok().as_deref(),
                Some(wanted)
            );
        }
    }

    #[test]
    fn a_refusal_names_its_cause() {
        for (text, namespace, cause) in [
            ("web", "shop", "needs a kind and a name"),
            ("deployment/web", "shop", "the kinds are"),
            ("pod/", "shop", "valid name"),
            ("pod/../secrets", "shop", "valid name"),
            ("pod/web", "a/b", "valid namespace"),
        ] {
            let error = Subject::parse(text, namespace).err().map(|error| error.to_string());
            assert!(error.as_ref().is_some_and(|error| error.contains(cause)), "{error:?}");
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_name_can_change_a_path(name in "[a-c./?%#& -]{0,4}") {
            if let Ok(subject) = Subject::parse(&format!("pod/{name}"), "shop") {
                prop_assert!(!subject.name.contains(['/', '?', '%', '#', '&', ' ']));
                prop_assert!(!subject.name.is_empty() && !subject.name.starts_with('.'));
            }
        }
    }
}
