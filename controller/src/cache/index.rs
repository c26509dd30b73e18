//! A many-to-many index.

use std::collections::BTreeSet;

use super::Delta;

/// Sorted pairs in one tree, so that a key with a single value costs no allocation of its own.
/// Every stored value is `Some`; `None` is the lower bound of a key's range.
#[derive(Debug)]
pub struct Index<K, V>(BTreeSet<(K, Option<V>)>);

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<K: Ord + Clone, V: Ord> Index<K, V> {
    pub fn insert(&mut self, key: K, value: V) {
        self.0.insert((key, Some(value)));
    }

    pub fn remove(&mut self, key: K, value: V) {
        self.0.remove(&(key, Some(value)));
    }

    /// The values of `key`, in order.
    pub fn get<'a>(&'a self, key: &K) -> impl Iterator<Item = &'a V> + use<'a, K, V> {
        let key = key.clone();
        let range = self.0.range((key.clone(), None)..);
        range
            .take_while(move |(candidate, _)| *candidate == key)
            .filter_map(|(_, value)| value.as_ref())
    }

    pub fn contains(&self, key: &K) -> bool {
        self.get(key).next().is_some()
    }

    /// Replaces the pairs of a changed record.
    pub fn update<R, I: IntoIterator<Item = (K, V)>>(
        &mut self,
        delta: &Delta<R>,
        pairs: impl Fn(&R) -> I,
    ) {
        for (key, value) in delta.old.iter().flat_map(|record| pairs(record)) {
            self.remove(key, value);
        }
        for (key, value) in delta.new.iter().flat_map(|record| pairs(record)) {
            self.insert(key, value);
        }
    }
}
