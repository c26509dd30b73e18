//! Many-to-many indexes.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use smol_str::SmolStr;

use super::by_key::ByKey;
use super::{Delta, Record};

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

    /// Inserts the pair or removes it.
    pub fn set(&mut self, key: K, value: V, is_present: bool) {
        if is_present { self.insert(key, value) } else { self.remove(key, value) }
    }

    /// The values of `key`, in order.
    pub fn get<'a>(&'a self, key: &K) -> impl Iterator<Item = &'a V> + use<'a, K, V> {
        let key = key.clone();
        let range = self.0.range((key.clone(), None)..);
        range
            .take_while(move |(candidate, _)| *candidate == key)
            .filter_map(|(_, value)| value.as_ref())
    }

    /// The keys from `first` on, in order, each once.
    pub fn keys_from(&self, first: K) -> impl Iterator<Item = &K> {
        let mut last = None;
        let keys = self.0.range((first, None)..).map(|(key, _)| key);
        keys.filter(move |key| last.replace(*key) != Some(*key))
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

/// A record with a field by which it is looked up.
pub trait Indexed: Record {
    fn term(&self) -> Option<&str>;
}

/// Records by their [`Indexed::term`]. Every volume is in two of these, so an entry is only a hash
/// and a pointer.
#[derive(Debug)]
pub struct RecordIndex<R>(Index<u64, ByKey<R>>);

impl<R> Default for RecordIndex<R> {
    fn default() -> Self {
        Self(Index::default())
    }
}

impl<R: Indexed> RecordIndex<R> {
    /// The records with this term, in the order of their names.
    pub fn get<'a>(&'a self, term: &SmolStr) -> impl Iterator<Item = &'a Arc<R>> + use<'a, R> {
        let (candidates, term) = (self.0.get(&hash(term)), term.clone());
        candidates
            .map(|ByKey(record)| record)
            .filter(move |record| record.term() == Some(term.as_str()))
    }

    pub fn update(&mut self, Delta { old, new }: &Delta<R>) {
        let pair = |record: &Arc<R>| Some((hash(record.term()?), ByKey(record.clone())));
        if let Some((hash, record)) = old.as_ref().and_then(pair) {
            self.0.remove(hash, record);
        }
        if let Some((hash, record)) = new.as_ref().and_then(pair) {
            self.0.insert(hash, record);
        }
    }
}

fn hash(term: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(term)
}
