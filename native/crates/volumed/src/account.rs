//! A volume's limit, and the count of what it holds, which all hosts keep in one file.
//!
//! Room is charged before it is used and refunded after it is freed, so a crash leaves the count too high, never too
//! low. A server that changes the volume has a *session*: it is counted in the file, and holds a shared lock. If the
//! file counts a session while nobody holds that lock, a server has died, and the files are counted anew.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::node::Node;
use crate::system::{locked, now_ms};

const BALANCE: &str = "account.json";
const SESSIONS: &str = "sessions.lock";

/// Padded to less than a sector, so that a write of it is never torn.
const BALANCE_BYTES: usize = 256;

/// The most that a server charges ahead for a stream of writes.
const MAX_ADVANCE: u64 = 16 << 20;

/// For what no session shows: a power cut, or an operator's changes.
const RECOUNT_AFTER_MS: u64 = 24 * 3600 * 1000;

/// After a count, a server rests this many times as long as it took.
const RECOUNT_REST: u32 = 20;

#[derive(Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Balance {
    pub limit: u64,
    pub used: u64,
    pub open_sessions: u64,
    begun_sessions: u64,
    counted_at: u64,
}

impl Balance {
    pub fn create(volume: &Node, limit: u64) -> Result<()> {
        let file = volume.own_file(BALANCE, OFlags::CREATE)?;
        Self { limit, counted_at: now_ms(), ..Self::default() }.write(&file)?;
        volume.own_file(SESSIONS, OFlags::CREATE)?;
        Ok(file.sync_all()?)
    }

    pub fn read(volume: &Node) -> Result<Self> {
        Self::update(volume, |balance| Ok(*balance))
    }

    pub fn room(&self) -> u64 {
        self.limit.saturating_sub(self.used)
    }

    fn update<T>(volume: &Node, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let file = volume.own_file(BALANCE, OFlags::empty())?;
        file.lock()?;
        let mut text = [0; BALANCE_BYTES];
        let length = file.read_at(&mut text, 0)?;
        // A damaged one has no room, until the limit is set again.
        let before: Self = serde_json::from_slice(&text[..length]).unwrap_or_default();
        let mut balance = before;
        let result = change(&mut balance)?;
        if balance != before {
            balance.write(&file)?;
        }
        Ok(result)
    }

    fn write(&self, file: &File) -> Result<()> {
        Ok(file.write_all_at(format!("{:BALANCE_BYTES$}", serde_json::to_string(self)?).as_bytes(), 0)?)
    }
}

#[derive(Default)]
struct State {
    session: Option<File>,
    /// Those that are under way.
    changes: usize,
    changed_since_tick: bool,
    /// Counted in the file, and not used.
    advance: u64,
    /// Since the last count. A count that is too high must not keep refusing writes.
    has_refused: bool,
    rests_until: Option<Instant>,
}

impl State {
    fn require(&mut self, balance: &Balance, bytes: u64) -> Result<()> {
        self.has_refused |= bytes > balance.room();
        if bytes > balance.room() { Err(Error::Full(balance.limit)) } else { Ok(()) }
    }
}

/// When other hosts see a change's exact cost.
#[derive(Clone, Copy, PartialEq)]
pub enum Settle {
    AtOnce,
    /// At the next `settle` or `tick`, which spares a stream of writes most visits to the file.
    Later,
}

pub struct Account {
    volume: Node,
    state: Mutex<State>,
}

impl Account {
    pub fn new(volume: Node) -> Self {
        Self { volume, state: Mutex::default() }
    }

    /// Charges `bytes`. Whatever alters the count or moves a name must happen while the result lives.
    pub fn begin(&self, bytes: u64, settle: Settle) -> Result<Change<'_>> {
        let mut state = locked(&self.state);
        if state.session.is_none() {
            let session = self.volume.own_file(SESSIONS, OFlags::empty())?;
            session.lock_shared()?;
            Balance::update(&self.volume, |balance| {
                // A write that is refused must not put off the count that may make room for it.
                state.require(balance, bytes)?;
                balance.open_sessions += 1;
                balance.begun_sessions += 1;
                Ok(())
            })?;
            state.session = Some(session);
        }
        state.changes += 1;
        drop(state);
        let change = Change { account: self, settle };
        change.charge(bytes)?;
        Ok(change)
    }

    pub fn balance(&self) -> Result<Balance> {
        self.settle()?;
        Balance::read(&self.volume)
    }

    pub fn set_limit(&self, limit: u64) -> Result<()> {
        self.settle()?;
        Balance::update(&self.volume, |balance| {
            balance.limit = limit;
            Ok(())
        })?;
        Ok(self.volume.own_file(BALANCE, OFlags::empty())?.sync_all()?)
    }

    /// Gives back what was charged ahead.
    pub fn settle(&self) -> Result<()> {
        self.publish(&mut locked(&self.state), false)
    }

    /// Settles, and ends a session that has been idle since the last tick.
    pub fn tick(&self) -> Result<()> {
        let mut state = locked(&self.state);
        let is_idle = !std::mem::take(&mut state.changed_since_tick) && state.changes == 0;
        self.publish(&mut state, is_idle)
    }

    pub fn close(&self) -> Result<()> {
        let mut state = locked(&self.state);
        let is_idle = state.changes == 0;
        self.publish(&mut state, is_idle)
    }

    /// Replaces a doubtful count, unless a session is open at any time meanwhile: a guest could hide files from the
    /// count by moving them. No session is open during `prepare`, whose result goes to `count`.
    pub fn recount<T>(&self, prepare: impl FnOnce() -> Result<T>, count: impl FnOnce(T) -> Result<u64>) -> Result<()> {
        let start = Instant::now();
        let state = locked(&self.state);
        if state.session.is_some() || state.rests_until.is_some_and(|end| start < end) {
            return Ok(());
        }
        let has_refused = state.has_refused;
        drop(state);

        let sessions = self.volume.own_file(SESSIONS, OFlags::empty())?;
        if sessions.try_lock().is_err() {
            return Ok(());
        }
        let before = Balance::read(&self.volume)?;
        if !has_refused && before.open_sessions == 0 && now_ms() < before.counted_at + RECOUNT_AFTER_MS {
            return Ok(());
        }
        let prepared = prepare()?;
        drop(sessions);

        let counted = count(prepared);
        let mut state = locked(&self.state);
        state.rests_until = Some(Instant::now() + (start.elapsed() * RECOUNT_REST).max(Duration::from_secs(1)));
        Balance::update(&self.volume, |balance| {
            if balance.begun_sessions == before.begun_sessions {
                *balance = Balance { used: counted?, open_sessions: 0, counted_at: now_ms(), ..*balance };
                state.has_refused = false;
            }
            Ok(())
        })
    }

    fn publish(&self, state: &mut State, end_session: bool) -> Result<()> {
        if state.session.is_none() || state.advance == 0 && !end_session {
            return Ok(());
        }
        // Taken first: after a failure that may have reached the file, a second try would refund it twice.
        let advance = std::mem::take(&mut state.advance);
        let _session = state.session.take_if(|_| end_session);
        Balance::update(&self.volume, |balance| {
            balance.used = balance.used.saturating_sub(advance);
            balance.open_sessions = balance.open_sessions.saturating_sub(end_session.into());
            Ok(())
        })
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        // A failure leaves the session counted, which leads to a new count.
        let _ = self.close();
    }
}

pub struct Change<'a> {
    account: &'a Account,
    settle: Settle,
}

impl Change<'_> {
    pub fn charge(&self, bytes: u64) -> Result<()> {
        let mut state = locked(&self.account.state);
        if let Some(left) = state.advance.checked_sub(bytes) {
            state.advance = left;
            return Ok(());
        }
        let lacking = bytes - state.advance;
        state.advance = Balance::update(&self.account.volume, |balance| {
            state.require(balance, lacking)?;
            balance.used += lacking;
            // Less and less as the volume fills, so that other hosts are not refused much too early.
            let advance = if self.settle == Settle::Later { (balance.room() / 16).min(MAX_ADVANCE) } else { 0 };
            balance.used += advance;
            Ok(advance)
        })?;
        Ok(())
    }

    pub fn refund(&self, bytes: u64) {
        let mut state = locked(&self.account.state);
        state.advance = state.advance.saturating_add(bytes);
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        let mut state = locked(&self.account.state);
        if self.settle == Settle::AtOnce {
            // The change itself is done, and a failure here only leaves the count too high.
            let _ = self.account.publish(&mut state, false);
        }
        state.changes -= 1;
        state.changed_since_tick = true;
    }
}
