//! Sends one process's output and exit to one call.

use std::collections::VecDeque;
use std::rc::Rc;

use serde_json::json;

use super::output::Next;
use super::running::Process;
use crate::call::{Call, Reply, empty_reply};
use crate::error::{Code, Result};

/// A place in a process's output. The output waits for it for as long as it exists.
pub struct Reader {
    process: Rc<Process>,
    id: u64,
    dropped_bytes: u64,
}

/// Counts output as received once the host has acknowledged it, also when the call is cancelled right afterwards.
struct Receipts<'a> {
    process: &'a Process,
    call: &'a Call,
    /// For each frame in flight: the acknowledgement that covers it, and its end in the output.
    in_flight: VecDeque<(u64, u64)>,
    exit_covered_by: u64,
}

impl Reader {
    pub fn new(process: Rc<Process>) -> Self {
        let (id, dropped_bytes) = process.output.borrow_mut().attach();
        process.changes.announce();
        Self { process, id, dropped_bytes }
    }

    pub async fn stream(self, call: &Call) -> Result<Reply> {
        let process = &*self.process;
        call.send_message(&json!({ "pid": process.pid, "droppedBytes": self.dropped_bytes })).await?;
        let mut receipts = Receipts { process, call, in_flight: VecDeque::new(), exit_covered_by: u64::MAX };
        let exit = loop {
            receipts.settle();
            if !call.has_room() {
                call.changes.next().await;
                continue;
            }
            let next = process.output.borrow_mut().next(self.id);
            match (next, process.exit.get()) {
                (Next::Data { channel, bytes, end }, _) => {
                    call.send_data(channel, &bytes).await;
                    receipts.in_flight.push_back((call.sent(), end));
                    process.changes.announce();
                }
                (Next::FellBehind, _) => {
                    return Err(Code::Exhausted.error("this reader fell too far behind another one; connect again"));
                }
                (Next::CaughtUp, Some(exit)) => break exit,
                (Next::CaughtUp, None) => tokio::select! {
                    biased;
                    () = call.changes.next() => {}
                    () = process.changes.next() => {}
                },
            }
        };
        call.send_message(&exit).await?;
        receipts.exit_covered_by = call.sent();
        call.changes.until(|| call.acknowledged() >= call.sent()).await;
        empty_reply()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.process.output.borrow_mut().detach(self.id);
        self.process.changes.announce();
    }
}

impl Receipts<'_> {
    fn settle(&mut self) {
        while let Some(&(covered_by, end)) = self.in_flight.front()
            && covered_by <= self.call.acknowledged()
        {
            self.in_flight.pop_front();
            self.process.output.borrow_mut().mark_received(end);
        }
        if self.exit_covered_by <= self.call.acknowledged() {
            self.process.exit_received.set(true);
        }
    }
}

impl Drop for Receipts<'_> {
    fn drop(&mut self) {
        self.settle();
    }
}
