//! An ext4 file system in a file, edited through libext2fs.
//!
//! The safety of every libext2fs call here rests on `FileSystem::handle`, which is open from `open` until `drop`.

mod content;
mod device;
mod directory;
mod directory_layout;
mod inode;
mod reading;
mod sys;
mod xattrs;

pub use directory::DirectoryEntry;
pub use inode::{Attributes, FileType, Ino, Inode, ROOT, Time};
pub use sys::Summary;

use crate::failure::{Failure, Result};
use device::Device;
use inode::INODE_BYTES;
use std::ffi::{CStr, c_int};
use std::fs::{File, OpenOptions};
use std::path::Path;
use std::ptr::null_mut;

pub const BLOCK: usize = 4096;
pub const MAX_LINKS: u16 = 65_000;

pub struct FileSystem {
    handle: sys::Handle,
    /// Owned, but shared with libext2fs, which reads and writes through it.
    device: *mut Device,
    newest_inode: Ino,
}

fn check(code: sys::Code) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    if sys::shim_is_out_of_space(code) != 0 {
        return Err(Failure::invalid("the image does not fit on the disk that images are converted on"));
    }
    // SAFETY: com_err returns a terminated string for any code, and it is copied before the next call.
    let reason = unsafe { CStr::from_ptr(sys::error_message(code)) }.to_string_lossy();
    Err(Failure::failed(format!("the file system reported \"{reason}\"")))
}

impl FileSystem {
    /// Nothing is sure to be written before `finish`.
    pub fn open(path: &Path) -> Result<Self> {
        Self::on(OpenOptions::new().read(true).write(true).open(path)?, true)
    }

    pub fn on(file: File, writable: bool) -> Result<Self> {
        let device = Device::new(file)?;
        let mut fs = Self { handle: null_mut(), device: Box::into_raw(Box::new(device)), newest_inode: ROOT };
        // SAFETY: the device lives until `drop` has freed the handle.
        check(unsafe { sys::shim_open(fs.device.cast(), writable, &mut fs.handle) })?;
        Ok(fs)
    }

    pub fn open_for_editing(path: &Path) -> Result<Self> {
        let fs = Self::open(path)?;
        let summary = fs.summary();
        if !summary.editable || summary.block_size as usize != BLOCK || summary.inode_size as usize != INODE_BYTES {
            return Err(Failure::unsupported("the layers below it use ext4 features that cannot be built on"));
        }
        if !summary.clean {
            return Err(Failure::unsupported("the layers below it hold a file system that needs recovery"));
        }
        // SAFETY: the handle is open.
        check(unsafe { sys::ext2fs_read_bitmaps(fs.handle) })?;
        Ok(fs)
    }

    pub fn summary(&self) -> Summary {
        let mut summary = Summary::default();
        // SAFETY: the handle is open, and `Summary` mirrors the struct that the shim fills.
        unsafe { sys::shim_summarize(self.handle, &mut summary) };
        summary
    }

    /// Spares the guest's kernel from zeroing unused inode tables, which would put them in every snapshot. Each group
    /// records how much of its table was ever used, and nothing reads past that.
    pub fn mark_inode_tables_zeroed(&mut self) {
        // SAFETY: the handle is open.
        unsafe { sys::shim_mark_inode_tables_zeroed(self.handle) }
    }

    /// Lets every user fill the disk.
    pub fn drop_root_reserve(&mut self) {
        // SAFETY: the handle is open.
        unsafe { sys::shim_drop_root_reserve(self.handle) }
    }

    pub fn finish(mut self) -> Result<()> {
        // SAFETY: the handle is open.
        check(unsafe { sys::ext2fs_flush(self.handle) })?;
        Ok(self.device().flush()?)
    }

    fn device(&mut self) -> &mut Device {
        // SAFETY: libext2fs uses its pointer only during calls, and the borrow of `self` rules those out.
        unsafe { &mut *self.device }
    }

    pub fn read_inode(&self, ino: Ino) -> Result<Inode> {
        let mut inode = Inode::default();
        // SAFETY: the handle is open, and `Inode` is `INODE_BYTES` of plain integers.
        check(unsafe { sys::ext2fs_read_inode_full(self.handle, ino, &mut inode, INODE_BYTES as c_int) })?;
        Ok(inode)
    }

    fn write_inode(&mut self, ino: Ino, inode: &Inode) -> Result<()> {
        // SAFETY: as in `read_inode`; the library sets the checksum in a copy.
        check(unsafe { sys::ext2fs_write_inode_full(self.handle, ino, inode, INODE_BYTES as c_int) })
    }

    pub fn update_inode(&mut self, ino: Ino, update: impl FnOnce(&mut Inode)) -> Result<()> {
        let mut inode = self.read_inode(ino)?;
        update(&mut inode);
        self.write_inode(ino, &inode)
    }

    /// Takes low numbers first, so that the disk can shrink without renumbering.
    pub fn create_inode(&mut self, file_type: FileType, attributes: &Attributes) -> Result<Ino> {
        let mut ino = 0;
        // SAFETY: the handle is open, and a null map means the file system's own.
        check(unsafe { sys::ext2fs_new_inode(self.handle, self.newest_inode, 0, null_mut(), &mut ino) })?;
        // SAFETY: the handle is open, and the library has just chosen `ino`.
        unsafe { sys::ext2fs_inode_alloc_stats2(self.handle, ino, 1, (file_type == FileType::Directory).into()) };
        self.newest_inode = ino;
        self.write_inode(ino, &Inode::new(file_type, attributes))?;
        Ok(ino)
    }

    /// Drops one name of a file, or the only name of an emptied directory, and frees what has no name left.
    pub fn unlink(&mut self, ino: Ino, file_type: FileType) -> Result<()> {
        let is_directory = file_type == FileType::Directory;
        if !is_directory && self.read_inode(ino)?.links > 1 {
            return self.update_inode(ino, |inode| inode.links -= 1);
        }
        self.release_content(ino)?;
        self.clear_xattrs(ino)?;
        // SAFETY: the handle is open, and `ino` is in range because it has just been read.
        unsafe { sys::ext2fs_inode_alloc_stats2(self.handle, ino, -1, is_directory.into()) };
        self.newest_inode = self.newest_inode.min(ino);
        self.write_inode(ino, &Inode::default())
    }
}

impl Drop for FileSystem {
    fn drop(&mut self) {
        // SAFETY: `ext2fs_free` accepts null, and after it nothing else points to the device that `open` boxed.
        unsafe {
            sys::ext2fs_free(self.handle);
            drop(Box::from_raw(self.device));
        }
    }
}
