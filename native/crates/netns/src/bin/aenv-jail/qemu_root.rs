//! QEMU has no jailer, so this makes its root folder: the system's programs and libraries, and two devices.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::sys::{self, Context};

const SYSTEM: [&str; 4] = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache"];
const DEVICES: [(&str, u32, u32); 2] = [("null", 1, 3), ("urandom", 1, 9)];

pub const PRELOAD: &str = "/read_only_memory.so";
const PRELOAD_BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/read_only_memory.so"));

/// Where `path` of the jail is on the way there, with its folder made.
fn inside(root: &Path, path: &Path) -> io::Result<std::path::PathBuf> {
    let target = root.join(path.strip_prefix("/").unwrap_or(path));
    fs::create_dir_all(target.parent().unwrap_or(root))?;
    Ok(target)
}

fn mirror(root: &Path, path: &Path) -> io::Result<()> {
    let kind = match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        found => found?.file_type(),
    };
    let target = inside(root, path)?;
    if kind.is_symlink() {
        return symlink(fs::read_link(path)?, target);
    }
    if kind.is_dir() { fs::create_dir(&target) } else { File::create_new(&target).map(drop) }?;
    sys::attach(&sys::detach(path)?, &target, false)
}

/// `program` has no links in its path.
pub fn furnish(root: &Path, program: &Path, user: u32) -> io::Result<()> {
    // A QEMU in /opt/qemu/bin has its firmware and modules in /opt/qemu.
    let prefix = program.ancestors().nth(2).filter(|prefix| prefix.parent().is_some()).unwrap_or(program);
    let elsewhere = (!SYSTEM.iter().any(|path| prefix.starts_with(path))).then_some(prefix);
    for path in SYSTEM.iter().map(Path::new).chain(elsewhere) {
        mirror(root, path).context(path.display())?;
    }
    for (name, major, minor) in DEVICES {
        let path = inside(root, &Path::new("/dev").join(name))?;
        sys::make_device(&path, libc::S_IFCHR, libc::makedev(major, minor), user)?;
    }
    fs::write(inside(root, Path::new(PRELOAD))?, PRELOAD_BYTES)
}
