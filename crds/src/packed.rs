//! A row's JSON, kept as its differences from another row of its kind.
//!
//! Most of a row is field names, and values such as the driver's name that its neighbours have too.
//! Unpacking is a few copies, so a list is not slowed as it would be by a general compressor.

use std::sync::Arc;

/// How many rows are packed against one model. Taking a new one follows what rows look like now.
const ROWS_FOR_A_MODEL: usize = 256;
/// A shorter match saves less than its step takes.
const MIN_MATCH: usize = 6;
/// Lengths take one byte, and places in the model two.
const MAX_RUN: usize = u8::MAX as usize;
const MAX_MODEL: usize = u16::MAX as usize;

/// Bytes that [`Packer::pack`] was given. Clones share them.
#[derive(Clone, Debug)]
pub struct Packed(Arc<Differences>);

#[derive(Debug)]
struct Differences {
    model: Arc<Vec<u8>>,
    /// Each step is a count of its own bytes, the length and the start of the part of the model
    /// that follows them, and then those bytes.
    steps: Box<[u8]>,
}

impl Packed {
    /// The bytes as they were.
    pub fn unpack(&self) -> Vec<u8> {
        let Differences { model, steps } = &*self.0;
        let (mut bytes, mut steps) = (Vec::with_capacity(model.len() + steps.len()), &**steps);
        while let [own, length, low, high, rest @ ..] = steps {
            let (own, later) = rest.split_at(usize::from(*own));
            let start = usize::from(u16::from_le_bytes([*low, *high]));
            bytes.extend_from_slice(own);
            bytes.extend_from_slice(&model[start..start + usize::from(*length)]);
            steps = later;
        }
        bytes
    }
}

/// Packs the rows of one kind.
#[derive(Debug, Default)]
pub struct Packer {
    model: Arc<Vec<u8>>,
    /// The places of the model's quotation marks, in the order of the text from there on.
    quotes: Vec<usize>,
    rows_left: usize,
}

impl Packer {
    /// Takes any bytes, but saves memory only on JSON that is like that of earlier calls.
    pub fn pack(&mut self, json: &[u8]) -> Packed {
        if self.rows_left == 0 {
            self.take_as_model(&json[..json.len().min(MAX_MODEL)]);
        }
        self.rows_left -= 1;
        // `json[done..at]` has found no match.
        let (mut steps, mut done, mut at) = (Vec::new(), 0, 0);
        while let Some(skipped) = json[at..].iter().position(|byte| *byte == b'"') {
            at += skipped;
            let (start, ahead) = self.longest_match(&json[at..]);
            let before = self.model[..start].iter().rev().zip(json[done..at].iter().rev());
            let behind = before.take_while(|(a, b)| a == b).count();
            if behind + ahead < MIN_MATCH {
                at += 1;
                continue;
            }
            push_steps(&mut steps, &json[done..at - behind], start - behind, behind + ahead);
            at += ahead;
            done = at;
        }
        push_steps(&mut steps, &json[done..], 0, 0);
        // The copy has no spare capacity.
        Packed(Arc::new(Differences { model: self.model.clone(), steps: steps.as_slice().into() }))
    }

    fn take_as_model(&mut self, model: &[u8]) {
        self.quotes = (0..model.len()).filter(|at| model[*at] == b'"').collect();
        self.quotes.sort_unstable_by_key(|at| &model[*at..]);
        (self.model, self.rows_left) = (Arc::new(model.to_vec()), ROWS_FOR_A_MODEL);
    }

    /// The start and the length of the longest part of the model with which `text` begins.
    fn longest_match(&self, text: &[u8]) -> (usize, usize) {
        let place = self.quotes.partition_point(|start| &self.model[*start..] < text);
        let neighbours = self.quotes[place.saturating_sub(1)..].iter().take(2);
        let length =
            |start: usize| self.model[start..].iter().zip(text).take_while(|(a, b)| a == b).count();
        let matches = neighbours.map(|&start| (start, length(start)));
        matches.max_by_key(|(_, length)| *length).unwrap_or_default()
    }
}

/// Adds the steps that write `own`, and then `length` bytes of the model from `start`.
fn push_steps(steps: &mut Vec<u8>, mut own: &[u8], mut start: usize, mut length: usize) {
    while !own.is_empty() || length > 0 {
        let (run, rest) = own.split_at(own.len().min(MAX_RUN));
        let copied = if rest.is_empty() { length.min(MAX_RUN) } else { 0 };
        steps.extend([run.len() as u8, copied as u8]);
        steps.extend((start as u16).to_le_bytes());
        steps.extend_from_slice(run);
        (own, start, length) = (rest, start + copied, length - copied);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn row(n: usize) -> String {
        let node = format!("ip-10-0-{n}.eu-west-1.compute.internal");
        format!(
            r#"{{"metadata":{{"name":"fast-{n}","labels":{{"csi.storage.k8s.io/drivername":"disk.csi.example.com","topology.example.com/node":"{node}"}}}},"storageClassName":"fast","nodeTopology":{{"matchLabels":{{"topology.example.com/node":"{node}"}}}},"capacity":"{n}Gi"}}"#
        )
    }

    #[test]
    fn rows_of_a_kind_take_a_fraction_of_their_json_even_after_an_odd_first_one() {
        let mut packer = Packer::default();
        packer.pack(b"{}");
        let packed = Vec::from_iter((0..1000).map(|n| packer.pack(row(n).as_bytes())));
        for (n, packed) in packed.iter().enumerate() {
            assert_eq!(packed.unpack(), row(n).as_bytes());
            assert!(n < ROWS_FOR_A_MODEL || packed.0.steps.len() * 5 < row(n).len(), "{n}");
        }
    }

    #[test]
    fn a_row_may_be_longer_than_a_model() {
        let (mut packer, long) = (Packer::default(), String::from_iter((0..400).map(row)));
        assert!(long.len() > MAX_MODEL);
        for text in [&long, &long[MAX_MODEL - 1000..], &"x".repeat(1000), ""] {
            assert_eq!(packer.pack(text.as_bytes()).unpack(), text.as_bytes());
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_text_comes_back_as_it_was(texts in prop::collection::vec("(\"|a|ab|é|c{300}){0,40}", 1..6)) {
            let mut packer = Packer::default();
            for text in texts {
                prop_assert_eq!(packer.pack(text.as_bytes()).unpack(), text.as_bytes());
            }
        }
    }
}
