use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fmt, thread};

use rustix::rand::{GetRandomFlags, getrandom};

pub fn thread_builder() -> thread::Builder {
    thread::Builder::new().stack_size(256 * 1024)
}

pub fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread_builder().spawn(work).map(drop)
}

/// A panic ends the process, so no lock is ever poisoned.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits out a lack of descriptors, in which accepting would fail in a tight loop.
pub fn accepted<T>(connections: impl Iterator<Item = io::Result<T>>) -> impl Iterator<Item = T> {
    connections.filter_map(|connection| connection.inspect_err(|_| thread::sleep(Duration::from_millis(20))).ok())
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    assert_eq!(getrandom(&mut bytes, GetRandomFlags::empty()), Ok(N));
    bytes
}

pub fn random_name() -> String {
    hex::encode(random::<16>())
}

pub fn now_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

/// A line in the worker's log.
pub fn warn(message: fmt::Arguments) {
    let _ = writeln!(io::stderr(), "{message}");
}
