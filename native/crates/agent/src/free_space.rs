//! Tells the host which blocks of a disk hold no file, for a VMM whose disk cannot discard them.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use serde::Deserialize;

use crate::call::{Reply, reply};
use crate::drives;
use crate::error::{Context, Result, check};
use crate::tasks::blocking;

const EXT4_IOC_CHECKPOINT: u64 = 0x4004_662b;
const CHECKPOINT_DISCARD: u32 = 1;
const FS_IOC_GETFSMAP: u64 = 0xc0c0_583b;
const HAS_SPECIAL_OWNER: u32 = 0x10;
const IS_LAST: u32 = 0x20;
const OWNER_FREE: u64 = 1;

const RECORDS_PER_CALL: usize = 512;
const MAX_RANGES: usize = 10_000;

/// The kernel's `fsmap`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Mapping {
    device: u32,
    flags: u32,
    physical: u64,
    owner: u64,
    offset: u64,
    length: u64,
    reserved: [u64; 3],
}

/// The kernel's `fsmap_head`, with room for its answer.
#[repr(C)]
struct Query {
    flags: [u32; 2],
    count: u32,
    entries: u32,
    reserved: [u64; 6],
    keys: [Mapping; 2],
    records: [Mapping; RECORDS_PER_CALL],
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Report {
    /// Asks for the first ranges that end after this byte, in place of the largest.
    from: Option<u64>,
    /// An attached drive, in place of the root disk.
    drive: Option<u8>,
}

impl Report {
    /// Answers with free ranges, each as its start and end in bytes.
    pub async fn run(self) -> Result<Reply> {
        blocking(move || {
            let root = self.drive.map_or_else(|| Ok(Some(File::open("/")?)), drives::open_writable)?;
            let Some(root) = root else { return reply(&Vec::<(u64, u64)>::new()) };
            // A deleted file's blocks are free only once the journal has that. If this fails, fewer are found.
            checkpoint(&root, 0);
            let mut ranges = free_ranges(&root).doing("map the free space of", "/")?;
            match self.from {
                Some(from) => ranges.retain(|&(_, end)| end > from),
                None => ranges.sort_unstable_by_key(|(start, end)| std::cmp::Reverse(end - start)),
            }
            ranges.truncate(MAX_RANGES);
            reply(&ranges)
        })
        .await
    }
}

/// Empties the journal, which remembers the names of deleted files. Not every disk can discard it.
pub fn discard_journal() -> Result<()> {
    checkpoint(&File::open("/")?, CHECKPOINT_DISCARD);
    Ok(())
}

fn checkpoint(root: &File, flags: u32) {
    // SAFETY: the request reads one 32-bit word of flags.
    unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_CHECKPOINT, &flags) };
}

fn free_ranges(root: &File) -> io::Result<Vec<(u64, u64)>> {
    let (first, all) = (Mapping::default(), u64::MAX);
    let last = Mapping { device: u32::MAX, flags: u32::MAX, physical: all, owner: all, offset: all, ..first };
    let mut query = Query {
        flags: [0; 2],
        count: RECORDS_PER_CALL as u32,
        entries: 0,
        reserved: [0; 6],
        keys: [first, last],
        records: [first; RECORDS_PER_CALL],
    };
    let mut ranges = Vec::new();
    loop {
        // SAFETY: the kernel writes to the head, and to at most `count` records after it.
        check(unsafe { libc::ioctl(root.as_raw_fd(), FS_IOC_GETFSMAP, &mut query) })?;
        let records = &query.records[..query.entries as usize];
        let free = records.iter().filter(|record| record.flags & HAS_SPECIAL_OWNER != 0 && record.owner == OWNER_FREE);
        ranges.extend(free.map(|record| (record.physical, record.physical + record.length)));
        match records.last() {
            Some(&record) if record.flags & IS_LAST == 0 => query.keys[0] = record,
            _ => return Ok(ranges),
        }
    }
}
