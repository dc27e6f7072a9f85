//! Declarations of libext2fs and of shim.c.

use super::inode::Inode;
use std::ffi::{c_char, c_int, c_long, c_uint, c_void};

pub type Handle = *mut c_void;
pub type Code = c_long;

/// Mirrors `struct summary` in shim.c.
#[repr(C)]
#[derive(Default)]
pub struct Summary {
    pub blocks: u64,
    pub free_blocks: u64,
    pub block_size: u32,
    pub inode_size: u32,
    pub blocks_per_group: u32,
    pub inodes_per_group: u32,
    pub groups: u32,
    pub inodes: u32,
    pub free_inodes: u32,
    pub log_groups_per_flex: u8,
    pub hash_version: u8,
    /// Whether the file system was unmounted or frozen, with nothing left to recover.
    pub clean: bool,
    /// Whether its journal may hold changes that its other blocks lack.
    pub needs_recovery: bool,
    pub checksummed: bool,
    /// Whether its features are the ones that this crate can write.
    pub editable: bool,
}

pub const BLOCK_FLAG_DATA_ONLY: c_int = 4;
pub const BLOCK_FLAG_READ_ONLY: c_int = 8;

type VisitBlock = unsafe extern "C" fn(Handle, *mut u64, i64, u64, c_int, *mut c_void) -> c_int;
type VisitEntry = unsafe extern "C" fn(*const u8, c_int, c_int, *mut c_char, *mut c_void) -> c_int;
type VisitXattr = unsafe extern "C" fn(*const c_char, *const u8, usize, *mut c_void) -> c_int;

unsafe extern "C" {
    pub fn shim_open(device: *mut c_void, writable: bool, fs: *mut Handle) -> Code;
    pub safe fn shim_is_out_of_space(code: Code) -> c_int;
    pub safe fn shim_is_bad_xattr(code: Code) -> c_int;
    pub safe fn shim_is_missing(code: Code) -> c_int;
    pub fn shim_inode_table(fs: Handle, group: u32, block: *mut u64) -> u32;
    pub fn shim_read_file(fs: Handle, ino: u32, offset: u64, data: *mut u8, length: c_uint, got: *mut c_uint) -> Code;
    pub fn shim_summarize(fs: Handle, summary: *mut Summary);
    pub fn shim_hash_name(fs: Handle, name: *const u8, length: c_int, hash: *mut u32) -> Code;
    pub fn shim_read_block(fs: Handle, block: u64, data: *mut u8) -> Code;
    pub fn shim_append_extent(extents: Handle, logical: u64, physical: u64, length: u32) -> Code;
    pub fn shim_drop_root_reserve(fs: Handle);
    pub fn shim_mark_inode_tables_zeroed(fs: Handle);

    pub safe fn error_message(code: Code) -> *const c_char;

    pub fn ext2fs_read_bitmaps(fs: Handle) -> Code;
    pub fn ext2fs_flush(fs: Handle) -> Code;
    pub fn ext2fs_free(fs: Handle);

    pub fn ext2fs_read_inode_full(fs: Handle, ino: u32, inode: *mut Inode, size: c_int) -> Code;
    pub fn ext2fs_write_inode_full(fs: Handle, ino: u32, inode: *const Inode, size: c_int) -> Code;
    pub fn ext2fs_new_inode(fs: Handle, near: u32, mode: c_int, map: Handle, ino: *mut u32) -> Code;
    pub fn ext2fs_inode_alloc_stats2(fs: Handle, ino: u32, in_use: c_int, is_directory: c_int);
    pub fn ext2fs_inode_has_valid_blocks2(fs: Handle, inode: *const Inode) -> c_int;

    pub fn ext2fs_new_range(
        fs: Handle,
        flags: c_int,
        goal: u64,
        wanted: u64,
        map: Handle,
        start: *mut u64,
        count: *mut u64,
    ) -> Code;
    pub fn ext2fs_block_alloc_stats_range(fs: Handle, start: u64, count: c_uint, in_use: c_int);
    pub fn ext2fs_block_iterate3(
        fs: Handle,
        ino: u32,
        flags: c_int,
        buffer: *mut c_char,
        visit: VisitBlock,
        context: *mut c_void,
    ) -> Code;
    pub fn ext2fs_extent_open(fs: Handle, ino: u32, extents: *mut Handle) -> Code;
    pub fn ext2fs_extent_free(extents: Handle);

    pub fn ext2fs_dir_iterate(
        fs: Handle,
        ino: u32,
        flags: c_int,
        buffer: *mut c_char,
        visit: VisitEntry,
        context: *mut c_void,
    ) -> Code;
    pub fn ext2fs_namei_follow(fs: Handle, root: u32, folder: u32, path: *const c_char, ino: *mut u32) -> Code;
    pub fn ext2fs_write_dir_block4(fs: Handle, block: u64, data: *mut u8, flags: c_int, ino: u32) -> Code;

    pub fn ext2fs_xattrs_open(fs: Handle, ino: u32, xattrs: *mut Handle) -> Code;
    pub fn ext2fs_xattrs_read(xattrs: Handle) -> Code;
    pub fn ext2fs_xattrs_iterate(xattrs: Handle, visit: VisitXattr, context: *mut c_void) -> Code;
    pub fn ext2fs_xattr_get(xattrs: Handle, name: *const c_char, value: *mut *mut u8, length: *mut usize) -> Code;
    pub fn ext2fs_xattr_set(xattrs: Handle, name: *const c_char, value: *const u8, length: usize) -> Code;
    pub fn ext2fs_xattrs_close(xattrs: *mut Handle) -> Code;
    pub fn ext2fs_free_ext_attr(fs: Handle, ino: u32, inode: *mut Inode) -> Code;
}
