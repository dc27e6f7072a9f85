//! A cgroup for each command. It gives the command a fair share of the CPU however many processes it has, bounds
//! their number, lets all of them be killed at once, and tells whether the kernel has killed one for memory.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use tokio::io::Interest;

use crate::error::{Context, Result, tolerate, warn};
use crate::metrics::memory_bytes;
use crate::tasks::{blocking, pollable};

const ROOT: &str = "/sys/fs/cgroup";
const PARENT: &str = "/sys/fs/cgroup/commands";
/// Making and removing a cgroup is slow under emulation, so a few empty ones are kept.
const MAX_SPARES: usize = 4;
/// The kernel refuses a higher limit.
const PID_MAX: u64 = 4 << 20;

pub struct Cgroups {
    spares: RefCell<Vec<Cgroup>>,
    next_number: Cell<u64>,
    default_max_tasks: u64,
}

pub struct Cgroup {
    path: String,
    pub directory: Arc<File>,
    events: File,
    pid_events: File,
    /// A kernel may lack the memory controller.
    memory_events: Option<File>,
    max_tasks: u64,
    killed: Cell<bool>,
}

impl Cgroups {
    pub fn new() -> Self {
        let _ = fs::create_dir(PARENT);
        for controller in ["+pids", "+cpu", "+memory"] {
            for folder in [ROOT, PARENT] {
                let enabled = fs::write(format!("{folder}/cgroup.subtree_control"), controller);
                tolerate(enabled.doing("enable", controller));
            }
        }
        // A fork bomb must reach this before it has used up the memory.
        let default_max_tasks = (2 * (memory_bytes() >> 20)).max(512);
        let cgroups = Self { spares: RefCell::default(), next_number: Cell::new(0), default_max_tasks };
        let first = cgroups.take(None);
        cgroups.spares.borrow_mut().extend(first);
        cgroups
    }

    /// None if there are no cgroups to be had, which is no reason to refuse a command.
    pub fn take(&self, max_tasks: Option<u32>) -> Option<Cgroup> {
        let max_tasks = max_tasks.map_or(self.default_max_tasks, u64::from);
        // Root may have removed or used a spare one.
        let fits = |spare: &Cgroup| spare.max_tasks == max_tasks && spare.is_empty();
        let spare = std::iter::from_fn(|| self.spares.borrow_mut().pop()).find(fits);
        spare.or_else(|| self.create(max_tasks).inspect_err(|error| warn(error)).ok())
    }

    fn create(&self, max_tasks: u64) -> Result<Cgroup> {
        let path = loop {
            let path = format!("{PARENT}/{}", self.next_number.replace(self.next_number.get() + 1));
            match fs::create_dir(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                result => break result.doing("create", &path).map(|()| path)?,
            }
        };
        let open = || -> io::Result<Cgroup> {
            fs::write(format!("{path}/pids.max"), max_tasks.min(PID_MAX).to_string())?;
            Ok(Cgroup {
                path: path.clone(),
                directory: Arc::new(File::open(&path)?),
                events: File::open(format!("{path}/cgroup.events"))?,
                pid_events: File::open(format!("{path}/pids.events"))?,
                memory_events: File::open(format!("{path}/memory.events")).ok(),
                max_tasks,
                killed: Cell::new(false),
            })
        };
        open().inspect_err(|_| drop(fs::remove_dir(&path))).doing("set up", &path)
    }

    pub fn give_back(&self, cgroup: Cgroup) {
        let mut spares = self.spares.borrow_mut();
        // Some kernels kill whatever is started into a cgroup that has once been killed.
        let is_marked = cgroup.killed.get() || cgroup.has_overflowed() || cgroup.has_run_out_of_memory();
        if spares.len() < MAX_SPARES && !is_marked {
            spares.push(cgroup);
        }
    }
}

fn starts_with(file: &File, text: &str) -> io::Result<bool> {
    let mut buffer = [0; 64];
    let length = file.read_at(&mut buffer, 0)?;
    Ok(buffer[..length].starts_with(text.as_bytes()))
}

/// Waits for a change in one of the kernel's event files that makes `condition` true.
async fn until(file: &File, condition: impl Fn() -> bool) -> io::Result<()> {
    if condition() {
        return Ok(());
    }
    let changes = pollable(file.as_fd(), Interest::PRIORITY)?;
    while !condition() {
        changes.ready(Interest::PRIORITY).await?.clear_ready();
    }
    Ok(())
}

impl Cgroup {
    fn is_empty(&self) -> bool {
        starts_with(&self.events, "populated 0").unwrap_or(false)
    }

    fn has_overflowed(&self) -> bool {
        starts_with(&self.pid_events, "max 0").is_ok_and(|never| !never)
    }

    pub fn has_run_out_of_memory(&self) -> bool {
        let mut buffer = [0; 256];
        let length = self.memory_events.as_ref().and_then(|events| events.read_at(&mut buffer, 0).ok()).unwrap_or(0);
        buffer[..length]
            .split(|byte| *byte == b'\n')
            .any(|line| line.starts_with(b"oom_kill ") && line != b"oom_kill 0")
    }

    /// Whether one of its threads is running or waiting for the disk.
    pub async fn is_busy(&self) -> bool {
        let path = format!("{}/cgroup.threads", self.path);
        let is_active = |thread: &str| {
            let stat = fs::read(format!("/proc/{thread}/stat")).unwrap_or_default();
            // The state follows the name, which is in brackets and may hold anything.
            matches!(stat.rsplit(|byte| *byte == b')').next(), Some([b' ', b'R' | b'D', ..]))
        };
        blocking(move || Ok(fs::read_to_string(path)?.lines().any(is_active))).await.unwrap_or(false)
    }

    pub async fn emptied(&self) {
        let _ = until(&self.events, || !starts_with(&self.events, "populated 1").unwrap_or(false)).await;
    }

    /// Resolves once a fork has been refused.
    pub async fn overflowed(&self) {
        if until(&self.pid_events, || self.has_overflowed()).await.is_err() {
            std::future::pending().await
        }
    }

    pub fn kill(&self) {
        self.killed.set(true);
        tolerate(fs::write(format!("{}/cgroup.kill", self.path), "1").doing("kill", &self.path));
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.path);
    }
}
