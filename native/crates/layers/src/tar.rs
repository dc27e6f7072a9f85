//! The tar wrapper: an archive whose one member is the layer.

use std::io;
use std::sync::Arc;

use crate::corrupt;
use crate::source::{Source, read_array};

const BLOCK: usize = 512;
const SIZE_FIELD: std::ops::Range<usize> = 124..136;
const CHECKSUM_FIELD: std::ops::Range<usize> = 148..156;
const TYPE_FIELD: usize = 156;

struct Member {
    archive: Arc<dyn Source>,
    start: u64,
    size: u64,
}

impl Source for Member {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.check_range(offset, buffer.len())?;
        self.archive.read_at(buffer, self.start + offset)
    }

    fn distrust(&self, offset: u64, length: u64) -> bool {
        self.archive.distrust(self.start + offset, length)
    }
}

/// The archive's member, or `source` itself if it is not an archive.
pub(crate) fn unwrap(source: Arc<dyn Source>) -> io::Result<Arc<dyn Source>> {
    let header = read_array::<BLOCK>(&*source, 0)?;
    if !is_header(&header) {
        return Ok(source);
    }
    let (start, size) = match header[TYPE_FIELD] {
        b'0' | 0 => (BLOCK as u64, octal(&header[SIZE_FIELD])),
        b'x' => {
            let records = read_array::<BLOCK>(&*source, BLOCK as u64)?;
            let member = read_array::<BLOCK>(&*source, 2 * BLOCK as u64)?;
            (3 * BLOCK as u64, pax_size(&records).or_else(|| octal(&member[SIZE_FIELD])))
        }
        _ => return Err(corrupt("its tar wrapper does not begin with a file")),
    };
    match size {
        Some(size) if size <= source.size() - start => Ok(Arc::new(Member { archive: source, start, size })),
        _ => Err(corrupt("its tar wrapper gives a wrong size")),
    }
}

fn is_header(block: &[u8; BLOCK]) -> bool {
    let counted = |(at, &byte): (usize, &u8)| u64::from(if CHECKSUM_FIELD.contains(&at) { b' ' } else { byte });
    &block[257..262] == b"ustar"
        && &block[263..265] == b"00"
        && octal(&block[CHECKSUM_FIELD]) == Some(block.iter().enumerate().map(counted).sum())
}

fn octal(field: &[u8]) -> Option<u64> {
    let digits = str::from_utf8(field).ok()?.trim_matches([' ', '\0']);
    if digits.is_empty() { Some(0) } else { u64::from_str_radix(digits, 8).ok() }
}

/// Records have the form `<length> <key>=<value>\n`.
fn pax_size(records: &[u8]) -> Option<u64> {
    records
        .split(|&byte| byte == b'\n')
        .find_map(|record| str::from_utf8(record).ok()?.split_once(' ')?.1.strip_prefix("size=")?.parse().ok())
}
