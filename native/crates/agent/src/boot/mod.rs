//! From the initramfs to a machine that looks like a container.

mod modules;
mod netlink;
pub mod network;
mod root;
mod steering;
mod tuning;

use crate::error::{Result, tolerate};
use crate::identity;

/// This program, where the kernel and systemd can run it.
pub const AGENT: &str = "/dev/.aenv/agent";

/// The network comes up before the disk, so that the host can be told why the disk did not.
pub fn boot() -> Result<()> {
    root::mount_kernel_file_systems()?;
    tolerate(root::keep_agent());
    tolerate(modules::load_from_initramfs());
    tuning::apply();
    network::bring_up()?;
    root::switch_to_disk()?;
    tolerate(modules::load_on_demand());
    root::open_up_devices();
    identity::prepare_image();
    Ok(())
}
