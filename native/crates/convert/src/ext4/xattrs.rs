//! Extended attributes.

use super::{FileSystem, FileType, Ino, Inode, check, sys};
use crate::failure::{Failure, Result};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::slice;

const MAX_NAME_BYTES: usize = 255;
const ACL_HEADER_BYTES: usize = 4;

/// Whether a container would see the attribute: Docker passes over those that Linux refuses, and overlayfs hides its own.
fn is_kept(name: &[u8], value: &[u8], file_type: FileType) -> bool {
    let is_under = |prefix: &str| name.len() > prefix.len() && name.starts_with(prefix.as_bytes());
    match name {
        b"system.posix_acl_access" => value.len() > ACL_HEADER_BYTES && file_type != FileType::Symlink,
        b"system.posix_acl_default" => value.len() > ACL_HEADER_BYTES && file_type == FileType::Directory,
        _ if is_under("user.") => matches!(file_type, FileType::Regular | FileType::Directory),
        _ => is_under("security.") || is_under("trusted.") && !is_under("trusted.overlay."),
    }
}

unsafe extern "C" fn collect_name(name: *const c_char, _: *const u8, _: usize, context: *mut c_void) -> c_int {
    // SAFETY: `read_all` passes its vector as the context, and libext2fs passes a terminated name.
    unsafe { (*context.cast::<Vec<CString>>()).push(CStr::from_ptr(name).into()) };
    0
}

/// Each value is asked for by name, since only that turns an ACL into the form that Linux shows.
unsafe fn read_all(set: sys::Handle) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let (mut names, mut xattrs) = (Vec::<CString>::new(), Vec::new());
    // SAFETY: the caller has opened `set`, the context is the vector that `collect_name` expects, and the library gives
    // each value as `length` bytes from `malloc`.
    unsafe {
        check(sys::ext2fs_xattrs_read(set))?;
        check(sys::ext2fs_xattrs_iterate(set, collect_name, (&raw mut names).cast()))?;
        for name in names {
            let (mut value, mut length) = (null_mut(), 0);
            check(sys::ext2fs_xattr_get(set, name.as_ptr(), &mut value, &mut length))?;
            let bytes = if length == 0 { &[] } else { slice::from_raw_parts(value, length) };
            xattrs.push((name.into_bytes(), bytes.to_vec()));
            libc::free(value.cast());
        }
    }
    Ok(xattrs)
}

impl FileSystem {
    /// Those that a container would see, in the order of their names.
    pub fn xattrs(&self, ino: Ino, file_type: FileType) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let mut set = null_mut();
        // SAFETY: the handle is open, and `set` is used only until it is closed.
        let mut xattrs = unsafe {
            check(sys::ext2fs_xattrs_open(self.handle, ino, &mut set))?;
            let all = read_all(set);
            check(sys::ext2fs_xattrs_close(&mut set)).and(all)?
        };
        xattrs.retain(|(name, value)| is_kept(name, value, file_type));
        xattrs.sort();
        Ok(xattrs)
    }

    /// Adds to the attributes that the inode has.
    pub fn set_xattrs(&mut self, ino: Ino, file_type: FileType, xattrs: &[(Vec<u8>, Vec<u8>)]) -> Result<()> {
        let mut kept = xattrs.iter().filter(|(name, value)| is_kept(name, value, file_type)).peekable();
        if kept.peek().is_none() {
            return Ok(());
        }
        let refusal = || Failure::invalid("an extended attribute is malformed, or together they pass ext4's 4 KiB");
        let mut set = null_mut();
        // SAFETY: the handle is open.
        check(unsafe { sys::ext2fs_xattrs_open(self.handle, ino, &mut set) })?;
        // SAFETY: `set` is open until it is closed below.
        let result = check(unsafe { sys::ext2fs_xattrs_read(set) }).and_then(|()| {
            kept.try_for_each(|(name, value)| {
                let name = CString::new(&name[..]).ok().filter(|_| name.len() <= MAX_NAME_BYTES).ok_or_else(refusal)?;
                // SAFETY: `set` is open, `name` is terminated, and the length is that of `value`.
                let code = unsafe { sys::ext2fs_xattr_set(set, name.as_ptr(), value.as_ptr(), value.len()) };
                if sys::shim_is_bad_xattr(code) != 0 { Err(refusal()) } else { check(code) }
            })
        });
        // SAFETY: `set` is not used again.
        result.and(check(unsafe { sys::ext2fs_xattrs_close(&mut set) }))
    }

    pub fn clear_xattrs(&mut self, ino: Ino) -> Result<()> {
        // SAFETY: the handle is open, and given no inode the library reads and writes the one on disk.
        check(unsafe { sys::ext2fs_free_ext_attr(self.handle, ino, null_mut()) })?;
        self.update_inode(ino, Inode::clear_inline_xattrs)
    }
}
