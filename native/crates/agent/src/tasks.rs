//! Ways to wait without holding up the thread that serves the host.

use std::os::fd::{AsFd, AsRawFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, oneshot};

use crate::error::{Code, Result};

/// Runs work that may wait for the disk on the shared pool. It must not wait for the host.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Code::Failed.error(error.to_string()))?
}

/// Runs work on a thread of its own, so that it neither waits for the pool nor uses it up.
pub async fn on_own_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    std::thread::Builder::new().spawn(move || sender.send(work()).is_ok())?;
    receiver.await.map_err(|error| Code::Failed.error(error.to_string()))?
}

/// Finishes `work` even if the caller is cancelled.
pub async fn uncancelled<T: 'static>(work: impl Future<Output = Result<T>> + 'static) -> Result<T> {
    tokio::task::spawn_local(work).await.map_err(|error| Code::Failed.error(error.to_string()))?
}

pub fn pollable<T: AsFd + AsRawFd>(descriptor: T, interest: Interest) -> std::io::Result<AsyncFd<T>> {
    // SAFETY: the callers pass standard types that own or borrow one open descriptor, and never replace it.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}

/// A condition variable for tasks on one thread, where nothing can happen between a check and the wait.
#[derive(Default)]
pub struct Changes(Notify);

impl Changes {
    pub fn announce(&self) {
        self.0.notify_waiters();
    }

    pub async fn next(&self) {
        self.0.notified().await;
    }

    pub async fn until(&self, mut condition: impl FnMut() -> bool) {
        while !condition() {
            self.next().await;
        }
    }
}

/// Ends a task when dropped.
pub struct Owned(tokio::task::JoinHandle<()>);

impl Owned {
    pub fn spawn(task: impl Future<Output = ()> + 'static) -> Self {
        Self(tokio::task::spawn_local(task))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.0.abort();
    }
}
