//! Splits a message into its numbered fields.

use std::borrow::Cow;

use prost::encoding::decode_varint;

use super::Malformed;

/// The wire types, which are the low three bits of a tag.
const VARINT: u32 = 0;
const FIXED_64: u32 = 1;
const LENGTH_DELIMITED: u32 = 2;
const FIXED_32: u32 = 5;

const BROKEN: Malformed = Malformed("a field is cut short or has no valid tag");
const MISTYPED: Malformed = Malformed("a field has another wire type");

/// A field's value before its type is known.
#[derive(Clone, Copy)]
pub enum Raw<'a> {
    Number(u64),
    Bytes(&'a [u8]),
    /// A number of fixed width, which no field that is read has.
    Fixed,
}

/// The fields of a message that have yet to be read.
#[derive(Clone, Copy)]
pub struct Reader<'a>(&'a [u8]);

impl<'a> Raw<'a> {
    pub fn is_empty(self) -> bool {
        matches!(self, Self::Number(0) | Self::Bytes([]))
    }

    pub fn number(self) -> Result<u64, Malformed> {
        if let Self::Number(number) = self { Ok(number) } else { Err(MISTYPED) }
    }

    pub fn bytes(self) -> Result<&'a [u8], Malformed> {
        if let Self::Bytes(bytes) = self { Ok(bytes) } else { Err(MISTYPED) }
    }

    pub fn fields(self) -> Result<Reader<'a>, Malformed> {
        self.bytes().map(Reader)
    }

    /// A Go string may hold any bytes, and one such object must not make a whole list unreadable.
    /// Each invalid byte is replaced, as kube-apiserver does in JSON.
    pub fn text(self) -> Result<Cow<'a, str>, Malformed> {
        let bytes = self.bytes()?;
        if let Ok(text) = str::from_utf8(bytes) {
            return Ok(text.into());
        }
        let mut text = String::new();
        for chunk in bytes.utf8_chunks() {
            text.push_str(chunk.valid());
            text.extend(chunk.invalid().iter().map(|_| char::REPLACEMENT_CHARACTER));
        }
        Ok(text.into())
    }

    /// One field of this message.
    pub fn find(self, wanted: u32) -> Result<Option<Self>, Malformed> {
        let (mut fields, mut found) = (self.fields()?, None);
        while let Some((number, raw)) = fields.next()? {
            if number == wanted {
                found = Some(raw);
            }
        }
        Ok(found)
    }

    /// The same for a string or a message, which is empty if it is absent.
    pub fn find_or_empty(self, wanted: u32) -> Result<Self, Malformed> {
        Ok(self.find(wanted)?.unwrap_or(Self::Bytes(&[])))
    }
}

impl<'a> Reader<'a> {
    pub fn next(&mut self) -> Result<Option<(u32, Raw<'a>)>, Malformed> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let tag = u32::try_from(self.varint()?).map_err(|_| BROKEN)?;
        let (number, wire_type) = (tag >> 3, tag & 7);
        let raw = match wire_type {
            _ if number == 0 => return Err(BROKEN),
            VARINT => Raw::Number(self.varint()?),
            LENGTH_DELIMITED => {
                let length = self.varint()?.try_into().map_err(|_| BROKEN)?;
                Raw::Bytes(self.take(length)?)
            }
            FIXED_32 => self.take(4).map(|_| Raw::Fixed)?,
            FIXED_64 => self.take(8).map(|_| Raw::Fixed)?,
            _ => return Err(BROKEN),
        };
        Ok(Some((number, raw)))
    }

    /// Takes the fields at the front that have this number, as a message of their own. Go writes
    /// the items of a list or a map in one such run. A second run would reach serde as a duplicate
    /// field, which is an error.
    pub fn take_run(&mut self, number: u32) -> Result<Raw<'a>, Malformed> {
        let (mut ahead, mut length) = (*self, 0);
        while ahead.next()?.is_some_and(|(next, _)| next == number) {
            length = self.0.len() - ahead.0.len();
        }
        self.take(length).map(Raw::Bytes)
    }

    #[inline(always)]
    fn varint(&mut self) -> Result<u64, Malformed> {
        // Nearly every tag and length is one byte, and reading them is much of a cold start.
        if let [byte @ ..0x80, rest @ ..] = self.0 {
            self.0 = rest;
            return Ok((*byte).into());
        }
        decode_varint(&mut self.0).map_err(|_| BROKEN)
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..length).ok_or(BROKEN)
    }
}
