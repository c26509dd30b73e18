//! What selectors read of a row, packed into two allocations.

use std::borrow::Cow;

use chandler_crds::Served;

/// The namespace and the name come before the fields.
const FIRST_FIELD: usize = 2;

/// A row's namespace, name, selectable fields, and then each label's key and value.
pub(crate) struct Selectable {
    fields: &'static [&'static str],
    text: Box<str>,
    /// Where each value ends in `text`.
    ends: Box<[usize]>,
}

impl Selectable {
    pub fn of<T: Served>(row: &T) -> Self {
        let metadata = row.metadata();
        let names = [&metadata.namespace, &metadata.name];
        let mut values =
            Vec::from_iter(names.map(|name| name.as_deref().unwrap_or_default().into()));
        values.extend(T::FIELDS.iter().map(|path| row.field(path).unwrap_or_default()));
        for (key, value) in metadata.labels.iter().flatten() {
            values.extend([Cow::from(key), Cow::from(value)]);
        }
        let mut end = 0;
        let ends = values.iter().map(|value| {
            end += value.len();
            end
        });
        Self { fields: T::FIELDS, ends: ends.collect(), text: values.concat().into() }
    }

    pub fn namespace(&self) -> &str {
        self.value(0)
    }

    pub fn name(&self) -> &str {
        self.value(1)
    }

    /// An unset field reads as empty.
    pub fn field(&self, path: &str) -> &str {
        match path {
            "metadata.namespace" => self.namespace(),
            "metadata.name" => self.name(),
            _ => match self.fields.iter().position(|field| *field == path) {
                Some(index) => self.value(FIRST_FIELD + index),
                None => "",
            },
        }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        let mut keys = (FIRST_FIELD + self.fields.len()..self.ends.len()).step_by(2);
        keys.find(|index| self.value(*index) == key).map(|index| self.value(index + 1))
    }

    fn value(&self, index: usize) -> &str {
        let start = if index == 0 { 0 } else { self.ends[index - 1] };
        &self.text[start..self.ends[index]]
    }
}
