use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crc32c::crc32c;
use nix::fcntl::{FallocateFlags, fallocate};

use crate::{COPY_BYTES, PAGE};

/// A page whose checksum really is this is merely read again.
const UNKNOWN: u32 = 0;

/// Smaller discards are not worth a call to the file system.
const MIN_PUNCH_BYTES: u64 = 64 * 1024;

/// The file of a writable layer. Each page's checksum is taken as it is written, so that a seal reads no data.
pub struct DataFile {
    pub file: Arc<File>,
    /// Only in memory: those of a dead process are taken from the file at the seal.
    checksums: Vec<u32>,
}

impl DataFile {
    pub fn new(file: File) -> Self {
        Self { file: Arc::new(file), checksums: Vec::new() }
    }

    pub fn write_at(&mut self, data: &[u8], position: u64) -> io::Result<()> {
        let position = position as usize;
        let pages = position / PAGE..(position + data.len()).div_ceil(PAGE);
        self.grow(pages.end);
        // A write that fails may have changed any of them.
        self.checksums[pages.clone()].fill(UNKNOWN);
        self.file.write_all_at(data, position as u64)?;
        for page in pages {
            match (page * PAGE).checked_sub(position).and_then(|start| data.get(start..start + PAGE)) {
                Some(whole) => self.checksums[page] = crc32c(whole),
                // The write has succeeded. If this read fails, the seal tries it again.
                None => drop(self.read_checksums(page..page + 1)),
            }
        }
        Ok(())
    }

    /// Frees the whole pages within `bytes`. Those at its edges may hold other data, and must keep their checksums.
    pub fn give_back(&self, bytes: Range<u64>) {
        let (start, end) = (bytes.start.next_multiple_of(PAGE as u64), bytes.end - bytes.end % PAGE as u64);
        if end >= start + MIN_PUNCH_BYTES {
            let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            // Where this fails the space is merely held until it is reused.
            let _ = fallocate(&self.file, punch, start as i64, (end - start) as i64);
        }
    }

    /// Unlike `give_back`, leaves nothing of what `bytes` held.
    pub fn wipe(&mut self, bytes: Range<u64>) -> io::Result<()> {
        let start = bytes.start.next_multiple_of(PAGE as u64).min(bytes.end);
        let end = (bytes.end - bytes.end % PAGE as u64).max(start);
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let is_punched = fallocate(&self.file, punch, start as i64, (end - start) as i64).is_ok();
        let pages = if is_punched { start..start } else { start..end };
        for range in [bytes.start..start, pages, end..bytes.end] {
            for position in range.clone().step_by(PAGE) {
                self.write_at(&[0; PAGE][..PAGE.min((range.end - position) as usize)], position)?;
            }
        }
        Ok(())
    }

    /// The checksums of the first `pages` pages. Those of pages that were given back are stale, and never used.
    pub fn checksums(&mut self, pages: usize) -> io::Result<&[u32]> {
        self.grow(pages);
        let mut next = 0;
        while let Some(known) = self.checksums[next..pages].iter().position(|&checksum| checksum == UNKNOWN) {
            let start = next + known;
            let run = self.checksums[start..pages].iter().take(COPY_BYTES / PAGE);
            next = start + run.take_while(|&&checksum| checksum == UNKNOWN).count();
            self.read_checksums(start..next)?;
        }
        Ok(&self.checksums[..pages])
    }

    fn grow(&mut self, pages: usize) {
        self.checksums.resize(self.checksums.len().max(pages), UNKNOWN);
    }

    /// What lies beyond the end of the file counts as zeros, as it will read once the file has grown.
    fn read_checksums(&mut self, pages: Range<usize>) -> io::Result<()> {
        let (mut bytes, start) = (vec![0; pages.len() * PAGE], (pages.start * PAGE) as u64);
        let present = self.file.metadata()?.len().saturating_sub(start).min(bytes.len() as u64);
        self.file.read_exact_at(&mut bytes[..present as usize], start)?;
        self.checksums[pages].iter_mut().zip(bytes.chunks(PAGE)).for_each(|(checksum, page)| *checksum = crc32c(page));
        Ok(())
    }
}
