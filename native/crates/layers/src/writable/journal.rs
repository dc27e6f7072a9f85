use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use crate::extent::Extent;
use crate::lsmt::format::{ENTRY, decode_entry, encode_entry};

/// Index entries in the order they were made. Later ones cover earlier ones.
pub struct Journal {
    path: PathBuf,
    file: File,
    entries: usize,
    /// A failed append left entries behind that could not be removed.
    has_stray_tail: bool,
}

impl Journal {
    pub fn create(path: PathBuf) -> io::Result<Self> {
        Ok(Self { file: File::create(&path)?, path, entries: 0, has_stray_tail: false })
    }

    pub fn replay(path: PathBuf, mut apply: impl FnMut(Extent)) -> io::Result<Self> {
        let bytes = fs::read(&path)?;
        let (entries, _torn) = bytes.as_chunks();
        for entry in entries {
            decode_entry(entry)?.map(&mut apply);
        }
        let file = File::options().write(true).open(&path)?;
        Ok(Self { path, file, entries: entries.len(), has_stray_tail: false })
    }

    pub fn entries(&self) -> usize {
        self.entries
    }

    pub fn append<'a>(&mut self, extents: impl Iterator<Item = &'a Extent>) -> io::Result<()> {
        let end = (self.entries * ENTRY) as u64;
        if self.has_stray_tail {
            self.file.set_len(end)?;
            self.has_stray_tail = false;
        }
        let bytes: Vec<u8> = extents.flat_map(encode_entry).collect();
        if let Err(error) = self.file.write_all_at(&bytes, end) {
            self.has_stray_tail = self.file.set_len(end).is_err();
            return Err(error);
        }
        self.entries += bytes.len() / ENTRY;
        Ok(())
    }

    /// Replaces the whole journal at once.
    pub fn rewrite<'a>(&mut self, extents: impl Iterator<Item = &'a Extent>) -> io::Result<()> {
        let mut fresh = Self::create(self.path.with_extension("draft"))?;
        fresh.append(extents)?;
        fs::rename(&fresh.path, &self.path)?;
        fresh.path = self.path.clone();
        *self = fresh;
        Ok(())
    }
}
