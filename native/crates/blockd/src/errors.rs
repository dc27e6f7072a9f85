//! Every failure is an `io::Error`. Its kind picks the error that the worker sees, or the errno that a VMM sees.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::time::SystemTime;

pub fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message.into())
}

pub fn not_found(message: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::NotFound, message.into())
}

pub fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// None if the file does not exist.
pub fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub trait Context<T> {
    /// Says what failed, and keeps the kind.
    fn context(self, what: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> io::Result<T> {
        self.map_err(Into::into).map_err(|error| io::Error::new(error.kind(), format!("{what}: {error}")))
    }
}

/// Unlike `eprintln!`, this survives a full disk.
pub fn log(message: impl Display) {
    let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let _ = io::stderr().write_all(format!("[{seconds}] aenv-blockd: {message}\n").as_bytes());
}
