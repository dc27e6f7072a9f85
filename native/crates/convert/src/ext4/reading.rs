//! Finds and reads files.

use super::{FileSystem, Ino, ROOT, check, sys};
use crate::failure::Result;
use std::ffi::CString;
use std::ops::Range;

impl FileSystem {
    /// Follows links, which cannot lead out of this file system.
    pub fn look_up(&self, path: &str) -> Result<Option<Ino>> {
        let Ok(path) = CString::new(path) else { return Ok(None) };
        let mut ino = 0;
        // SAFETY: the handle is open, and the path is terminated.
        let code = unsafe { sys::ext2fs_namei_follow(self.handle, ROOT, ROOT, path.as_ptr(), &mut ino) };
        if sys::shim_is_missing(code) != 0 { Ok(None) } else { check(code).map(|()| Some(ino)) }
    }

    /// Fewer bytes come back only at the file's end.
    pub fn read_file(&self, ino: Ino, offset: u64, length: u32) -> Result<Vec<u8>> {
        let (mut bytes, mut got) = (vec![0; length as usize], 0);
        // SAFETY: the handle is open, and the buffer has `length` bytes.
        check(unsafe { sys::shim_read_file(self.handle, ino, offset, bytes.as_mut_ptr(), length, &mut got) })?;
        bytes.truncate(got as usize);
        Ok(bytes)
    }

    /// The inodes of a group that have ever been used, and the byte at which the first lies.
    pub fn inode_table(&self, group: u32) -> (Range<Ino>, u64) {
        let (summary, mut block) = (self.summary(), 0);
        // SAFETY: the handle is open, and the library finds the descriptor of any group that the summary counts.
        let used = unsafe { sys::shim_inode_table(self.handle, group.min(summary.groups - 1), &mut block) };
        let first = group * summary.inodes_per_group + 1;
        (first..first + used, block * u64::from(summary.block_size))
    }
}
