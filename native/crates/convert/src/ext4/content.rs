//! The blocks of files and links.

use super::{BLOCK, FileSystem, Ino, check, sys};
use crate::failure::{Failure, Result};
use std::ffi::{c_int, c_void};
use std::io::Read;
use std::ops::Range;
use std::ptr::null_mut;

const CHUNK_BYTES: u64 = 1 << 20;
const MAX_FILE_BYTES: u64 = u32::MAX as u64 * BLOCK as u64;
const MAX_EXTENT_BLOCKS: u64 = 32_768;
const EXTENTS_IN_INODE: usize = 4;
const EXTENT_MAGIC: u32 = 0xf30a;
const MAX_SHORT_LINK_BYTES: usize = 59;

#[derive(PartialEq)]
pub struct Extent {
    pub logical: u64,
    pub physical: u64,
    pub length: u64,
}

fn push_extent(extents: &mut Vec<Extent>, next: Extent) {
    match extents.last_mut() {
        Some(last)
            if last.logical + last.length == next.logical
                && last.physical + last.length == next.physical
                && last.length + next.length <= MAX_EXTENT_BLOCKS =>
        {
            last.length += next.length;
        }
        _ => extents.push(next),
    }
}

/// Collects each block in a `Vec<Extent>`. The blocks of the extent tree itself have negative positions.
unsafe extern "C" fn collect_block(
    _fs: sys::Handle,
    block: *mut u64,
    position: i64,
    _parent: u64,
    _offset: c_int,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `extents_of` passes its vector as the context, and libext2fs passes the number of the current block.
    let (extents, physical) = unsafe { (&mut *context.cast::<Vec<Extent>>(), *block) };
    push_extent(extents, Extent { logical: position.max(0) as u64, physical, length: 1 });
    0
}

impl FileSystem {
    /// Fills a new file. `source` holds the bytes of `regions`, which ascend; the rest, and any block of zeros, is a hole.
    pub fn write_file(&mut self, ino: Ino, size: u64, regions: &[Range<u64>], source: &mut impl Read) -> Result<()> {
        if size > MAX_FILE_BYTES {
            return Err(Failure::invalid("a file is larger than 16 TiB"));
        }
        let mut extents = Vec::new();
        // The file's bytes from the block boundary `start` on.
        let (mut start, mut buffer) = (0, Vec::new());
        for region in regions {
            let mut position = region.start;
            while position < region.end {
                if position >= start + CHUNK_BYTES {
                    self.store(start, &mut buffer, &mut extents)?;
                    start = position - position % BLOCK as u64;
                }
                let end = region.end.min(start + CHUNK_BYTES);
                buffer.resize((end - start) as usize, 0);
                source.read_exact(&mut buffer[(position - start) as usize..]).map_err(Failure::from_input)?;
                position = end;
            }
        }
        self.store(start, &mut buffer, &mut extents)?;
        self.map_extents(ino, size, &extents)
    }

    /// Writes the blocks of `buffer` that are not all zeros, and empties it.
    fn store(&mut self, offset: u64, buffer: &mut Vec<u8>, extents: &mut Vec<Extent>) -> Result<()> {
        buffer.resize(buffer.len().next_multiple_of(BLOCK), 0);
        let used: Vec<bool> = buffer.chunks(BLOCK).map(|block| block != [0; BLOCK]).collect();
        let first = offset / BLOCK as u64;
        let mut logical = first;
        for run in used.chunk_by(|a, b| a == b) {
            let blocks = logical..logical + run.len() as u64;
            logical = blocks.end;
            if !run[0] {
                continue;
            }
            for extent in self.allocate(blocks)? {
                let bytes = &buffer[(extent.logical - first) as usize * BLOCK..][..extent.length as usize * BLOCK];
                self.device().write_data(extent.physical, bytes)?;
                push_extent(extents, extent);
            }
        }
        buffer.clear();
        Ok(())
    }

    /// Takes the lowest free blocks, so that the disk can shrink without moving data.
    pub(super) fn allocate(&mut self, mut blocks: Range<u64>) -> Result<Vec<Extent>> {
        let mut extents = Vec::new();
        while !blocks.is_empty() {
            let wanted = (blocks.end - blocks.start).min(MAX_EXTENT_BLOCKS);
            let (mut physical, mut length) = (0, 0);
            // SAFETY: the handle is open, and a null map means the file system's own.
            check(unsafe { sys::ext2fs_new_range(self.handle, 0, 0, wanted, null_mut(), &mut physical, &mut length) })?;
            // SAFETY: the handle is open, and the library has just chosen the range.
            unsafe { sys::ext2fs_block_alloc_stats_range(self.handle, physical, length as u32, 1) };
            extents.push(Extent { logical: blocks.start, physical, length });
            blocks.start += length;
        }
        Ok(extents)
    }

    /// Makes `extents` the whole content of an inode that owns no blocks.
    pub(super) fn map_extents(&mut self, ino: Ino, size: u64, extents: &[Extent]) -> Result<()> {
        let (inline, rest) = extents.split_at(extents.len().min(EXTENTS_IN_INODE));
        let mut root = [0; 15];
        root[..2].copy_from_slice(&[EXTENT_MAGIC | (inline.len() as u32) << 16, EXTENTS_IN_INODE as u32]);
        for (words, extent) in root[3..].chunks_mut(3).zip(inline) {
            let length_and_high_bits = extent.length | (extent.physical >> 32) << 16;
            words.copy_from_slice(&[extent.logical as u32, length_and_high_bits as u32, extent.physical as u32]);
        }
        self.update_inode(ino, |inode| {
            inode.set_size(size);
            inode.set_extent_root(root, extents.iter().map(|extent| extent.length).sum());
        })?;
        if rest.is_empty() {
            return Ok(());
        }
        let mut tree = null_mut();
        // SAFETY: the handle is open.
        check(unsafe { sys::ext2fs_extent_open(self.handle, ino, &mut tree) })?;
        let result = rest.iter().try_for_each(|extent| {
            // SAFETY: `tree` is open until it is freed below.
            check(unsafe { sys::shim_append_extent(tree, extent.logical, extent.physical, extent.length as u32) })
        });
        // SAFETY: `tree` is not used again.
        unsafe { sys::ext2fs_extent_free(tree) };
        result
    }

    fn extents_of(&self, ino: Ino) -> Result<Vec<Extent>> {
        self.blocks_of(ino, 0)
    }

    /// Without the blocks of the extent tree itself.
    pub fn data_extents(&self, ino: Ino) -> Result<Vec<Extent>> {
        self.blocks_of(ino, sys::BLOCK_FLAG_DATA_ONLY)
    }

    fn blocks_of(&self, ino: Ino, flags: c_int) -> Result<Vec<Extent>> {
        let mut extents: Vec<Extent> = Vec::new();
        let inode = self.read_inode(ino)?;
        // SAFETY: the handle is open, and the context is the vector that `collect_block` expects.
        unsafe {
            if sys::ext2fs_inode_has_valid_blocks2(self.handle, &inode) != 0 {
                let (flags, context) = (flags | sys::BLOCK_FLAG_READ_ONLY, (&raw mut extents).cast());
                check(sys::ext2fs_block_iterate3(self.handle, ino, flags, null_mut(), collect_block, context))?;
            }
        }
        Ok(extents)
    }

    /// Frees the data and the extent tree. The caller then rewrites the inode.
    pub(super) fn release_content(&mut self, ino: Ino) -> Result<()> {
        for extent in self.extents_of(ino)? {
            // SAFETY: the handle is open, and the library checks the range.
            unsafe { sys::ext2fs_block_alloc_stats_range(self.handle, extent.physical, extent.length as u32, -1) };
        }
        Ok(())
    }

    pub fn write_symlink(&mut self, ino: Ino, mut target: &[u8]) -> Result<()> {
        if target.is_empty() || target.len() >= BLOCK {
            return Err(Failure::invalid("a link's target is empty or longer than 4,095 bytes"));
        }
        let size = target.len() as u64;
        if target.len() > MAX_SHORT_LINK_BYTES {
            return self.write_file(ino, size, std::slice::from_ref(&(0..size)), &mut target);
        }
        self.update_inode(ino, |inode| {
            inode.set_size(size);
            for (index, byte) in target.iter().enumerate() {
                inode.map[index / 4] |= u32::from(*byte) << (index % 4 * 8);
            }
        })
    }

    pub fn read_symlink(&self, ino: Ino) -> Result<Vec<u8>> {
        let inode = self.read_inode(ino)?;
        let mut target: Vec<u8> = inode.map.iter().flat_map(|word| word.to_le_bytes()).collect();
        if let Some(extent) = self.extents_of(ino)?.first() {
            target.resize(self.summary().block_size as usize, 0);
            // SAFETY: the handle is open, and a block fits `target`.
            check(unsafe { sys::shim_read_block(self.handle, extent.physical, target.as_mut_ptr()) })?;
        }
        target.truncate(inode.size() as usize);
        Ok(target)
    }
}
