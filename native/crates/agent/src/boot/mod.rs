//! From the initramfs to a machine that looks like a container.

pub mod network;
mod root;
mod tuning;

use std::fs::{self, File};

use rustix::io::Errno;

use crate::error::{Context, Result, tolerate};
use crate::identity;

/// The network comes up before the disk, so that the host can be told why the disk did not.
pub fn boot() -> Result<()> {
    root::mount_kernel_file_systems()?;
    tolerate(load_modules());
    tuning::apply();
    network::bring_up()?;
    root::switch_to_disk()?;
    identity::prepare_image();
    Ok(())
}

fn load_modules() -> Result<()> {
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
