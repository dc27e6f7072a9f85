//! The disk's file. Every call on it is a round trip to the block daemon and every written byte ends up in the layer,
//! so metadata is cached and written once, if it changed, and file data is gathered into long runs.

use super::BLOCK;
use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::slice;

const READ_AHEAD_BLOCKS: u64 = 16;
const MAX_RUN_BYTES: usize = 4 << 20;
const MAX_CACHED_BLOCKS: usize = (256 << 20) / BLOCK;
const EIO: c_int = 5;

struct Page {
    bytes: Box<[u8]>,
    dirty: bool,
}

pub struct Device {
    file: File,
    blocks: u64,
    pages: HashMap<u64, Page>,
    /// Consecutive blocks that wait to be written, from `run_start` on.
    run: Vec<u8>,
    run_start: u64,
}

impl Device {
    pub fn new(mut file: File) -> io::Result<Self> {
        let blocks = file.seek(SeekFrom::End(0))? / BLOCK as u64;
        Ok(Self { file, blocks, pages: HashMap::new(), run: Vec::new(), run_start: 0 })
    }

    /// Writes whole blocks past the cache.
    pub fn write_data(&mut self, start: u64, bytes: &[u8]) -> io::Result<()> {
        for block in start..start + (bytes.len() / BLOCK) as u64 {
            self.pages.remove(&block);
        }
        self.extend_run(start, bytes)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let mut dirty: Vec<_> = self.pages.drain().filter(|(_, page)| page.dirty).collect();
        dirty.sort_unstable_by_key(|(block, _)| *block);
        for (block, page) in dirty {
            self.extend_run(block, &page.bytes)?;
        }
        self.write_run()
    }

    fn run_end(&self) -> u64 {
        self.run_start + (self.run.len() / BLOCK) as u64
    }

    fn extend_run(&mut self, start: u64, bytes: &[u8]) -> io::Result<()> {
        if start != self.run_end() || self.run.len() >= MAX_RUN_BYTES {
            self.write_run()?;
            self.run_start = start;
        }
        self.run.extend_from_slice(bytes);
        Ok(())
    }

    fn write_run(&mut self) -> io::Result<()> {
        self.file.write_all_at(&self.run, self.run_start * BLOCK as u64)?;
        self.run.clear();
        Ok(())
    }

    fn load_around(&mut self, block: u64) -> io::Result<()> {
        if self.pages.len() >= MAX_CACHED_BLOCKS {
            self.flush()?;
        }
        let start = block - block % READ_AHEAD_BLOCKS;
        let end = (start + READ_AHEAD_BLOCKS).min(self.blocks).max(start);
        if start < self.run_end() && self.run_start < end {
            self.write_run()?;
        }
        let mut window = vec![0; (end - start) as usize * BLOCK];
        self.file.read_exact_at(&mut window, start * BLOCK as u64)?;
        for (block, bytes) in (start..).zip(window.chunks(BLOCK)) {
            self.pages.entry(block).or_insert_with(|| Page { bytes: bytes.into(), dirty: false });
        }
        Ok(())
    }

    /// Calls `visit` with each page of a byte range, the position in that page and the part of the range there.
    fn visit(
        &mut self,
        offset: u64,
        length: usize,
        mut visit: impl FnMut(&mut Page, usize, std::ops::Range<usize>),
    ) -> io::Result<()> {
        let mut done = 0;
        while done < length {
            let position = offset + done as u64;
            let (block, within) = (position / BLOCK as u64, position as usize % BLOCK);
            if !self.pages.contains_key(&block) {
                self.load_around(block)?;
            }
            let count = (BLOCK - within).min(length - done);
            visit(self.pages.get_mut(&block).ok_or(io::ErrorKind::UnexpectedEof)?, within, done..done + count);
            done += count;
        }
        Ok(())
    }

    fn read(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.visit(offset, bytes.len(), |page, within, part| {
            bytes[part.clone()].copy_from_slice(&page.bytes[within..within + part.len()]);
        })
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.visit(offset, bytes.len(), |page, within, part| {
            let old = &mut page.bytes[within..within + part.len()];
            page.dirty |= *old != bytes[part.clone()];
            old.copy_from_slice(&bytes[part]);
        })
    }
}

fn errno_of(result: io::Result<()>) -> c_int {
    result.map_or_else(|error| error.raw_os_error().unwrap_or(EIO), |()| 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn aenv_device_read(device: *mut c_void, offset: u64, data: *mut u8, length: usize) -> c_int {
    // SAFETY: `device` is the one given to `shim_open`, which no reference borrows during a libext2fs call, and
    // libext2fs passes a buffer of `length` bytes.
    errno_of(unsafe { (*device.cast::<Device>()).read(offset, slice::from_raw_parts_mut(data, length)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn aenv_device_write(device: *mut c_void, offset: u64, data: *const u8, length: usize) -> c_int {
    // SAFETY: as in `aenv_device_read`.
    errno_of(unsafe { (*device.cast::<Device>()).write(offset, slice::from_raw_parts(data, length)) })
}
