//! The files that a VMM is given. Each appears in its folder, and nothing else of the host's does.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::sys::{self, Context};

#[derive(Deserialize)]
pub struct Grant {
    name: String,
    path: PathBuf,
    writable: bool,
}

enum Source {
    Mount(OwnedFd),
    BlockDevice(libc::dev_t),
    /// Of a file that only root may read.
    Copy(Vec<u8>),
}

/// A grant that no longer depends on any mount namespace.
pub struct Held<'a> {
    grant: &'a Grant,
    source: Source,
}

/// A mount can be copied only from within its namespace, which a path under `/proc/<pid>/root` names.
fn detach(path: &Path) -> io::Result<OwnedFd> {
    let foreign = path.to_str().and_then(|path| path.strip_prefix("/proc/")?.split_once("/root/"));
    let Some((pid, inside)) = foreign else { return sys::detach(path) };
    let own = File::open("/proc/self/ns/mnt")?;
    sys::enter(&File::open(format!("/proc/{pid}/ns/mnt"))?, libc::CLONE_NEWNS)?;
    let tree = sys::detach(&Path::new("/").join(inside));
    sys::enter(&own, libc::CLONE_NEWNS)?;
    tree
}

fn open(grant: &Grant) -> io::Result<Source> {
    let metadata = fs::metadata(&grant.path)?;
    if metadata.file_type().is_block_device() {
        Ok(Source::BlockDevice(metadata.rdev()))
    } else if grant.writable || metadata.mode() & libc::S_IROTH != 0 {
        detach(&grant.path).map(Source::Mount)
    } else {
        fs::read(&grant.path).map(Source::Copy)
    }
}

pub fn hold(grants: &[Grant]) -> io::Result<Vec<Held<'_>>> {
    let hold = |grant| open(grant).map(|source| Held { grant, source });
    grants.iter().map(|grant| hold(grant).context(format_args!("cannot open the {} file", grant.name))).collect()
}

impl Held<'_> {
    /// Puts the file in the working folder.
    pub fn place(&self, user: u32) -> io::Result<()> {
        let target = Path::new(&self.grant.name);
        let create = || File::create_new(target);
        match &self.source {
            Source::Mount(tree) => create().and_then(|_| sys::attach(tree, target, self.grant.writable)),
            Source::BlockDevice(number) => sys::make_device(target, libc::S_IFBLK, *number, user),
            Source::Copy(data) => create().and_then(|mut file| {
                fchown(&file, Some(user), Some(user))?;
                file.write_all(data)
            }),
        }
        .context(format_args!("cannot put the {} file in the jail", self.grant.name))
    }
}
