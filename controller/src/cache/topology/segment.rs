//! Sets of topology labels.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use smol_str::SmolStr;

/// A driver's topology keys on one node, sorted.
pub type Keys = Arc<[SmolStr]>;

/// A node's labels. They are a set of pairs as a segment is, only larger.
pub type Labels = Segment;

/// Key/value pairs, sorted by key. Segments order as the Go provisioner sorts them: by length,
/// then pair by pair.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Segment(Arc<[(SmolStr, SmolStr)]>);

impl Segment {
    pub fn pairs(&self) -> &[(SmolStr, SmolStr)] {
        &self.0
    }

    pub fn keys(&self) -> impl Iterator<Item = &SmolStr> {
        self.0.iter().map(|(key, _)| key)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, key: &str) -> Option<&SmolStr> {
        let index = self.0.binary_search_by(|(candidate, _)| candidate.as_str().cmp(key)).ok()?;
        Some(&self.0[index].1)
    }

    pub fn is_subset_of(&self, other: &Self) -> bool {
        self.0.iter().all(|(key, value)| other.get(key) == Some(value))
    }

    /// The pairs of `keys`, or the first key that is missing.
    pub fn project<'a>(&self, keys: &'a [SmolStr]) -> Result<Self, &'a SmolStr> {
        keys.iter().map(|key| Ok((key.clone(), self.get(key).ok_or(key)?.clone()))).collect()
    }

    pub fn to_map(&self) -> BTreeMap<String, String> {
        self.0.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
    }

    pub fn to_csi(&self) -> chandler_csi::Topology {
        chandler_csi::Topology { segments: self.to_map() }
    }
}

impl<K: Into<SmolStr>, V: Into<SmolStr>> FromIterator<(K, V)> for Segment {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let sorted: BTreeMap<_, _> =
            pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        Self(sorted.into_iter().collect())
    }
}

impl Ord for Segment {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.len().cmp(&other.0.len()).then_with(|| self.0.cmp(&other.0))
    }
}

impl PartialOrd for Segment {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.0.iter().map(|(key, value)| format!("{key}={value}")).collect();
        f.write_str(&pairs.join(","))
    }
}

/// Every way to pick one value for each key; `None` if there are too many to hold.
pub fn cross_product<'a>(
    choices: impl IntoIterator<Item = (&'a SmolStr, &'a [SmolStr])>,
) -> Option<Vec<Segment>> {
    /// Far above any cluster's node count, yet a few short lists can multiply past it.
    const MAX_SEGMENTS: usize = 50_000;
    let mut picks: Vec<Vec<(SmolStr, SmolStr)>> = vec![Vec::new()];
    for (key, values) in choices {
        if picks.len().saturating_mul(values.len()) > MAX_SEGMENTS {
            return None;
        }
        let extend = |pick: &Vec<_>, value: &SmolStr| {
            [pick.as_slice(), &[(key.clone(), value.clone())]].concat()
        };
        picks = picks
            .iter()
            .flat_map(|pick| values.iter().map(move |value| extend(pick, value)))
            .collect();
    }
    Some(picks.into_iter().map(Segment::from_iter).collect())
}
