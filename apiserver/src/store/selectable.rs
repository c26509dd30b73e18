//! What selectors read of a row.

use std::sync::Arc;

use chandler_crds::Served;

use super::Key;

/// Ends each value. No text in UTF-8 has this byte.
const END: u8 = 0xff;

/// A row's namespace, name, selectable fields and labels.
pub(crate) struct Selectable {
    pub key: Key,
    names: Arc<Names>,
    /// The value of each field, and then of each label.
    values: Box<[u8]>,
}

/// The paths of a row's fields and the keys of its labels, which most rows of a kind have in common.
#[derive(Default)]
pub(crate) struct Names {
    fields: &'static [&'static str],
    labels: Box<[String]>,
}

impl Selectable {
    /// `last` has the names of the row before, and is left with this row's.
    pub fn of<T: Served>(row: &T, last: &mut Arc<Names>) -> Self {
        let labels = || row.metadata().labels.iter().flatten();
        if last.fields != T::FIELDS || !labels().map(|(key, _)| key).eq(&last.labels) {
            let labels = labels().map(|(key, _)| key.clone()).collect();
            *last = Arc::new(Names { fields: T::FIELDS, labels });
        }
        let mut values = Vec::new();
        let mut push = |value: &str| {
            values.extend_from_slice(value.as_bytes());
            values.push(END);
        };
        T::FIELDS.iter().for_each(|path| push(&row.field(path).unwrap_or_default()));
        labels().for_each(|(_, value)| push(value));
        // The copy has no spare capacity.
        Self { key: Key::of(row.metadata()), names: last.clone(), values: values.as_slice().into() }
    }

    pub fn namespace(&self) -> &str {
        &self.key.namespace
    }

    /// An unset field reads as empty.
    pub fn field(&self, path: &str) -> &str {
        match path {
            "metadata.namespace" => self.namespace(),
            "metadata.name" => &self.key.name,
            _ => {
                let index = self.names.fields.iter().position(|field| *field == path);
                index.and_then(|index| self.value(index)).unwrap_or("")
            }
        }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        let index = self.names.labels.iter().position(|own| own == key)?;
        self.value(self.names.fields.len() + index)
    }

    fn value(&self, index: usize) -> Option<&str> {
        str::from_utf8(self.values.split(|byte| *byte == END).nth(index)?).ok()
    }
}
