//! The machine as a whole: its clock, entropy, name and file systems.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::Arc;

use rustix::time::{ClockId, Timespec, clock_settime};
use serde::Deserialize;
use tokio::sync::Mutex;

use crate::call::{Reply, empty_reply};
use crate::error::{Context, Result, check, tolerate};
use crate::tasks::{Changes, blocking, on_own_thread, uncancelled};
use crate::{drives, identity};

const RNDADDENTROPY: u64 = 0x4008_5203;
const RNDRESEEDCRNG: u64 = 0x5207;
const FIFREEZE: u64 = 0xc004_5877;
const FITHAW: u64 = 0xc004_5878;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Initialize {
    time_ms: i64,
    entropy: [u8; 32],
    hostname: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SetClock {
    time_ms: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SyncDisk {
    drop_caches: bool,
}

pub struct System {
    booted: Result<()>,
    random: File,
    root: Arc<File>,
    /// Also makes a thaw wait for the freeze before it.
    frozen: Mutex<bool>,
    hostname: RefCell<String>,
    identity_writes: Cell<u32>,
    changes: Changes,
}

impl System {
    pub fn new(booted: Result<()>, maybe_frozen: bool) -> Result<Self> {
        Ok(Self {
            booted,
            random: File::open("/dev/urandom").doing("open", "/dev/urandom")?,
            root: Arc::new(File::open("/")?),
            frozen: Mutex::new(maybe_frozen),
            hostname: RefCell::default(),
            identity_writes: Cell::new(0),
            changes: Changes::default(),
        })
    }

    pub async fn initialize(self: &Rc<Self>, request: Initialize) -> Result<Reply> {
        self.booted.clone()?;
        SetClock { time_ms: request.time_ms }.run()?;
        self.reseed(request.entropy).doing("reseed", "/dev/urandom")?;
        if *self.frozen.lock().await {
            self.set_frozen(false).await?;
        }
        // A resumed sandbox keeps a name that its user has set.
        if *self.hostname.borrow() != request.hostname {
            rustix::system::sethostname(request.hostname.as_bytes()).doing("set the host name", &request.hostname)?;
            self.hostname.replace(request.hostname);
            self.identity_writes.set(self.identity_writes.get() + 1);
            tokio::task::spawn_local(self.clone().write_identity());
        }
        empty_reply()
    }

    /// The answer to `initialize` does not wait for the disk; the calls that follow it do.
    async fn write_identity(self: Rc<Self>) {
        let _not_while_freezing = self.frozen.lock().await;
        // Lets the answer leave first, on a guest with one CPU.
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        let hostname = self.hostname.borrow().clone();
        let written = blocking(move || {
            identity::write_hostname(&hostname);
            Ok(())
        });
        tolerate(written.await);
        self.identity_writes.set(self.identity_writes.get() - 1);
        self.changes.announce();
    }

    pub async fn identity_written(&self) {
        self.changes.until(|| self.identity_writes.get() == 0).await;
    }

    fn reseed(&self, entropy: [u8; 32]) -> std::io::Result<()> {
        #[repr(C)]
        struct PoolInfo {
            bits: i32,
            length: i32,
            bytes: [u8; 32],
        }
        let info = PoolInfo { bits: 256, length: 32, bytes: entropy };
        // SAFETY: RNDADDENTROPY reads the two counts, and then `length` bytes.
        check(unsafe { libc::ioctl(self.random.as_raw_fd(), RNDADDENTROPY, &info) })?;
        // SAFETY: RNDRESEEDCRNG ignores its argument.
        check(unsafe { libc::ioctl(self.random.as_raw_fd(), RNDRESEEDCRNG, 0) })?;
        Ok(())
    }

    pub async fn set_frozen(self: &Rc<Self>, wanted: bool) -> Result<Reply> {
        let system = self.clone();
        uncancelled(async move {
            let mut frozen = system.frozen.lock().await;
            let root = system.root.clone();
            // A freeze that fails may have frozen some.
            *frozen |= wanted;
            let with_drives = *frozen;
            // Every thread of the pool may be waiting for the thaw.
            on_own_thread(move || {
                let change = |folder: &File, name: &str| set_frozen(folder, name, wanted);
                change(&root, "/").and(if with_drives { drives::for_each_writable(change) } else { Ok(()) })
            })
            .await?;
            *frozen = wanted;
            empty_reply()
        })
        .await
    }
}

fn set_frozen(folder: &File, name: &str, wanted: bool) -> Result<()> {
    let (request, already) = if wanted { (FIFREEZE, libc::EBUSY) } else { (FITHAW, libc::EINVAL) };
    // SAFETY: both requests ignore their argument.
    match check(unsafe { libc::ioctl(folder.as_raw_fd(), request, 0) }) {
        Err(error) if error.raw_os_error() == Some(already) => Ok(()),
        result => result.map(drop).doing(if wanted { "freeze" } else { "thaw" }, name),
    }
}

impl SetClock {
    pub fn run(self) -> Result<Reply> {
        let time = Timespec { tv_sec: self.time_ms / 1000, tv_nsec: self.time_ms % 1000 * 1_000_000 };
        clock_settime(ClockId::Realtime, time).doing("set the clock to", self.time_ms.to_string())?;
        empty_reply()
    }
}

impl SyncDisk {
    pub async fn run(self) -> Result<Reply> {
        blocking(move || {
            rustix::fs::syncfs(File::open("/")?).doing("sync", "/")?;
            drives::for_each_writable(|root, name| rustix::fs::syncfs(root).doing("sync", name))?;
            if self.drop_caches {
                fs::write("/proc/sys/vm/drop_caches", "3")?;
                // The balloon reports only large free blocks to the host.
                let _ = fs::write("/proc/sys/vm/compact_memory", "1");
            }
            empty_reply()
        })
        .await
    }
}
