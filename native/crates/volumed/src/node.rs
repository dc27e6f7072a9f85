//! One file, folder or link of the file system that holds the volumes. Nothing here follows a link or `..`.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{self, AtFlags, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, Statx, StatxFlags, Timestamps, Uid};
use rustix::io::Errno;

use crate::caller::Caller;
use crate::error::{Result, check};

pub const MAX_NAME: usize = 255;
const MAX_HANDLE: usize = libc::MAX_HANDLE_SZ as usize;
const INODE_WAIT: Duration = Duration::from_secs(1);

pub fn kind(stat: &Statx) -> FileType {
    FileType::from_raw_mode(stat.stx_mode.into())
}

pub fn is_folder(stat: &Statx) -> bool {
    kind(stat) == FileType::Directory
}

/// Asks a shared file system's server, since this host's cache may be behind another host's writes.
fn stat_at(folder: impl AsFd, name: &[u8]) -> Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC;
    Ok(fs::statx(folder, name, flags, StatxFlags::BASIC_STATS)?)
}

/// Stale once the last name is gone.
pub fn stat(file: impl AsFd) -> Result<Statx> {
    let stat = stat_at(file, b"")?;
    if stat.stx_nlink == 0 { Err(Errno::STALE.into()) } else { Ok(stat) }
}

/// No file is ever setuid or setgid. On a folder, setgid only passes its group on.
pub fn safe_mode(kind: FileType, mode: u32) -> Mode {
    Mode::from_raw_mode(mode & if kind == FileType::Directory { 0o3777 } else { 0o1777 })
}

/// The name of one entry of a folder.
#[derive(Clone, Copy)]
pub struct Name<'a>(&'a [u8]);

impl<'a> Name<'a> {
    pub fn new(bytes: &'a (impl AsRef<[u8]> + ?Sized)) -> Result<Self> {
        match bytes.as_ref() {
            long if long.len() > MAX_NAME => Err(Errno::NAMETOOLONG.into()),
            b"" | b"." | b".." => Err(Errno::ACCESS.into()),
            path if path.contains(&b'/') || path.contains(&0) => Err(Errno::ACCESS.into()),
            name => Ok(Self(name)),
        }
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }
}

#[repr(C)]
struct RawHandle {
    length: u32,
    kind: [u8; 4],
    bytes: [u8; MAX_HANDLE],
}

/// The file system's own name for a file, which is the same on every host and after any rename. It opens any file of
/// that file system, so it must never come unchecked from a guest.
pub struct KernelHandle(pub Vec<u8>);

impl KernelHandle {
    fn of(folder: impl AsFd, name: &[u8]) -> Result<Self> {
        let name = CString::new(name).map_err(|_| Errno::INVAL)?;
        let mut raw = RawHandle { length: MAX_HANDLE as u32, kind: [0; 4], bytes: [0; MAX_HANDLE] };
        let (folder, flags, mut mount) = (folder.as_fd().as_raw_fd(), libc::AT_EMPTY_PATH, 0);
        // SAFETY: `raw` has the layout of `file_handle`, with as much room as its length says.
        check(unsafe {
            libc::syscall(libc::SYS_name_to_handle_at, folder, name.as_ptr(), &raw mut raw, &raw mut mount, flags)
        })?;
        Ok(Self([&raw.kind, &raw.bytes[..raw.length as usize]].concat()))
    }

    fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        let (kind, bytes) = self.0.split_first_chunk().ok_or(Errno::STALE)?;
        let mut raw = RawHandle { length: bytes.len() as u32, kind: *kind, bytes: [0; MAX_HANDLE] };
        raw.bytes.get_mut(..bytes.len()).ok_or(Errno::STALE)?.copy_from_slice(bytes);
        // SAFETY: `raw` has the layout of `file_handle`, and its length is within its bytes.
        let open = || check(unsafe { libc::syscall(libc::SYS_open_by_handle_at, libc::AT_FDCWD, &raw, flags.bits()) });
        let (mut opened, deadline) = (open(), Instant::now() + INODE_WAIT);
        // ext4 answers so for a removed file while its inode is becoming a new one. Only a later call tells that from
        // a real lack of memory, which must not make a living file stale.
        while opened == Err(Errno::NOMEM.into()) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
            opened = open();
        }
        let fd = opened?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
    }
}

pub struct Entry {
    pub name: Vec<u8>,
    pub inode: u64,
    /// Where the listing goes on after this entry.
    pub cookie: u64,
}

pub struct Node {
    fd: OwnedFd,
    /// As of when it was opened.
    pub stat: Statx,
}

impl AsFd for Node {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Node {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        Ok(Self { stat: stat(&fd)?, fd })
    }

    /// The folder of all volumes.
    pub fn top() -> Result<Self> {
        Self::new(fs::openat(fs::CWD, ".", OFlags::PATH, Mode::empty())?)
    }

    pub fn by_handle(handle: &KernelHandle) -> Result<Self> {
        Self::new(handle.open(OFlags::PATH)?)
    }

    pub fn handle(&self) -> Result<KernelHandle> {
        KernelHandle::of(self, b"")
    }

    pub fn kind(&self) -> FileType {
        kind(&self.stat)
    }

    pub fn child(&self, name: Name) -> Result<Self> {
        // Another file system's handles would mean other files in this one.
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let fd = fs::openat2(self, name.0, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty(), within)?;
        Self::new(fd).map_err(|error| if error == Errno::STALE.into() { Errno::NOENT.into() } else { error })
    }

    /// This and `handle_of` keep nothing open, because NFS would turn the removal of an open file into a rename.
    pub fn stat_of(&self, name: Name) -> Result<Statx> {
        stat_at(self, name.0)
    }

    pub fn handle_of(&self, name: Name) -> Result<KernelHandle> {
        KernelHandle::of(self, name.0)
    }

    /// For the server's own files, whose names no guest chooses.
    pub fn own_file(&self, name: &str, flags: OFlags) -> Result<File> {
        Ok(fs::openat(self, name, flags | OFlags::RDWR | OFlags::NOFOLLOW, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// Only a regular file opens.
    pub fn open(&self, flags: OFlags) -> Result<File> {
        match self.kind() {
            FileType::RegularFile => self.reopen(flags),
            FileType::Directory => Err(Errno::ISDIR.into()),
            _ => Err(Errno::INVAL.into()),
        }
    }

    /// With `.` and `..`. The cookie 0 is the start.
    pub fn entries(&self, cookie: u64) -> Result<impl Iterator<Item = Result<Entry>> + use<>> {
        let mut listing = Dir::new(fs::openat(self, ".", OFlags::DIRECTORY, Mode::empty())?)?;
        listing.seek(cookie as i64)?;
        Ok(listing.map(|entry| {
            let entry = entry?;
            Ok(Entry { name: entry.file_name().to_bytes().to_vec(), inode: entry.ino(), cookie: entry.offset() as u64 })
        }))
    }

    pub fn names(&self) -> Result<impl Iterator<Item = Result<Vec<u8>>> + use<>> {
        let names = self.entries(0)?.map(|entry| Ok(entry?.name));
        Ok(names.filter(|name: &Result<Vec<u8>>| !matches!(name.as_deref(), Ok(b"." | b".."))))
    }

    pub fn target(&self) -> Result<Vec<u8>> {
        if self.kind() != FileType::Symlink {
            return Err(Errno::INVAL.into());
        }
        Ok(fs::readlinkat(self, "", Vec::new())?.into_bytes())
    }

    pub fn unlink(&self, name: Name, is_folder: bool) -> Result<()> {
        Ok(fs::unlinkat(self, name.0, if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() })?)
    }

    pub fn set_owner(&self, uid: Option<u32>, gid: Option<u32>, caller: &Caller) -> Result<()> {
        if uid == Some(u32::MAX) || gid == Some(u32::MAX) {
            return Err(Errno::INVAL.into());
        }
        if uid.is_none() && gid.is_none() {
            return Ok(());
        }
        caller.act(|| Ok(fs::chownat(self, "", uid.map(Uid::from_raw), gid.map(Gid::from_raw), AtFlags::EMPTY_PATH)?))
    }

    pub fn set_mode(&self, mode: u32, caller: &Caller) -> Result<()> {
        let mode = safe_mode(self.kind(), mode);
        match self.kind() {
            FileType::Symlink => Ok(()),
            FileType::RegularFile | FileType::Directory | FileType::Fifo => {
                let file = self.reopen(OFlags::NONBLOCK)?;
                caller.act(|| Ok(fs::fchmod(&file, mode)?))
            }
            // A socket does not open, and only Linux 6.6 and later have this call.
            _ => caller.act(|| {
                let (fd, flags) = (self.fd.as_raw_fd(), libc::AT_EMPTY_PATH);
                // SAFETY: the one pointer is to a constant string.
                check(unsafe { libc::syscall(libc::SYS_fchmodat2, fd, c"".as_ptr(), mode.bits(), flags) }).map(drop)
            }),
        }
    }

    pub fn set_times(&self, times: &Timestamps, caller: &Caller) -> Result<()> {
        caller.act(|| Ok(fs::utimensat(self, "", times, AtFlags::EMPTY_PATH)?))
    }

    /// The kernel has no way to sync what is neither a file nor a folder.
    pub fn sync(&self) -> Result<()> {
        match self.kind() {
            FileType::RegularFile | FileType::Directory => Ok(self.reopen(OFlags::RDONLY)?.sync_all()?),
            _ => Ok(()),
        }
    }

    fn reopen(&self, flags: OFlags) -> Result<File> {
        Ok(self.handle()?.open(flags)?.into())
    }
}
