//! Room for what the mounts of a build's step show, where the step's own walks of the tree do not come across it.

use std::fs;
use std::path::Path;

use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};
use serde_json::json;

use crate::call::{Reply, empty_reply, reply};
use crate::error::{Context, Result};
use crate::free_space::discard_journal;
use crate::tasks::blocking;

/// A tmpfs that holds the rest.
pub const SCRATCH: &str = "/dev/.aenv-scratch";
const MEMORY: &str = "/dev/.aenv-scratch/memory";
/// The root disk without the mounts on it.
const BARE_ROOT: &str = "/dev/.aenv-scratch/root";
/// Everywhere else, the kernel's /proc covers this folder.
const DISK: &str = "/dev/.aenv-scratch/root/proc/.aenv-scratch";

pub async fn open() -> Result<Reply> {
    blocking(|| {
        fs::create_dir(SCRATCH).doing("create", SCRATCH)?;
        mount("tmpfs", SCRATCH, "tmpfs", MountFlags::empty(), c"mode=700").doing("mount", SCRATCH)?;
        for folder in [MEMORY, BARE_ROOT] {
            fs::create_dir(folder).doing("create", folder)?;
        }
        mount_bind("/", BARE_ROOT).doing("mount", BARE_ROOT)?;
        fs::create_dir(DISK).doing("create", DISK)?;
        reply(&json!({ "disk": DISK, "memory": MEMORY }))
    })
    .await
}

pub async fn close() -> Result<Reply> {
    blocking(|| {
        if Path::new(SCRATCH).exists() {
            fs::remove_dir_all(DISK).doing("remove", DISK)?;
            unmount(SCRATCH, UnmountFlags::DETACH).doing("unmount", SCRATCH)?;
            fs::remove_dir(SCRATCH).doing("remove", SCRATCH)?;
            discard_journal()?;
        }
        empty_reply()
    })
    .await
}
