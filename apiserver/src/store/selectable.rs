//! What selectors read of a row.

use chandler_crds::Served;

use super::Key;

/// Ends each value. No text in UTF-8 has this byte.
const END: u8 = 0xff;

/// A row's namespace, name, selectable fields and labels.
pub(crate) struct Selectable {
    pub key: Key,
    fields: &'static [&'static str],
    /// The value of each field, and then each label's key and value.
    values: Box<[u8]>,
}

impl Selectable {
    pub fn of<T: Served>(row: &T) -> Self {
        let mut values = Vec::new();
        let mut push = |value: &str| {
            values.extend_from_slice(value.as_bytes());
            values.push(END);
        };
        T::FIELDS.iter().for_each(|path| push(&row.field(path).unwrap_or_default()));
        for (key, value) in row.metadata().labels.iter().flatten() {
            push(key);
            push(value);
        }
        // The copy has no spare capacity.
        Self { key: Key::of(row.metadata()), fields: T::FIELDS, values: values.as_slice().into() }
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
                let index = self.fields.iter().position(|field| *field == path);
                index.and_then(|index| str::from_utf8(self.values().nth(index)?).ok()).unwrap_or("")
            }
        }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        let mut labels = self.values().skip(self.fields.len());
        loop {
            let (own_key, value) = (labels.next()?, labels.next()?);
            if own_key == key.as_bytes() {
                return str::from_utf8(value).ok();
            }
        }
    }

    fn values(&self) -> impl Iterator<Item = &[u8]> {
        self.values.split(|byte| *byte == END)
    }
}
