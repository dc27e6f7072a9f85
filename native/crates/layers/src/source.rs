use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use crate::corrupt;

/// Bytes that never change and can be read in any order.
pub trait Source: Send + Sync {
    fn size(&self) -> u64;

    /// Fills `buffer`, or fails.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    /// Says that these bytes were wrong. Returns whether reading them again may give other bytes.
    fn distrust(&self, _offset: u64, _length: u64) -> bool {
        false
    }

    /// Fails unless the range lies within the source.
    fn check_range(&self, offset: u64, length: usize) -> io::Result<()> {
        match offset.checked_add(length as u64) {
            Some(end) if end <= self.size() => Ok(()),
            _ => Err(corrupt("it is cut short")),
        }
    }
}

pub struct FileSource {
    file: Arc<File>,
    size: u64,
}

impl FileSource {
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::new(Arc::new(File::open(path)?))
    }

    pub fn new(file: Arc<File>) -> io::Result<Self> {
        Ok(Self { size: file.metadata()?.len(), file })
    }
}

impl Source for FileSource {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.check_range(offset, buffer.len())?;
        self.file.read_exact_at(buffer, offset)
    }
}

impl Source for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.check_range(offset, buffer.len())?;
        buffer.copy_from_slice(&self[offset as usize..][..buffer.len()]);
        Ok(())
    }
}

pub(crate) fn read_array<const N: usize>(source: &dyn Source, offset: u64) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_at(&mut bytes, offset)?;
    Ok(bytes)
}

/// Visits a table of `count` records. It is read piece by piece, so a count that lies allocates nothing.
pub(crate) fn read_table<const N: usize>(
    source: &dyn Source,
    offset: u64,
    count: u64,
    mut visit: impl FnMut(&[u8; N]) -> io::Result<()>,
) -> io::Result<()> {
    let per_piece = crate::COPY_BYTES / N;
    let mut piece = Vec::new();
    for first in (0..count).step_by(per_piece) {
        piece.resize((count - first).min(per_piece as u64) as usize * N, 0);
        source.read_at(&mut piece, offset + first * N as u64)?;
        piece.as_chunks().0.iter().try_for_each(&mut visit)?;
    }
    Ok(())
}
