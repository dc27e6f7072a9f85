//! Keeps volumes off the end of their disk, which may be the host's own. They stop at twice the host's reserve
//! (`disk-space.ts`), so that full volumes do not keep sandboxes from starting or writing.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::statvfs;

use crate::error::{Error, Result};

const MAX_RESERVE_BYTES: u64 = 2 << 30;
const MAX_RESERVE_FILES: u64 = 100_000;

/// The most that may be written between two looks at the file system. It is less on a disk that is nearly full.
const ALLOWANCE: u64 = 4 << 20;

/// What volumes may still take.
pub fn spare_bytes() -> Result<u64> {
    let space = statvfs(".")?;
    if space.f_favail < (space.f_files / 5).min(MAX_RESERVE_FILES) {
        return Ok(0);
    }
    let reserve = (space.f_blocks.saturating_mul(space.f_frsize) / 5).min(MAX_RESERVE_BYTES);
    Ok(space.f_bavail.saturating_mul(space.f_frsize).saturating_sub(reserve))
}

#[derive(Default)]
pub struct Allowance(AtomicU64);

impl Allowance {
    pub fn take(&self, bytes: u64) -> Result<()> {
        if self.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_err() {
            let left = spare_bytes()?.checked_sub(bytes).ok_or(Error::DiskFull)?;
            self.0.store((left / 8).min(ALLOWANCE), Relaxed);
        }
        Ok(())
    }
}
