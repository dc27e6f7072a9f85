//! New content for a file that exists, kept aside until all of it has arrived and is known to fit.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

/// Less than this needs no disk, so a small file can be replaced on a full one.
const MAX_MEMORY_BYTES: usize = 1 << 20;

/// A file with no name on the file system that holds `path`. The kernel frees it when it is closed.
pub fn unnamed_file(path: &Path) -> io::Result<File> {
    let (path, device) = (path.canonicalize()?, path.metadata()?.dev());
    // At the top, because inotify tells a directory's watchers about such a file too.
    let on_device = path.ancestors().take_while(|above| above.metadata().is_ok_and(|found| found.dev() == device));
    let top = on_device.last().unwrap_or(&path);
    OpenOptions::new().read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(top)
}

fn free_bytes(path: &Path) -> u64 {
    rustix::fs::statvfs(path).map_or(0, |found| found.f_bavail.saturating_mul(found.f_frsize))
}

/// Only an allocation gives a sure answer. A volume can only be asked, and /proc, which has no size, gets the benefit of doubt.
fn require_room(path: &Path, bytes: u64) -> io::Result<()> {
    let trial = match unnamed_file(path) {
        Ok(trial) => fallocate(&trial, FallocateFlags::empty(), 0, bytes),
        Err(_) => rustix::fs::statvfs(path)
            .and_then(|found| if found.f_blocks > 0 && free_bytes(path) < bytes { Err(Errno::NOSPC) } else { Ok(()) }),
    };
    match trial {
        Err(errno @ (Errno::NOSPC | Errno::DQUOT)) => Err(errno.into()),
        _ => Ok(()),
    }
}

pub struct Stage {
    target: PathBuf,
    length: u64,
    memory: Vec<u8>,
    file: Option<File>,
}

impl Stage {
    pub fn new(target: &Path) -> Self {
        Self { target: target.into(), length: 0, memory: Vec::new(), file: None }
    }

    /// On the root disk if that has more room than the target's file system, which then need not hold both versions.
    fn spill(&mut self) -> io::Result<File> {
        let mut places = [self.target.as_path(), Path::new("/")];
        places.sort_by_key(|place| std::cmp::Reverse(free_bytes(place)));
        let mut file = unnamed_file(places[0]).or_else(|_| unnamed_file(places[1]))?;
        file.write_all(&std::mem::take(&mut self.memory))?;
        Ok(file)
    }

    /// The content, or an error if it would not fit in the target's place. `frees_old` says that the target's blocks
    /// will be free before the copy begins.
    pub fn finish(self, frees_old: bool) -> io::Result<Box<dyn BufRead>> {
        let old = self.target.metadata().ok();
        let device = self.file.as_ref().map(File::metadata).transpose()?.map(|staged| staged.dev());
        let shares_disk = device.is_some() && old.as_ref().is_none_or(|old| Some(old.dev()) == device);
        let data_bytes = |old: Metadata| (old.blocks() * 512).min(old.len().next_multiple_of(old.blksize().max(1)));
        let missing = self.length.saturating_sub(old.filter(|_| frees_old).map_or(0, data_bytes));
        if !shares_disk && missing > 0 {
            require_room(&self.target, missing)?;
        }
        let Some(mut file) = self.file else { return Ok(Box::new(Cursor::new(self.memory))) };
        file.rewind()?;
        let is_tight = shares_disk && free_bytes(&self.target) / 2 < self.length;
        let content: Box<dyn Read> = if is_tight { Box::new(Shrinking(file)) } else { Box::new(file) };
        Ok(Box::new(BufReader::with_capacity(MAX_MEMORY_BYTES, content)))
    }
}

impl Write for Stage {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.file.is_none() && self.memory.len() + bytes.len() > MAX_MEMORY_BYTES {
            self.file = Some(self.spill()?);
        }
        match &mut self.file {
            Some(file) => file.write_all(bytes)?,
            None => self.memory.extend_from_slice(bytes),
        }
        self.length += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Frees what has been read, so that a copy on the same disk needs no room of its own.
struct Shrinking(File);

impl Read for Shrinking {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let read = self.0.stream_position()?;
        let _ = fallocate(&self.0, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, read);
        Ok(length)
    }
}
