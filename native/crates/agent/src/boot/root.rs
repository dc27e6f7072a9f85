use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chroot, symlink};
use std::path::Path;
use std::time::Duration;

use rustix::mount::{MountFlags, mount, mount_bind, mount_move};

use super::AGENT;
use crate::error::{Context, Result, tolerate};

const DISK: &str = "/dev/vda";
const NEW_ROOT: &str = "/disk";
const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

fn mount_virtual(kind: &str, target: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    make_mount_point(target)?;
    mount(kind, target, kind, flags, options).doing("mount", target)
}

/// An image may have nothing there, a file or a link.
fn make_mount_point(path: &str) -> Result<()> {
    if fs::symlink_metadata(path).is_ok_and(|found| found.is_dir()) {
        return Ok(());
    }
    let _ = fs::remove_file(path);
    fs::create_dir(path).doing("create", path)
}

pub fn mount_kernel_file_systems() -> Result<()> {
    mount_virtual("proc", "/proc", PLAIN, c"")?;
    mount_virtual("sysfs", "/sys", PLAIN, c"")?;
    mount_virtual("devtmpfs", "/dev", MountFlags::NOSUID, c"mode=755")?;
    let terminals = c"gid=5,mode=620,ptmxmode=666";
    tolerate(mount_virtual("devpts", "/dev/pts", MountFlags::NOSUID | MountFlags::NOEXEC, terminals));
    tolerate(mount_virtual("tmpfs", "/dev/shm", MountFlags::NOSUID | MountFlags::NODEV, c"mode=1777"));
    tolerate(mount_virtual("mqueue", "/dev/mqueue", PLAIN, c""));
    tolerate(mount_virtual("cgroup2", "/sys/fs/cgroup", PLAIN, c""));
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        tolerate(symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}")).doing("link", name));
    }
    Ok(())
}

/// The initramfs is out of reach once the disk is the root.
pub fn keep_agent() -> Result<()> {
    fs::create_dir("/dev/.aenv")?;
    File::create(AGENT)?;
    mount_bind("/init", AGENT).doing("mount", AGENT)
}

/// Elsewhere udev does this.
pub fn open_up_devices() {
    for path in ["/dev/fuse", "/dev/net/tun"] {
        let _ = fs::set_permissions(path, Permissions::from_mode(0o666));
    }
}

pub fn switch_to_disk() -> Result<()> {
    for _ in 0..500 {
        if Path::new(DISK).exists() {
            break;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    make_mount_point(NEW_ROOT)?;
    // Access times and the background zeroing of inode tables would only add blocks to every snapshot.
    mount(DISK, NEW_ROOT, "ext4", MountFlags::NOATIME, c"discard,noinit_itable").doing("mount the disk", DISK)?;
    for path in ["/proc", "/sys", "/dev"] {
        let target = format!("{NEW_ROOT}{path}");
        make_mount_point(&target)?;
        mount_move(path, &target).doing("move the mount", path)?;
    }
    std::env::set_current_dir(NEW_ROOT)?;
    mount_move(".", "/").doing("move the mount", NEW_ROOT)?;
    chroot(".")?;
    Ok(std::env::set_current_dir("/")?)
}
