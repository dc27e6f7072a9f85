//! Mounts and a network that only one command sees.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, Timespec, Timestamps, UTIME_OMIT};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use serde::Deserialize;

use super::scratch::SCRATCH;
use crate::error::{Code, Context, Result, check};

const MAX_LINKS: usize = 40;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Isolation {
    mounts: Vec<Mount>,
    /// Leaves it only a loopback interface.
    no_network: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Mount {
    target: PathBuf,
    /// A file or a folder. Without it the target gets a new tmpfs, of `bytes` if that is given.
    source: Option<PathBuf>,
    bytes: Option<u64>,
    read_only: bool,
}

impl Isolation {
    /// Moves the calling thread, and so the processes that it starts, into new namespaces for good.
    pub fn enter(mut self) -> Result<MountPoints> {
        let network = if self.no_network { libc::CLONE_NEWNET } else { 0 };
        // SAFETY: it takes only flags, and none of these affects the descriptors or the memory that threads share.
        check(unsafe { libc::unshare(libc::CLONE_FS | libc::CLONE_NEWNS | network) })
            .doing("isolate", "the command")?;
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).doing("isolate", "/")?;
        if self.no_network {
            bring_up_loopback().doing("configure", "lo")?;
            // A sysfs lists the interfaces of the namespace that mounted it.
            for (kind, target) in [("sysfs", "/sys"), ("cgroup2", "/sys/fs/cgroup")] {
                mount::mount(kind, target, kind, MountFlags::empty(), None).doing("mount", target)?;
            }
        }

        // An outer mount comes first, and stays writable until the inner ones have their mount points.
        self.mounts.sort_by_key(|mount| mount.target.components().count());
        let mut made = MountPoints(Vec::new());
        let mut read_only = Vec::new();
        for mount in &self.mounts {
            mount.attach(&mut made).doing("mount", &mount.target)?;
            read_only.extend(mount.read_only.then_some(&mount.target));
        }
        for target in read_only {
            mount::mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "").doing("protect", target)?;
        }
        // There may be none.
        let _ = mount::unmount(SCRATCH, UnmountFlags::DETACH);
        Ok(made)
    }
}

fn bring_up_loopback() -> Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as i16 };
    let mut settings = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru };
    settings.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    // SAFETY: the request reads one `ifreq`, with its name and its flags.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &settings) })?;
    Ok(())
}

impl Mount {
    fn attach(&self, made: &mut MountPoints) -> Result<()> {
        let is_folder = self.source.as_ref().is_none_or(|source| source.is_dir());
        made.make(&self.target, is_folder, MAX_LINKS)?;
        if self.target.is_dir() != is_folder {
            let message = if is_folder { "the image has a file there" } else { "the image has a folder there" };
            return Err(Code::Invalid.error(message));
        }
        if let Some(source) = &self.source {
            return Ok(mount::mount_bind(source, &self.target)?);
        }
        let size = self.bytes.map(|bytes| format!("size={bytes}")).unwrap_or_default();
        let options = CString::new(size).unwrap_or_default();
        Ok(mount::mount("tmpfs", &self.target, "tmpfs", MountFlags::NOSUID, options.as_c_str())?)
    }
}

/// The files and folders that were made to be mounted on, each as its folder and its name. Dropping this removes those
/// that are still empty.
pub struct MountPoints(Vec<(File, OsString)>);

impl MountPoints {
    fn make(&mut self, path: &Path, is_folder: bool, links_left: usize) -> Result<()> {
        let (Some(parent), Some(name), false) = (path.parent(), path.file_name(), path.exists()) else { return Ok(()) };
        if let Ok(target) = fs::read_link(path) {
            return self.make(&parent.join(target), is_folder, links_left.checked_sub(1).ok_or(Errno::LOOP)?);
        }
        self.make(parent, true, links_left)?;
        let folder = File::open(parent)?;
        keeping_time(&folder, || match is_folder {
            true => rustix::fs::mkdirat(&folder, name, Mode::from(0o755)),
            false => rustix::fs::mknodat(&folder, name, FileType::RegularFile, Mode::from(0o644), 0),
        })?;
        self.0.push((folder, name.into()));
        Ok(())
    }
}

impl Drop for MountPoints {
    fn drop(&mut self) {
        for (folder, name) in self.0.iter().rev() {
            let Ok(found) = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
            let is_folder = FileType::from_raw_mode(found.st_mode) == FileType::Directory;
            if is_folder || found.st_size == 0 {
                let flags = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
                let _ = keeping_time(folder, || rustix::fs::unlinkat(folder, name, flags));
            }
        }
    }
}

fn keeping_time(folder: &File, change: impl FnOnce() -> rustix::io::Result<()>) -> Result<()> {
    let before = folder.metadata()?;
    change()?;
    let last_modification = Timespec { tv_sec: before.mtime(), tv_nsec: before.mtime_nsec() };
    let times = Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT }, last_modification };
    Ok(rustix::fs::futimens(folder, &times)?)
}
