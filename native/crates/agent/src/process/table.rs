//! The commands that run, and the most recent that have ended.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use serde_json::json;
use tokio::io::Interest;
use tokio::time::Instant;

use super::cgroup::Cgroups;
use super::launch::launch;
use super::life::Life;
use super::output::Output;
use super::reader::Reader;
use super::reaper::Reaper;
use super::running::Process;
use super::{AwaitExit, Selector, Start, Target};
use crate::call::{Call, Reply, empty_reply, reply};
use crate::error::{Code, Error, Result};
use crate::metrics::memory_bytes;
use crate::tasks::{blocking, on_own_thread, pollable, uncancelled};

const MAX_RUNNING: usize = 2048;
const MAX_ENDED: usize = 1024;
const MAX_TAG_BYTES: usize = 1024;
const MAX_OUTPUT_BUDGET: u64 = 64 << 20;

pub struct Table {
    running: RefCell<BTreeMap<i32, Rc<Process>>>,
    /// Oldest first.
    ended: RefCell<VecDeque<Rc<Process>>>,
    reaper: Rc<Reaper>,
    output_total: Rc<Cell<usize>>,
    output_budget: usize,
    pub(super) cgroups: Cgroups,
    pub(super) read_buffer: RefCell<Vec<u8>>,
}

impl Selector {
    fn matches(&self, process: &Process) -> bool {
        match self {
            Self::Pid(pid) => i64::from(process.pid) == *pid,
            Self::Tag(tag) => process.tag.as_ref() == Some(tag),
        }
    }

    fn not_found(&self) -> Error {
        Code::NotFound.error(match self {
            Self::Pid(pid) => format!("process with pid {pid} not found"),
            Self::Tag(tag) => format!("process with tag '{tag}' not found"),
        })
    }
}

impl Table {
    pub fn start() -> Result<Rc<Self>> {
        Ok(Rc::new(Self {
            running: RefCell::default(),
            ended: RefCell::default(),
            reaper: Reaper::start()?,
            output_total: Rc::default(),
            output_budget: (memory_bytes() / 16).min(MAX_OUTPUT_BUDGET) as usize,
            cgroups: Cgroups::new(),
            read_buffer: RefCell::default(),
        }))
    }

    pub fn running_count(&self) -> usize {
        self.running.borrow().len()
    }

    /// Of several with one tag, the newest.
    pub fn running(&self, selector: &Selector) -> Result<Rc<Process>> {
        let running = self.running.borrow();
        let found = running.values().rfind(|process| selector.matches(process) && !process.reaped.get());
        found.cloned().ok_or_else(|| selector.not_found())
    }

    /// Also finds one that has ended.
    fn find(&self, selector: &Selector) -> Result<Rc<Process>> {
        let (running, ended) = (self.running.borrow(), self.ended.borrow());
        let found = ended.iter().chain(running.values()).rfind(|process| selector.matches(process));
        found.cloned().ok_or_else(|| selector.not_found())
    }

    pub async fn attach(&self, Target { process }: Target, call: &Call) -> Result<Reply> {
        Reader::new(self.find(&process)?).stream(call).await
    }

    /// Unlike a reader it neither slows the process nor takes its output.
    pub async fn await_exit(&self, AwaitExit { process, tail_bytes }: AwaitExit, call: &Call) -> Result<Reply> {
        let process = self.find(&process)?;
        call.send_message(&json!({})).await?;
        process.changes.until(|| process.exit.get().is_some()).await;
        let tail = process.output.borrow().unread_tail(tail_bytes);
        for (channel, bytes) in tail {
            call.send_data(channel, &bytes).await;
        }
        reply(&process.exit.get())
    }

    pub async fn list(&self, call: &Call) -> Result<Reply> {
        let processes: Vec<_> = self.running.borrow().values().cloned().collect();
        for process in processes.iter().filter(|process| !process.reaped.get()) {
            let listed = json!({ "pid": process.pid, "tag": process.tag, "label": *process.label.borrow() });
            call.send_message(&listed).await?;
        }
        empty_reply()
    }

    pub async fn run(self: &Rc<Self>, request: Start, call: &Call) -> Result<Reply> {
        if request.tag.as_ref().is_some_and(|tag| tag.len() > MAX_TAG_BYTES) {
            return Err(Code::Invalid.error(format!("a tag may have at most {MAX_TAG_BYTES} bytes")));
        }
        uncancelled(self.clone().launch(request)).await?.stream(call).await
    }

    async fn launch(self: Rc<Self>, mut request: Start) -> Result<Reader> {
        if self.running_count() + self.reaper.launches() >= MAX_RUNNING {
            return Err(Code::Exhausted.error(format!("{MAX_RUNNING} commands are already running; end some first")));
        }
        let deadline = request.timeout_ms.and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms)));
        let (tag, label, has_terminal) = (request.tag.take(), request.label.take(), request.terminal.is_some());
        let linger = Duration::from_millis(request.linger_ms.into());
        let cgroup = self.cgroups.take(request.max_tasks);
        let directory = cgroup.as_ref().map(|cgroup| cgroup.directory.clone());
        let isolation = request.isolation.take();
        let is_isolated = isolation.is_some();
        let work = move || {
            let mount_points = isolation.map(|isolation| isolation.enter()).transpose()?;
            launch(&request, directory.as_deref()).map(|(pid, streams)| (pid, (streams, mount_points)))
        };
        // A thread that has entered namespaces is good for nothing else.
        let launched = async { if is_isolated { on_own_thread(work).await } else { blocking(work).await } };
        let (pid, (streams, mount_points), status) = self.reaper.adopt(launched).await?;

        let process = Rc::new(Process {
            pid,
            tag,
            label: label.into(),
            has_terminal,
            output: Output::new(self.output_total.clone()).into(),
            cgroup: cgroup.map(Rc::new).into(),
            ..Process::default()
        });
        let watch = |descriptor, interest| {
            pollable(descriptor, interest).inspect_err(|_| process.kill_all(super::Cause::OutOfMemory))
        };
        process.input.replace(streams.input.map(|input| watch(input, Interest::WRITABLE)).transpose()?.map(Rc::new));
        let mut outputs = Vec::new();
        for (channel, output) in streams.outputs {
            outputs.push((channel, watch(output, Interest::READABLE)?));
        }
        self.running.borrow_mut().insert(pid, process.clone());
        let life = Rc::new(Life { table: self, process: process.clone(), outputs, linger });
        tokio::task::spawn_local(life.run(status, deadline, mount_points));
        Ok(Reader::new(process))
    }

    pub(super) fn retire(&self, process: &Rc<Process>) {
        process.label.take();
        let mut running = self.running.borrow_mut();
        if running.get(&process.pid).is_some_and(|listed| Rc::ptr_eq(listed, process)) {
            running.remove(&process.pid);
        }
        let mut ended = self.ended.borrow_mut();
        ended.push_back(process.clone());
        if ended.len() > MAX_ENDED {
            // An exit that somebody has seen is forgotten before one that nobody has.
            let seen = ended.iter().take(MAX_ENDED / 2).position(|process| process.exit_received.get());
            ended.remove(seen.unwrap_or(0));
        }
    }

    /// Takes from whoever holds most, so that a flood cannot push out the few lines of a quiet command.
    pub(super) fn enforce_output_budget(&self) {
        while self.output_total.get() > self.output_budget {
            let (running, ended) = (self.running.borrow(), self.ended.borrow());
            let outputs = running.values().chain(ended.iter()).map(|process| &process.output);
            let largest =
                outputs.filter(|output| output.borrow().can_shed()).max_by_key(|output| output.borrow().size());
            if !largest.is_some_and(|output| output.borrow_mut().shed()) {
                return;
            }
        }
    }
}
