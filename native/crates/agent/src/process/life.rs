//! The tasks that follow a process from its start to its end.

use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::rc::Rc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::process::WaitStatus;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::isolation::MountPoints;
use super::running::Process;
use super::{Cause, Exit, Table};
use crate::tasks::blocking;
use crate::wire::MAX_DATA_BYTES;

/// What a command has left behind is at rest once it has been seen idle and silent twice, this far apart.
const REST_INTERVAL: Duration = Duration::from_millis(50);
/// The most that a pipe can hold.
const MAX_PIPE_BYTES: usize = 1 << 20;
/// Most commands are over before their cgroup is worth watching.
const WATCH_CGROUP_AFTER: Duration = Duration::from_millis(500);

pub struct Life {
    pub table: Rc<Table>,
    pub process: Rc<Process>,
    pub outputs: Vec<(u8, AsyncFd<OwnedFd>)>,
    pub linger: Duration,
}

impl Life {
    /// Only an isolated process has `mount_points`.
    pub async fn run(
        self: Rc<Self>,
        status: oneshot::Receiver<WaitStatus>,
        deadline: Option<Instant>,
        mount_points: Option<MountPoints>,
    ) {
        let pumps: Vec<_> = (0..self.outputs.len()).map(|index| spawn_local(self.clone().pump(index))).collect();
        let process = &self.process;
        let status = tokio::select! {
            biased;
            status = status => status.ok(),
            () = self.enforce_limits(deadline) => None,
        };
        process.reaped.set(true);
        process.input.take();
        process.output.borrow_mut().read_ahead(MAX_PIPE_BYTES);
        process.changes.announce();

        let all_closed = async {
            for pump in pumps {
                let _ = pump.await;
            }
        };
        tokio::select! {
            biased;
            () = all_closed => {}
            _ = timeout(self.linger, self.helpers_at_rest()) => self.collect_the_rest(),
        }
        if let Some(mount_points) = mount_points {
            self.end_isolation(mount_points).await;
        }
        process.exit.set(Some(self.exit(status)));
        process.changes.announce();
        self.table.retire(process);

        // What the command left running in the background stays bound by its limit.
        let Some(cgroup) = process.cgroup.take() else { return };
        tokio::select! {
            biased;
            () = cgroup.emptied() => {}
            () = cgroup.overflowed() => {
                cgroup.kill();
                cgroup.emptied().await;
            }
        }
        if let Some(cgroup) = Rc::into_inner(cgroup) {
            self.table.cgroups.give_back(cgroup);
        }
    }

    /// Whatever the command has left running would hold on to its mounts.
    async fn end_isolation(&self, mount_points: MountPoints) {
        let cgroup = self.process.cgroup.borrow().clone();
        if let Some(cgroup) = cgroup {
            cgroup.kill();
            cgroup.emptied().await;
        }
        let _ = blocking(move || {
            drop(mount_points);
            Ok(())
        })
        .await;
    }

    /// A `tee` that is still writing belongs to the command. A server that waits for requests does not hold it up.
    async fn helpers_at_rest(&self) {
        let cgroup = self.process.cgroup.borrow().clone();
        let mut idle_at = None;
        loop {
            sleep(REST_INTERVAL).await;
            let busy = match &cgroup {
                Some(cgroup) => cgroup.is_busy().await,
                None => false,
            };
            let position = (!busy).then(|| self.process.output.borrow().end());
            if position.is_some() && position == idle_at {
                return;
            }
            idle_at = position;
        }
    }

    /// Never finishes. The monotonic clock stands still while the guest is paused, and setting the time leaves it be.
    async fn enforce_limits(&self, deadline: Option<Instant>) {
        let time = async {
            if let Some(deadline) = deadline {
                sleep_until(deadline).await;
                self.process.kill_all(Cause::Deadline);
            }
        };
        let processes = async {
            sleep(WATCH_CGROUP_AFTER).await;
            let cgroup = self.process.cgroup.borrow().clone();
            if let Some(cgroup) = cgroup {
                cgroup.overflowed().await;
                self.process.kill_all(Cause::TooManyProcesses);
            }
        };
        tokio::join!(time, processes, std::future::pending::<()>());
    }

    /// Reads until every writer has closed. After the command's end the bytes are thrown away, because a closed pipe
    /// would kill a server that it left in the background.
    async fn pump(self: Rc<Self>, index: usize) {
        let ((channel, source), process) = (&self.outputs[index], &self.process);
        while let Ok(mut ready) = source.readable().await {
            let closed = ready.ready().is_read_closed();
            process.changes.until(|| process.exit.get().is_some() || process.output.borrow().wants_more()).await;
            match self.read(*channel, source.get_ref()) {
                Err(Errno::AGAIN) if !closed => ready.clear_ready(),
                // A terminal has been closed and opened again. Its readiness now stays set, so it has to be polled.
                Err(Errno::AGAIN) => sleep(Duration::from_millis(20)).await,
                Ok(0) | Err(_) => return,
                // A flood of output must leave time for the other calls.
                Ok(_) => tokio::task::yield_now().await,
            }
        }
    }

    fn read(&self, channel: u8, source: &OwnedFd) -> Result<usize, Errno> {
        let mut buffer = self.table.read_buffer.borrow_mut();
        buffer.clear();
        buffer.reserve_exact(MAX_DATA_BYTES);
        let length = rustix::io::read(source, spare_capacity(&mut buffer))?;
        if length > 0 && self.process.exit.get().is_none() {
            self.process.output.borrow_mut().append(channel, &buffer);
            self.table.enforce_output_budget();
            self.process.changes.announce();
        }
        Ok(length)
    }

    /// Takes what the pipes hold now, however slow the reader is.
    fn collect_the_rest(&self) {
        for (channel, source) in &self.outputs {
            let mut collected = 0;
            while collected < MAX_PIPE_BYTES
                && let Ok(length @ 1..) = self.read(*channel, source.get_ref())
            {
                collected += length;
            }
        }
    }

    fn exit(&self, status: Option<WaitStatus>) -> Exit {
        let signal = status.and_then(WaitStatus::terminating_signal);
        let process = &self.process;
        let unexplained = || !process.killed_by_host.get() && was_out_of_memory(process.pid);
        let cause = match signal {
            Some(libc::SIGKILL) => process.cause.get().or_else(|| unexplained().then_some(Cause::OutOfMemory)),
            _ => None,
        };
        let lost_a_child = || process.cgroup.borrow().as_ref().is_some_and(|cgroup| cgroup.has_run_out_of_memory());
        let cause = cause.or_else(|| lost_a_child().then_some(Cause::OutOfMemory));
        Exit { code: status.and_then(WaitStatus::exit_status), signal, cause }
    }
}

/// For a kernel without the memory controller, and a process that has left its cgroup.
fn was_out_of_memory(pid: i32) -> bool {
    let Ok(mut log) = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg") else {
        return false;
    };
    let (wanted, mut record) = (format!("Killed process {pid} "), [0; 2048]);
    loop {
        match log.read(&mut record) {
            Ok(length) if String::from_utf8_lossy(&record[..length]).contains(&wanted) => return true,
            Ok(1..) => {}
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            _ => return false,
        }
    }
}
