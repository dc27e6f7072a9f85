//! Reads and writes whole directories. libext2fs scans a directory for each name that it finds, adds or removes, which
//! would make a large one cost the square of its size.

use super::directory_layout::{Layout, lay_out};
use super::{BLOCK, FileSystem, FileType, Ino, MAX_LINKS, check, sys};
use crate::failure::{Failure, Result};
use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::slice;

#[derive(Clone, Copy)]
pub struct DirectoryEntry<'a> {
    pub name: &'a [u8],
    pub ino: Ino,
    pub file_type: FileType,
}

type OwnedEntry<Type> = (Box<[u8]>, Ino, Type);

unsafe extern "C" fn collect_entry(
    entry: *const u8,
    _: c_int,
    _: c_int,
    _: *mut c_char,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `all_entries` passes its vector as the context. libext2fs has checked that the entry's 8 bytes of
    // inode, record length, name length and type, and the name after them, lie within its block.
    unsafe {
        let name = slice::from_raw_parts(entry.add(8), usize::from(*entry.add(6)));
        (*context.cast::<Vec<OwnedEntry<u8>>>()).push((
            name.into(),
            entry.cast::<Ino>().read_unaligned(),
            *entry.add(7),
        ));
    }
    0
}

impl FileSystem {
    fn all_entries(&self, ino: Ino) -> Result<Vec<OwnedEntry<u8>>> {
        let mut entries: Vec<OwnedEntry<u8>> = Vec::new();
        let context = (&raw mut entries).cast();
        // SAFETY: the handle is open, and the context is the vector that `collect_entry` expects.
        check(unsafe { sys::ext2fs_dir_iterate(self.handle, ino, 0, null_mut(), collect_entry, context) })?;
        Ok(entries)
    }

    /// None for a directory that has been removed.
    pub fn parent_of(&self, ino: Ino) -> Result<Option<Ino>> {
        Ok(self.all_entries(ino)?.into_iter().find(|(name, ..)| **name == *b"..").map(|(_, parent, _)| parent))
    }

    /// Every entry but `.` and `..`.
    pub fn read_directory(&self, ino: Ino) -> Result<Vec<OwnedEntry<FileType>>> {
        let mut entries = self.all_entries(ino)?;
        entries.retain(|(name, ..)| !matches!(**name, [b'.'] | [b'.', b'.']));
        let file_type = |code| FileType::from_code(code).ok_or_else(|| Failure::failed("a directory is damaged"));
        entries.into_iter().map(|(name, ino, code)| Ok((name, ino, file_type(code)?))).collect()
    }

    /// Replaces all the entries of a directory.
    pub fn write_directory(&mut self, ino: Ino, parent: Ino, entries: &[DirectoryEntry]) -> Result<()> {
        let summary = self.summary();
        let layout = Layout { ino, parent, checksummed: summary.checksummed, hash_version: summary.hash_version };
        let mut blocks = lay_out(&layout, entries, |name| self.hash_name(name))?;

        self.release_content(ino)?;
        let extents = self.allocate(0..blocks.len() as u64)?;
        self.map_extents(ino, (blocks.len() * BLOCK) as u64, &extents)?;
        let links = 2 + entries.iter().filter(|entry| entry.file_type == FileType::Directory).count();
        self.update_inode(ino, |inode| {
            // ext4 writes 1 for a count that is too large to keep.
            inode.links = u16::try_from(links).ok().filter(|links| *links <= MAX_LINKS).unwrap_or(1);
            inode.set_indexed(blocks.len() > 1);
        })?;

        let places = extents.iter().flat_map(|extent| extent.physical..extent.physical + extent.length);
        for (place, block) in places.zip(&mut blocks) {
            // SAFETY: the handle is open, and `block` is one block long.
            check(unsafe { sys::ext2fs_write_dir_block4(self.handle, place, block.as_mut_ptr(), 0, ino) })?;
        }
        Ok(())
    }

    fn hash_name(&self, name: &[u8]) -> Result<u32> {
        let mut hash = 0;
        // SAFETY: the handle is open, and the length is that of `name`.
        check(unsafe { sys::shim_hash_name(self.handle, name.as_ptr(), name.len() as c_int, &mut hash) })?;
        Ok(hash)
    }
}
