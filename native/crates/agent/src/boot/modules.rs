//! The kernel's modules: a few from the initramfs at once, and all others from a read-only disk when asked for.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};

use super::AGENT;
use crate::error::{Context, Result, tolerate};
use crate::modprobe::MODULES;

const DISK: &str = "/dev/vdb";
const MODPROBE: &str = "/dev/.aenv/modprobe";

pub fn load_from_initramfs() -> Result<()> {
    let Ok(entries) = fs::read_dir("/modules") else { return Ok(()) };
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths {
        match rustix::system::finit_module(File::open(&path)?, c"", 0) {
            // Built in, or for hardware that this machine lacks.
            Ok(()) | Err(Errno::EXIST | Errno::NODEV) => {}
            failure => tolerate(failure.doing("load", &path)),
        }
    }
    // The initramfs is memory.
    Ok(fs::remove_dir_all("/modules")?)
}

/// A kernel that is not ours has no such disk, or an empty one.
pub fn load_on_demand() -> Result<()> {
    if !fs::read_to_string("/sys/block/vdb/size").is_ok_and(|sectors| sectors.trim() != "0") {
        return Ok(());
    }
    fs::create_dir(MODULES)?;
    mount(DISK, MODULES, "ext4", MountFlags::RDONLY | MountFlags::NODEV, c"").doing("mount", DISK)?;
    symlink(AGENT, MODPROBE)?;
    fs::write("/proc/sys/kernel/modprobe", MODPROBE)?;
    make_static_nodes()?;
    offer_to_image()
}

/// Opening one of these devices is what loads its module.
fn make_static_nodes() -> Result<()> {
    for line in fs::read_to_string(format!("{MODULES}/modules.devname"))?.lines() {
        let [_, name, number] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
        let Some((major, minor)) = number.strip_prefix('c').and_then(|number| number.split_once(':')) else { continue };
        let (Ok(major), Ok(minor)) = (major.parse(), minor.parse()) else { continue };
        let path = Path::new("/dev").join(name);
        let _ = path.parent().map(fs::create_dir_all);
        let _ = mknodat(CWD, path, FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, makedev(major, minor));
    }
    Ok(())
}

/// Links and not mounts, so that a build can copy or delete these folders, and a package can bring the real `modprobe`.
fn offer_to_image() -> Result<()> {
    if !["/sbin", "/usr/sbin", "/bin", "/usr/bin"].iter().any(|folder| Path::new(folder).join("modprobe").exists()) {
        let _ = symlink(MODPROBE, "/sbin/modprobe");
    }
    let _ = fs::create_dir("/lib/modules");
    let Ok(releases) = fs::read_dir("/lib/modules") else { return Ok(()) };
    let ours = Path::new("/lib/modules").join(&*rustix::system::uname().release().to_string_lossy());
    for other in releases.flatten().map(|entry| entry.path()).filter(|path| *path != ours) {
        remove_links(&other);
    }
    // A folder, since the package of the kernel's headers adds to it.
    let _ = fs::create_dir(&ours);
    for entry in fs::read_dir(MODULES)?.flatten().filter(|entry| entry.file_name() != "lost+found") {
        let _ = symlink(entry.path(), ours.join(entry.file_name()));
    }
    Ok(())
}

/// For a disk that was once booted with another kernel.
fn remove_links(folder: &Path) {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let links = paths.filter(|path| fs::read_link(path).is_ok_and(|target| target.starts_with(MODULES)));
    if links.filter(|link| fs::remove_file(link).is_ok()).count() > 0 {
        let _ = fs::remove_dir(folder);
    }
}
