//! NFSv3 and its mount protocol (RFC 1813), on one TCP port.

mod attributes;
mod call;
mod changes;
mod connection;
mod guest;
mod listing;
mod mount;
mod queries;
mod rpc;
mod xdr;

use std::collections::HashMap;
use std::net::{IpAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use self::guest::Mount;
use self::guest::{Guest, Hold};
use crate::system::{accepted, locked, random, spawn};
use crate::volumes::Volumes;

/// Of one read or write.
const MAX_DATA: u32 = 1 << 20;

pub struct Server {
    volumes: Arc<Volumes>,
    guests: Mutex<HashMap<IpAddr, Arc<Guest>>>,
    /// A guest that sees it change sends its unsynced writes again.
    verifier: Mutex<[u8; 8]>,
}

impl Server {
    pub fn new(volumes: Arc<Volumes>) -> Self {
        Self { volumes, guests: Mutex::default(), verifier: Mutex::new(random()) }
    }

    /// Without mounts, the address loses its grant and its connections.
    pub fn grant(&self, address: IpAddr, mounts: Option<Vec<Mount>>) {
        let mut guests = locked(&self.guests);
        match mounts {
            Some(mounts) => guests.entry(address).or_default().grant(mounts),
            None => guests.remove(&address).into_iter().for_each(|guest| guest.revoke()),
        }
    }

    /// Holds that guest, or all, and waits up to `timeout` until they have their replies.
    pub fn hold(&self, only: Option<IpAddr>, timeout: Duration) -> Vec<Hold> {
        let holds: Vec<_> = match only {
            Some(address) => locked(&self.guests).get(&address).map(Guest::hold).into_iter().collect(),
            None => locked(&self.guests).values().map(Guest::hold).collect(),
        };
        let deadline = Instant::now() + timeout;
        holds.iter().for_each(|hold| hold.settle(deadline));
        holds
    }

    pub fn serve(self: &Arc<Self>, listener: &TcpListener) {
        for stream in accepted(listener.incoming()) {
            // A guest takes any answer as final, but retries after a closed connection.
            let Ok(peer) = stream.peer_addr() else { continue };
            let Some(connection) = locked(&self.guests).get(&peer.ip()).and_then(|guest| guest.admit(stream)) else {
                continue;
            };
            let server = self.clone();
            let _ = spawn(move || drop(connection::serve(&server, &connection)));
        }
    }
}
