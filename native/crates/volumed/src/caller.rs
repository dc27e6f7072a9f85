//! The user in a guest on whose behalf a call is made.

use rustix::fs::{Gid, Statx};
use rustix::thread::set_thread_groups;

use crate::error::Result;
use crate::node::is_folder;

pub const READ: u16 = 4;
pub const WRITE: u16 = 2;
pub const EXECUTE: u16 = 1;

const NOBODY: u32 = 65_534;

pub struct Caller {
    uid: u32,
    gid: u32,
    groups: Vec<Gid>,
}

impl Caller {
    pub const ROOT: Self = Self { uid: 0, gid: 0, groups: Vec::new() };
    pub const NOBODY: Self = Self { uid: NOBODY, gid: NOBODY, groups: Vec::new() };

    pub fn new(uid: u32, gid: u32, groups: &[u32]) -> Self {
        // To the kernel, the largest id means "no change".
        let valid = |id| if id == u32::MAX { NOBODY } else { id };
        Self { uid: valid(uid), gid: valid(gid), groups: groups.iter().map(|id| Gid::from_raw(valid(*id))).collect() }
    }

    /// Has the kernel check `work` as this user's, and give the user what it makes.
    pub fn act<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.assume()?;
        let result = work();
        Self::ROOT.assume()?;
        result
    }

    /// Which of `READ`, `WRITE` and `EXECUTE` the mode allows.
    pub fn permissions(&self, stat: &Statx) -> u16 {
        let mode = stat.stx_mode;
        if self.uid == 0 {
            READ | WRITE | if is_folder(stat) || mode & 0o111 != 0 { EXECUTE } else { 0 }
        } else if self.uid == stat.stx_uid {
            mode >> 6 & 7
        } else if self.gid == stat.stx_gid || self.groups.iter().any(|group| group.as_raw() == stat.stx_gid) {
            mode >> 3 & 7
        } else {
            mode & 7
        }
    }

    fn assume(&self) -> Result<()> {
        set_thread_groups(&self.groups)?;
        // SAFETY: these take no pointers, and change only this thread.
        unsafe {
            libc::setfsgid(self.gid);
            libc::setfsuid(self.uid);
        }
        Ok(())
    }
}
