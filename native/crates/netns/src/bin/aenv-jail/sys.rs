//! The system calls that the standard library lacks.

use std::ffi::{CStr, CString};
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Error};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libc::{c_int, c_long, c_uint, c_ulong};

const OPEN_TREE_CLONE: c_uint = 1;
const MOVE_MOUNT_F_EMPTY_PATH: c_uint = 4;

pub trait Context<T> {
    fn context(self, what: impl Display) -> io::Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, what: impl Display) -> io::Result<T> {
        self.map_err(|error| Error::new(error.kind(), format!("{what}: {error}")))
    }
}

pub fn check(result: impl Into<c_long>) -> io::Result<()> {
    if result.into() < 0 { Err(Error::last_os_error()) } else { Ok(()) }
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

/// So that no signal to the worker's helper reaches the VMM.
pub fn start_session() -> io::Result<()> {
    // SAFETY: the call takes no arguments.
    check(unsafe { libc::setsid() })
}

pub fn enter(namespace: &File, kind: c_int) -> io::Result<()> {
    // SAFETY: the call takes no pointer, and the descriptor is open.
    check(unsafe { libc::setns(namespace.as_raw_fd(), kind) })
}

pub fn change_folder(folder: &File) -> io::Result<()> {
    // SAFETY: the call takes no pointer, and the descriptor is open.
    check(unsafe { libc::fchdir(folder.as_raw_fd()) })
}

/// What is mounted from now on is seen by nobody else, and ends with this process.
pub fn keep_mounts_private() -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::unshare(libc::CLONE_NEWNS) })?;
    mount(c"none", Path::new("/"), libc::MS_REC | libc::MS_SLAVE, c"")
}

fn mount(kind: &CStr, target: &Path, flags: c_ulong, options: &CStr) -> io::Result<()> {
    let target = c_path(target)?;
    // SAFETY: the strings end in NUL and outlive the call.
    check(unsafe { libc::mount(kind.as_ptr(), target.as_ptr(), kind.as_ptr(), flags, options.as_ptr().cast()) })
}

pub fn mount_scratch(target: &Path) -> io::Result<()> {
    mount(c"tmpfs", target, libc::MS_NOSUID, c"mode=755,size=1m")
}

/// A mount of that file or folder, which can be attached in another namespace.
pub fn detach(source: &Path) -> io::Result<OwnedFd> {
    let (source, flags) = (c_path(source)?, OPEN_TREE_CLONE | (libc::O_CLOEXEC | libc::AT_RECURSIVE) as c_uint);
    // SAFETY: the string ends in NUL and outlives the call.
    let descriptor = unsafe { libc::syscall(libc::SYS_open_tree, libc::AT_FDCWD, source.as_ptr(), flags) };
    check(descriptor)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as c_int) })
}

/// The new mount allows devices and programs, whatever its source does.
pub fn attach(tree: &OwnedFd, target: &Path, writable: bool) -> io::Result<()> {
    let (from, to) = (tree.as_raw_fd(), c_path(target)?);
    // SAFETY: the strings end in NUL and outlive the call.
    check(unsafe {
        libc::syscall(libc::SYS_move_mount, from, c"".as_ptr(), libc::AT_FDCWD, to.as_ptr(), MOVE_MOUNT_F_EMPTY_PATH)
    })?;
    let access = if writable { 0 } else { libc::MS_RDONLY };
    mount(c"none", target, libc::MS_BIND | libc::MS_REMOUNT | libc::MS_NOSUID | access, c"")
}

/// `kind` is `S_IFBLK` or `S_IFCHR`.
pub fn make_device(path: &Path, kind: libc::mode_t, number: libc::dev_t, user: u32) -> io::Result<()> {
    let name = c_path(path)?;
    // SAFETY: the string ends in NUL and outlives the call.
    check(unsafe { libc::mknod(name.as_ptr(), kind | 0o600, number) })?;
    std::os::unix::fs::lchown(path, Some(user), Some(user))
}

/// So that the folders on the way to a jail's files are open to its user.
pub fn reset_umask() {
    // SAFETY: the call takes no pointer, and cannot fail.
    unsafe { libc::umask(0o022) };
}

pub fn forbid_new_privileges() -> io::Result<()> {
    // SAFETY: this option takes no pointer.
    check(unsafe { libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1 as c_ulong, 0 as c_ulong, 0 as c_ulong, 0 as c_ulong) })
}
