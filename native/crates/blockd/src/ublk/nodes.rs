//! The device nodes, on a tmpfs in the keeper's mount namespace. Those in `/dev` will not do: the kernel gives a name
//! to another device as soon as it is free, and a container does not get new ones.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::libc::dev_t;
use nix::mount::MsFlags;
use nix::sys::stat::{Mode, SFlag, mknod};

use crate::errors::{Context, unless_missing};

pub fn mount(mount_point: &Path) -> io::Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC;
    nix::mount::mount(Some("aenv"), mount_point, Some("tmpfs"), flags, Some("mode=700")).context("cannot mount a tmpfs")
}

pub struct Nodes {
    /// The mount point, as a path that works in any mount namespace.
    pub root: PathBuf,
}

impl Nodes {
    pub fn disk(&self, export: u64) -> PathBuf {
        self.root.join(export.to_string())
    }

    pub fn loss_marker(&self, export: u64) -> PathBuf {
        self.disk(export).with_extension("lost")
    }

    pub fn add_disk(&self, export: u64, number: dev_t) -> io::Result<()> {
        make(&self.disk(export), SFlag::S_IFBLK, number)
    }

    pub fn remove_disk(&self, export: u64) -> io::Result<()> {
        unless_missing(fs::remove_file(self.disk(export)))?;
        unless_missing(fs::remove_file(self.loss_marker(export))).map(drop)
    }

    /// Opens the character device through which device `id` is served.
    pub fn open_channel(&self, id: u32, number: dev_t) -> io::Result<File> {
        let path = self.root.join(format!("ublkc{id}"));
        make(&path, SFlag::S_IFCHR, number)?;
        let channel = File::options().read(true).write(true).open(&path);
        fs::remove_file(path)?;
        channel.context(format_args!("cannot open ublk device {id}"))
    }

    /// Removes all that does not belong to an export that `keep` accepts.
    pub fn retain(&self, keep: impl Fn(u64) -> bool) -> io::Result<()> {
        for entry in fs::read_dir(&self.root)? {
            let path = entry?.path();
            if !path.file_stem().and_then(|stem| stem.to_str()?.parse().ok()).is_some_and(&keep) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

fn make(path: &Path, kind: SFlag, number: dev_t) -> io::Result<()> {
    match mknod(path, kind, Mode::S_IRUSR | Mode::S_IWUSR, number) {
        Err(Errno::EEXIST) => Ok(()),
        outcome => outcome.context("cannot make a device node"),
    }
}
