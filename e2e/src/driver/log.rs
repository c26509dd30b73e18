//! An append-only file of JSON lines that several processes share.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    marker::PhantomData,
    path::PathBuf,
};

use serde::{Serialize, de::DeserializeOwned};

pub(super) struct Log<T> {
    path: PathBuf,
    /// How many bytes [`Log::read_new`] has consumed.
    offset: u64,
    record: PhantomData<fn(T)>,
}

impl<T: Serialize + DeserializeOwned> Log<T> {
    pub fn new(path: PathBuf) -> Self {
        Self { path, offset: 0, record: PhantomData }
    }

    /// Shuts out everyone else who locks the log, until the result is dropped.
    pub fn lock(&self) -> io::Result<File> {
        let file = self.open()?;
        file.lock()?;
        Ok(file)
    }

    pub fn append(&self, record: &T) -> io::Result<()> {
        // The leading newline ends whatever a killed writer left unfinished.
        let mut line = vec![b'\n'];
        serde_json::to_writer(&mut line, record)?;
        line.push(b'\n');
        self.open()?.write_all(&line)
    }

    /// The records that anyone has appended since the last call.
    pub fn read_new(&mut self) -> io::Result<Vec<T>> {
        let mut file = self.open()?;
        file.seek(SeekFrom::Start(self.offset))?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;

        let mut records = Vec::new();
        let lines = bytes.split_inclusive(|&byte| byte == b'\n');
        for line in lines.map_while(|line| line.strip_suffix(b"\n")) {
            match serde_json::from_slice(line) {
                Ok(record) => records.push(record),
                Err(blank_or_torn) if blank_or_torn.is_eof() => {}
                Err(error) => return Err(error.into()),
            }
            self.offset += line.len() as u64 + 1;
        }
        Ok(records)
    }

    fn open(&self) -> io::Result<File> {
        File::options().read(true).append(true).create(true).open(&self.path)
    }
}
