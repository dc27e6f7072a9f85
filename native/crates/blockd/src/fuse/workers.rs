//! The threads that answer the kernel. One is always left listening, so requests that wait for the store, however
//! many, hold up no others.

use std::io;
use std::process;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use fuse_backend_rs::api::server::Server;
use nix::libc;

use super::connection::{Connection, MESSAGE_BYTES};
use super::files::Files;
use crate::errors::log;

const MAX_LISTENING: usize = 16;

/// Every request but a write is smaller than this.
const SMALL_REQUEST: usize = 512;

struct Workers {
    connection: Arc<Connection>,
    server: Server<Files>,
    listening: AtomicUsize,
    spare_buffers: Mutex<Vec<Vec<u8>>>,
}

pub fn start(connection: Arc<Connection>, files: Files) -> io::Result<()> {
    let (listening, spare_buffers) = Default::default();
    Arc::new(Workers { connection, server: Server::new(files), listening, spare_buffers }).add_thread()
}

impl Workers {
    fn add_thread(self: &Arc<Self>) -> io::Result<()> {
        self.listening.fetch_add(1, Ordering::SeqCst);
        let workers = self.clone();
        let spawned = thread::Builder::new().name("fuse".into()).spawn(move || workers.work());
        spawned.map(drop).inspect_err(|_| {
            self.listening.fetch_sub(1, Ordering::SeqCst);
        })
    }

    fn work(self: Arc<Self>) {
        let mut reply = vec![0; MESSAGE_BYTES];
        loop {
            let mut buffer = self.take_buffer();
            let length = self.receive(&mut buffer);
            if self.listening.fetch_sub(1, Ordering::SeqCst) == 1 {
                // If there are no threads to be had, this one listens again when it is done.
                let _ = self.add_thread();
            }
            // An answer fails only if the kernel no longer waits for it.
            if length <= SMALL_REQUEST {
                // A read may wait for long, and should not hold a megabyte meanwhile.
                let mut request = buffer[..length].to_vec();
                self.return_buffer(buffer);
                let _ = self.connection.answer(&self.server, &mut request, &mut reply);
            } else {
                let _ = self.connection.answer(&self.server, &mut buffer[..length], &mut reply);
                self.return_buffer(buffer);
            }
            let rejoin = |listening| (listening < MAX_LISTENING).then_some(listening + 1);
            if self.listening.fetch_update(Ordering::SeqCst, Ordering::SeqCst, rejoin).is_err() {
                return;
            }
        }
    }

    fn receive(&self, buffer: &mut [u8]) -> usize {
        loop {
            match self.connection.receive(buffer) {
                Ok(length) => return length,
                Err(error) => match error.raw_os_error() {
                    Some(libc::EINTR | libc::EAGAIN | libc::ENOENT) => {}
                    // The mount is gone for good. Success tells the keeper to end too.
                    Some(libc::ENODEV | libc::ECONNABORTED) => process::exit(0),
                    _ => {
                        log(format_args!("cannot read a FUSE request: {error}"));
                        process::exit(1);
                    }
                },
            }
        }
    }

    fn take_buffer(&self) -> Vec<u8> {
        let spare = self.spare_buffers.lock().unwrap().pop();
        // Not zeros, so that the pages exist: for a process being killed the kernel does not fault them in, and it
        // fails the request instead of keeping it to send again.
        spare.unwrap_or_else(|| vec![1; MESSAGE_BYTES])
    }

    fn return_buffer(&self, buffer: Vec<u8>) {
        let mut spare = self.spare_buffers.lock().unwrap();
        if spare.len() < MAX_LISTENING {
            spare.push(buffer);
        }
    }
}
