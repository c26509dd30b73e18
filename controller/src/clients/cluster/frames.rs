//! Cuts the stream of a watch into its events.

use bytes::{Buf, BytesMut};
use http::{HeaderMap, header};
use serde::de::DeserializeOwned;

use super::protobuf;

/// The most that one event may take, as in client-go. etcd stores 1.5 MiB by default.
const MAX_FRAME: usize = 16 << 20;

/// The encoding that kube-apiserver chose for a watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Each event is one line.
    Json,
    /// Each event follows its length, which takes four bytes, the highest first.
    Protobuf,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("an event is larger than {} MiB", MAX_FRAME >> 20)]
pub struct TooLarge;

/// What has arrived of a stream and has yet to be read.
pub struct Frames {
    format: Format,
    buffer: BytesMut,
    /// How much of the buffer is known to have no line's end.
    searched: usize,
}

impl Format {
    pub fn of(headers: &HeaderMap) -> Self {
        let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        if content_type.is_some_and(|name| name.starts_with(protobuf::MEDIA_TYPE)) {
            Self::Protobuf
        } else {
            Self::Json
        }
    }

    pub fn read<T: DeserializeOwned>(self, frame: &[u8]) -> Option<T> {
        match self {
            Self::Json => serde_json::from_slice(frame).ok(),
            Self::Protobuf => protobuf::event(frame).ok(),
        }
    }
}

impl Frames {
    pub fn new(format: Format) -> Self {
        Self { format, buffer: BytesMut::new(), searched: 0 }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next event, if all of it has arrived.
    pub fn pop(&mut self) -> Result<Option<BytesMut>, TooLarge> {
        let (before, length, after) = match self.format {
            Format::Json => {
                let end = memchr::memchr(b'\n', &self.buffer[self.searched..]);
                self.searched = end.map_or(self.buffer.len(), |end| self.searched + end);
                (0, self.searched, 1)
            }
            Format::Protobuf => match self.buffer.first_chunk() {
                Some(&length) => (length.len(), u32::from_be_bytes(length) as usize, 0),
                None => return Ok(None),
            },
        };
        if length > MAX_FRAME {
            return Err(TooLarge);
        }
        if self.buffer.len() < before + length + after {
            return Ok(None);
        }
        self.buffer.advance(before);
        let frame = self.buffer.split_to(length);
        self.buffer.advance(after);
        self.searched = 0;
        Ok(Some(frame))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::{Index, select};

    use super::*;
    use crate::testing::seeded;

    fn framed(format: Format, event: &[u8]) -> Vec<u8> {
        match format {
            Format::Json => [event, b"\n"].concat(),
            Format::Protobuf => [&(event.len() as u32).to_be_bytes(), event].concat(),
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_stream_yields_its_whole_events_however_it_is_chunked_and_wherever_it_ends(
            format in select(vec![Format::Json, Format::Protobuf]),
            mut events in vec(vec(any::<u8>(), 0..300), 0..8),
            sizes in vec(1..400usize, 1..5),
            end: Index,
        ) {
            if format == Format::Json {
                events.iter_mut().for_each(|event| event.retain(|&byte| byte != b'\n'));
            }
            let stream = Vec::from_iter(events.iter().flat_map(|event| framed(format, event)));
            for end in [end.index(stream.len() + 1), stream.len()] {
                let (mut rest, mut sizes) = (&stream[..end], sizes.iter().cycle());
                let (mut frames, mut read) = (Frames::new(format), Vec::new());
                while !rest.is_empty() {
                    frames.push(rest.split_off(..rest.len().min(*sizes.next().unwrap())).unwrap());
                    while let Some(frame) = frames.pop().unwrap() {
                        read.push(frame.to_vec());
                    }
                }
                let mut sent = 0;
                let whole = events.iter().take_while(|event| {
                    sent += framed(format, event).len();
                    sent <= end
                });
                prop_assert_eq!(read, Vec::from_iter(whole.cloned()));
            }
        }
    }

    #[test]
    fn an_event_over_the_limit_is_refused_before_its_end_arrives() {
        for format in [Format::Json, Format::Protobuf] {
            let mut frames = Frames::new(format);
            frames.push(&framed(format, &vec![b'x'; MAX_FRAME]));
            assert_eq!(frames.pop().unwrap().unwrap().len(), MAX_FRAME);
            frames.push(&framed(format, &vec![b'x'; MAX_FRAME + 1])[..=MAX_FRAME]);
            assert_eq!(frames.pop().err(), Some(TooLarge));
        }
    }
}
