//! A process that we started, and what the host can do to it.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Mutex;

use super::cgroup::Cgroup;
use super::output::Output;
use super::{Cause, Exit, Scope, Size, launch};
use crate::call::{Call, Reply, empty_reply};
use crate::error::{Code, Error, Result, check};
use crate::tasks::Changes;

/// A process that waits for a stalled disk cannot die yet.
const KILL_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Process {
    pub pid: i32,
    pub tag: Option<String>,
    pub label: RefCell<Option<String>>,
    pub has_terminal: bool,
    pub input: RefCell<Option<Rc<AsyncFd<OwnedFd>>>>,
    /// Keeps the bytes of one write together, and a close behind the writes before it.
    pub input_turn: Mutex<()>,
    pub output: RefCell<Output>,
    pub cgroup: RefCell<Option<Rc<Cgroup>>>,
    pub cause: Cell<Option<Cause>>,
    pub killed_by_host: Cell<bool>,
    /// From now on the pid may belong to another process.
    pub reaped: Cell<bool>,
    /// Set once the output is complete as well.
    pub exit: Cell<Option<Exit>>,
    pub exit_received: Cell<bool>,
    pub changes: Changes,
}

impl Process {
    pub async fn until_reaped(&self) {
        self.changes.until(|| self.reaped.get()).await;
    }

    fn ended(&self) -> Error {
        Code::NotFound.error(format!("process with pid {} has ended", self.pid))
    }

    fn input(&self) -> Result<Rc<AsyncFd<OwnedFd>>> {
        self.input.borrow().clone().ok_or_else(|| self.input_closed())
    }

    fn input_closed(&self) -> Error {
        Code::Invalid.error(format!("stdin of process {} is closed or was not enabled at its start", self.pid))
    }

    pub async fn copy_input(&self, call: &Call) -> Result<Reply> {
        self.input()?;
        while let Some(bytes) = call.receive().await {
            tokio::select! {
                biased;
                () = self.until_reaped() => return Err(self.ended()),
                written = self.write_input(&bytes) => written?,
            }
        }
        empty_reply()
    }

    async fn write_input(&self, mut bytes: &[u8]) -> Result<()> {
        let _turn = self.input_turn.lock().await;
        let input = self.input()?;
        while !bytes.is_empty() {
            let mut ready = input.ready(Interest::WRITABLE).await?;
            let hung_up = ready.ready().is_write_closed();
            match ready.try_io(|input| Ok(rustix::io::write(input, bytes)?)) {
                Ok(Ok(written)) => bytes = &bytes[written..],
                Err(_would_block) if !hung_up => {}
                _ => return Err(self.input_closed()),
            }
        }
        Ok(())
    }

    pub async fn close_input(&self) -> Result<Reply> {
        if self.has_terminal {
            return Err(Code::Invalid.error("a terminal's input cannot be closed; send Ctrl-D (0x04) instead"));
        }
        let _turn = self.input_turn.lock().await;
        self.input.take();
        empty_reply()
    }

    pub fn resize(&self, size: Size) -> Result<Reply> {
        if !self.has_terminal {
            return Err(Code::Invalid.error(format!("process {} has no terminal", self.pid)));
        }
        launch::resize(self.input()?.get_ref(), size)?;
        empty_reply()
    }

    /// After SIGKILL the answer waits until the process is gone.
    pub async fn signal(&self, signal: u8, scope: Scope) -> Result<Reply> {
        self.send(signal.into(), scope)?;
        if i32::from(signal) == libc::SIGKILL {
            self.killed_by_host.set(true);
            let _ = tokio::time::timeout(KILL_PATIENCE, self.until_reaped()).await;
        }
        empty_reply()
    }

    fn send(&self, signal: i32, scope: Scope) -> Result<()> {
        if let (Scope::All, libc::SIGKILL, Some(cgroup)) = (scope, signal, &*self.cgroup.borrow()) {
            cgroup.kill();
        }
        if self.reaped.get() {
            return Err(self.ended());
        }
        // The process leads a session, so it cannot have left its group.
        let target = if matches!(scope, Scope::Process) { self.pid } else { -self.pid };
        // SAFETY: `kill` takes no pointers.
        match check(unsafe { libc::kill(target, signal) }) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Err(self.ended()),
            result => Ok(result.map(drop)?),
        }
    }

    pub fn kill_all(&self, cause: Cause) {
        self.cause.set(self.cause.get().or(Some(cause)));
        let _ = self.send(libc::SIGKILL, Scope::All);
    }
}
