//! What one address may reach, and its share of the server.

use std::collections::VecDeque;
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use serde::Deserialize;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::system::locked;

const MAX_CONNECTIONS: usize = 16;

/// Those that are being read, run or answered. Each has a thread, and about a MiB of memory.
const MAX_CALLS: usize = 8;

const REMEMBERED_REPLIES: usize = 128;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    volume_id: Uuid,
    #[serde(default)]
    pub read_only: bool,
}

type Reply = Arc<OnceLock<Vec<u8>>>;

#[derive(Default)]
struct State {
    mounts: Vec<Mount>,
    /// The oldest is first.
    connections: Vec<Arc<TcpStream>>,
    calls: usize,
    holds: usize,
    is_revoked: bool,
    /// By the digest of the call.
    replies: VecDeque<([u8; 32], Reply)>,
}

#[derive(Default)]
pub struct Guest {
    state: Mutex<State>,
    call_ended: Condvar,
}

impl Guest {
    pub fn grant(&self, mounts: Vec<Mount>) {
        locked(&self.state).mounts = mounts;
    }

    pub fn revoke(&self) {
        let mut state = locked(&self.state);
        state.is_revoked = true;
        for stream in &state.connections {
            let _ = stream.shutdown(Shutdown::Both);
        }
        self.call_ended.notify_all();
    }

    /// Of two mounts of one volume, the writable one counts.
    pub fn mount(&self, volume: Uuid) -> Option<Mount> {
        let state = locked(&self.state);
        state.mounts.iter().filter(|mount| mount.volume_id == volume).min_by_key(|mount| mount.read_only).copied()
    }

    pub fn admit(self: &Arc<Self>, stream: TcpStream) -> Option<Connection> {
        let mut state = locked(&self.state);
        if state.connections.len() >= MAX_CONNECTIONS {
            // The guest may have forgotten it. That makes room for the next try.
            let _ = state.connections[0].shutdown(Shutdown::Both);
            return None;
        }
        let stream = Arc::new(stream);
        state.connections.push(stream.clone());
        Some(Connection { guest: self.clone(), stream })
    }

    /// Waits until the guest may begin another call. None once its grant has ended.
    pub fn permit(&self) -> Option<Permit<'_>> {
        let is_busy = |state: &mut State| (state.calls >= MAX_CALLS || state.holds > 0) && !state.is_revoked;
        let waited = self.call_ended.wait_while(locked(&self.state), is_busy);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        if state.is_revoked {
            return None;
        }
        state.calls += 1;
        Some(Permit(self))
    }

    /// Until the result is dropped, the guest's further calls are not even read.
    pub fn hold(self: &Arc<Self>) -> Hold {
        locked(&self.state).holds += 1;
        Hold(self.clone())
    }

    /// Runs a call once, and gives its reply again if the guest repeats it, as it does after a lost connection.
    pub fn once(&self, call: &[&[u8]], run: impl FnOnce() -> Vec<u8>) -> Vec<u8> {
        let digest = call.iter().fold(Sha256::new(), Digest::chain_update).finalize().into();
        let mut state = locked(&self.state);
        let known = state.replies.iter().find(|(known, _)| *known == digest).map(|(_, reply)| reply.clone());
        let reply = known.unwrap_or_else(|| {
            let reply = Reply::default();
            state.replies.truncate(REMEMBERED_REPLIES - 1);
            state.replies.push_front((digest, reply.clone()));
            reply
        });
        drop(state);
        reply.get_or_init(run).clone()
    }
}

pub struct Connection {
    pub guest: Arc<Guest>,
    pub stream: Arc<TcpStream>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        locked(&self.guest.state).connections.retain(|other| !Arc::ptr_eq(other, &self.stream));
    }
}

pub struct Hold(Arc<Guest>);

impl Hold {
    /// Waits until the guest has the reply to every call that was run. It would send the others again to a server that
    /// cannot know them, and a second `mkdir` fails.
    pub fn settle(&self, deadline: Instant) {
        let is_settled = |state: &State| state.calls == 0 && state.connections.iter().all(|stream| has_arrived(stream));
        while !is_settled(&locked(&self.0.state)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        locked(&self.0.state).holds -= 1;
        self.0.call_ended.notify_all();
    }
}

/// Whether the peer has acknowledged all that was sent.
fn has_arrived(stream: &TcpStream) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one integer.
    unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    bytes == 0
}

pub struct Permit<'a>(&'a Guest);

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        locked(&self.0.state).calls -= 1;
        self.0.call_ended.notify_one();
    }
}
