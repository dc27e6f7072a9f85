use std::{fmt, io};

use rustix::io::Errno;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Error {
    Os(Errno),
    NoVolume,
    /// The volume has reached this limit.
    Full(u64),
    /// The file system that holds the volumes has only its reserve left.
    DiskFull,
    /// A content call that cannot be done. The text follows the path in a sentence.
    Refused(&'static str),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::Os(errno)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Os(Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        io::Error::from(error).into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Os(errno) => errno.fmt(out),
            Self::NoVolume => out.write_str("The volume does not exist"),
            Self::Full(limit) => write!(out, "The volume is full: its limit is {limit} bytes"),
            Self::DiskFull => out.write_str("The disk that holds the volumes is full"),
            Self::Refused(reason) => out.write_str(reason),
        }
    }
}

impl std::error::Error for Error {}

/// None if the thing does not exist, or no longer does.
pub fn unless_missing<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Os(Errno::NOENT | Errno::STALE) | Error::NoVolume) => Ok(None),
        other => other.map(Some),
    }
}

/// For a call to the C library.
pub fn check(status: libc::c_long) -> Result<libc::c_long> {
    if status < 0 { Err(io::Error::last_os_error().into()) } else { Ok(status) }
}
