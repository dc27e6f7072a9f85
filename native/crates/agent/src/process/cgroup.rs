//! A cgroup for each command. It gives the command a fair share of the CPU however many processes it has, bounds
//! their number, and lets all of them be killed at once.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use tokio::io::Interest;

use crate::error::{Context, Result, tolerate, warn};
use crate::metrics::memory_bytes;
use crate::tasks::pollable;

const ROOT: &str = "/sys/fs/cgroup";
const PARENT: &str = "/sys/fs/cgroup/commands";
/// Making and removing a cgroup is slow under emulation, so a few empty ones are kept.
const MAX_SPARES: usize = 4;

pub struct Cgroups {
    spares: RefCell<Vec<Cgroup>>,
    next_number: Cell<u64>,
    max_tasks: u64,
}

pub struct Cgroup {
    path: String,
    pub directory: Arc<File>,
    events: File,
    pid_events: File,
    killed: Cell<bool>,
}

impl Cgroups {
    pub fn new() -> Self {
        let _ = fs::create_dir(PARENT);
        for (folder, controller) in [(ROOT, "+pids"), (PARENT, "+pids"), (ROOT, "+cpu"), (PARENT, "+cpu")] {
            tolerate(fs::write(format!("{folder}/cgroup.subtree_control"), controller).doing("enable", controller));
        }
        // A fork bomb must reach this before it has used up the memory.
        let max_tasks = (2 * (memory_bytes() >> 20)).max(512);
        let cgroups = Self { spares: RefCell::default(), next_number: Cell::new(0), max_tasks };
        let first = cgroups.take();
        cgroups.spares.borrow_mut().extend(first);
        cgroups
    }

    /// None if there are no cgroups to be had, which is no reason to refuse a command.
    pub fn take(&self) -> Option<Cgroup> {
        // Root may have removed or used a spare one.
        let spare = std::iter::from_fn(|| self.spares.borrow_mut().pop()).find(Cgroup::is_empty);
        spare.or_else(|| self.create().inspect_err(|error| warn(error)).ok())
    }

    fn create(&self) -> Result<Cgroup> {
        let path = loop {
            let path = format!("{PARENT}/{}", self.next_number.replace(self.next_number.get() + 1));
            match fs::create_dir(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                result => break result.doing("create", &path).map(|()| path)?,
            }
        };
        let open = || -> io::Result<Cgroup> {
            fs::write(format!("{path}/pids.max"), self.max_tasks.to_string())?;
            Ok(Cgroup {
                path: path.clone(),
                directory: Arc::new(File::open(&path)?),
                events: File::open(format!("{path}/cgroup.events"))?,
                pid_events: File::open(format!("{path}/pids.events"))?,
                killed: Cell::new(false),
            })
        };
        open().inspect_err(|_| drop(fs::remove_dir(&path))).doing("set up", &path)
    }

    pub fn give_back(&self, cgroup: Cgroup) {
        let mut spares = self.spares.borrow_mut();
        // Some kernels kill whatever is started into a cgroup that has once been killed.
        if spares.len() < MAX_SPARES && !cgroup.killed.get() && !cgroup.has_overflowed() {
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
