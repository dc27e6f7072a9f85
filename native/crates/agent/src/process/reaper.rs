//! Collects every child that ends: our commands, and the orphans that PID 1 inherits.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::rc::Rc;

use rustix::process::{WaitOptions, WaitStatus, wait};
use tokio::io::Interest;
use tokio::sync::oneshot;

use crate::error::{Result, check};
use crate::tasks::pollable;

fn child_signal() -> libc::sigset_t {
    // SAFETY: all zeros is the empty set.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigaddset(&mut signals, libc::SIGCHLD);
        signals
    }
}

/// Must run before the first thread starts, so that all of them leave the signal to the reaper's descriptor.
pub fn block_child_signal() {
    // SAFETY: the set is initialised, and the old mask is not asked for.
    unsafe { libc::sigprocmask(libc::SIG_BLOCK, &child_signal(), std::ptr::null_mut()) };
}

#[derive(Default)]
pub struct Reaper {
    awaited: RefCell<HashMap<i32, oneshot::Sender<WaitStatus>>>,
    launches: Cell<usize>,
    /// A command can end before the thread that started it has told us its pid.
    unclaimed: RefCell<HashMap<i32, WaitStatus>>,
}

impl Reaper {
    pub fn start() -> Result<Rc<Self>> {
        // SAFETY: the set is initialised.
        let descriptor = check(unsafe { libc::signalfd(-1, &child_signal(), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) })?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        let signals = pollable(unsafe { File::from_raw_fd(descriptor) }, Interest::READABLE)?;
        let reaper = Rc::new(Self::default());
        let running = reaper.clone();
        tokio::task::spawn_local(async move {
            while let Ok(mut ready) = signals.readable().await {
                ready.clear_ready();
                let _ = signals.get_ref().read(&mut [0; 1024]);
                while running.reap_one() {
                    tokio::task::coop::consume_budget().await;
                }
            }
        });
        Ok(reaper)
    }

    fn reap_one(&self) -> bool {
        let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) else { return false };
        let pid = pid.as_raw_nonzero().get();
        if let Some(waiter) = self.awaited.borrow_mut().remove(&pid) {
            let _ = waiter.send(status);
        } else if self.launches.get() > 0 {
            self.unclaimed.borrow_mut().insert(pid, status);
        }
        true
    }

    pub fn launches(&self) -> usize {
        self.launches.get()
    }

    /// Awaits a launch, and adds the promise of the new process's status. It must not be cancelled.
    pub async fn adopt<T>(
        &self,
        launch: impl Future<Output = Result<(i32, T)>>,
    ) -> Result<(i32, T, oneshot::Receiver<WaitStatus>)> {
        self.launches.set(self.launches.get() + 1);
        let adopted = launch.await.map(|(pid, rest)| {
            let (waiter, status) = oneshot::channel();
            match self.unclaimed.borrow_mut().remove(&pid) {
                Some(early) => drop(waiter.send(early)),
                None => drop(self.awaited.borrow_mut().insert(pid, waiter)),
            }
            (pid, rest, status)
        });
        self.launches.set(self.launches.get() - 1);
        if self.launches.get() == 0 {
            self.unclaimed.take();
        }
        adopted
    }
}
