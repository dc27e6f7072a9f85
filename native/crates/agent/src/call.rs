//! One request and its streams. Each call has its own window in both directions, so a slow one holds up no other.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use serde::Serialize;

use crate::error::{Code, Result};
use crate::tasks::Changes;
use crate::wire::{self, Header, Kind};

/// The frames that a connection has yet to write. The calls' windows bound it.
#[derive(Default)]
pub struct Outbox {
    bytes: RefCell<Vec<u8>>,
    changes: Changes,
}

impl Outbox {
    pub fn greet(&self) {
        self.bytes.borrow_mut().extend(wire::GREETING);
    }

    pub fn push(&self, kind: Kind, channel: u8, call: u32, payload: &[u8]) {
        let mut bytes = self.bytes.borrow_mut();
        Header { kind, channel, call, length: payload.len() }.write(&mut bytes);
        bytes.extend_from_slice(payload);
        self.changes.announce();
    }

    pub async fn take(&self) -> Vec<u8> {
        self.changes.until(|| !self.bytes.borrow().is_empty()).await;
        // Lets tasks that are ready add to the same packet.
        tokio::task::yield_now().await;
        self.bytes.take()
    }
}

#[derive(Default)]
struct Inbox {
    bytes: Vec<u8>,
    unacknowledged: u64,
    ended: bool,
}

pub struct Call {
    id: u32,
    outbox: Rc<Outbox>,
    inbox: RefCell<Inbox>,
    sent: Cell<u64>,
    acknowledged: Cell<u64>,
    pub changes: Changes,
}

/// The JSON of a call's result.
pub struct Reply(Vec<u8>);

pub fn reply(value: &impl Serialize) -> Result<Reply> {
    let json = serde_json::to_vec(value).map_err(|error| Code::Failed.error(error.to_string()))?;
    if json.len() > wire::MAX_PAYLOAD_BYTES {
        return Err(Code::Exhausted.error("the answer is larger than 4 MiB"));
    }
    Ok(Reply(json))
}

pub fn empty_reply() -> Result<Reply> {
    Ok(Reply(b"{}".to_vec()))
}

impl Call {
    pub fn new(id: u32, outbox: Rc<Outbox>) -> Self {
        let (sent, acknowledged) = Default::default();
        Self { id, outbox, inbox: RefCell::default(), sent, acknowledged, changes: Changes::default() }
    }

    /// The cost of all frames sent so far.
    pub fn sent(&self) -> u64 {
        self.sent.get()
    }

    /// The cost of the frames that the host has passed on.
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged.get()
    }

    pub fn has_room(&self) -> bool {
        self.sent().saturating_sub(self.acknowledged()) < wire::WINDOW
    }

    async fn send(&self, kind: Kind, channel: u8, payload: &[u8]) {
        self.changes.until(|| self.has_room()).await;
        self.sent.set(self.sent() + wire::cost(payload.len()));
        self.outbox.push(kind, channel, self.id, payload);
    }

    pub async fn send_data(&self, channel: u8, bytes: &[u8]) {
        for piece in bytes.chunks(wire::MAX_DATA_BYTES) {
            self.send(Kind::Data, channel, piece).await;
        }
    }

    pub async fn send_message(&self, message: &impl Serialize) -> Result<()> {
        self.send(Kind::Message, 0, &reply(message)?.0).await;
        Ok(())
    }

    /// No more data follows, though the host may still send its own.
    pub fn send_end(&self) {
        self.outbox.push(Kind::End, 0, self.id, &[]);
    }

    pub fn finish(&self, result: Result<Reply>) {
        match result {
            Ok(Reply(json)) => self.outbox.push(Kind::Done, 0, self.id, &json),
            Err(mut error) => {
                error.message = error.message.chars().take(8192).collect();
                self.outbox.push(Kind::Fail, 0, self.id, &serde_json::to_vec(&error).unwrap_or_default());
            }
        }
    }

    /// All the data that has arrived, or None after its end.
    pub async fn receive(&self) -> Option<Vec<u8>> {
        self.changes.until(|| self.inbox.borrow().ended || !self.inbox.borrow().bytes.is_empty()).await;
        let mut inbox = self.inbox.borrow_mut();
        if !inbox.ended && inbox.unacknowledged >= wire::WINDOW / 4 {
            let amount = std::mem::take(&mut inbox.unacknowledged) as u32;
            self.outbox.push(Kind::Acknowledge, 0, self.id, &amount.to_be_bytes());
        }
        Some(std::mem::take(&mut inbox.bytes)).filter(|bytes| !bytes.is_empty())
    }

    pub fn has_received_all(&self) -> bool {
        let inbox = self.inbox.borrow();
        inbox.ended && inbox.bytes.is_empty()
    }

    /// Takes a frame from the host. False if it breaks the protocol.
    pub fn accept(&self, kind: Kind, payload: &[u8]) -> bool {
        let mut inbox = self.inbox.borrow_mut();
        match (kind, <[u8; 4]>::try_from(payload)) {
            (Kind::Data, _) if !inbox.ended && inbox.unacknowledged < wire::WINDOW => {
                inbox.unacknowledged += wire::cost(payload.len());
                inbox.bytes.extend_from_slice(payload);
            }
            (Kind::End, _) => inbox.ended = true,
            (Kind::Acknowledge, Ok(amount)) => {
                self.acknowledged.set(self.sent().min(self.acknowledged() + u64::from(u32::from_be_bytes(amount))));
            }
            _ => return false,
        }
        self.changes.announce();
        true
    }
}
