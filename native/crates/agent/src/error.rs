use std::fmt::{self, Display};
use std::io::{self, Write};

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Code {
    Invalid,
    NotFound,
    Exists,
    Denied,
    NoSpace,
    UnknownUser,
    NoProgram,
    Refused,
    Exhausted,
    Unsupported,
    Failed,
}

/// A failed call, as the host receives it.
#[derive(Clone, Debug, Serialize)]
pub struct Error {
    pub code: Code,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Code {
    pub fn error(self, message: impl Into<String>) -> Error {
        Error { code: self, message: message.into() }
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let code = match error.raw_os_error() {
            Some(libc::ENOENT) => Code::NotFound,
            Some(libc::EEXIST | libc::ENOTEMPTY) => Code::Exists,
            Some(libc::EACCES | libc::EPERM | libc::EROFS) => Code::Denied,
            Some(libc::ENOSPC | libc::EDQUOT) => Code::NoSpace,
            Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE) => Code::Exhausted,
            Some(libc::EINVAL | libc::EISDIR | libc::ENOTDIR | libc::ELOOP | libc::ENAMETOOLONG) => Code::Invalid,
            Some(libc::E2BIG | libc::ERANGE | libc::EXDEV | libc::ENOEXEC | libc::EOPNOTSUPP) => Code::Invalid,
            None if error.kind() == io::ErrorKind::InvalidInput => Code::Invalid,
            _ => Code::Failed,
        };
        let text = error.to_string();
        code.error(text.split(" (os error").next().unwrap_or_default())
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}

pub trait Context<T> {
    /// Names the step and its subject: "cannot open '/a': Permission denied".
    fn doing(self, action: &str, subject: impl AsRef<std::ffi::OsStr>) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for std::result::Result<T, E> {
    fn doing(self, action: &str, subject: impl AsRef<std::ffi::OsStr>) -> Result<T> {
        self.map_err(|error| {
            let Error { code, message } = error.into();
            code.error(format!("cannot {action} '{}': {message}", subject.as_ref().to_string_lossy()))
        })
    }
}

/// The result of a C call that returns -1 and sets `errno`.
pub fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Writes to the console. `eprintln!` would panic if that failed.
pub fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "aenv-agent: {message}");
}

/// For steps that the guest can live without.
pub fn tolerate(result: Result<()>) {
    result.unwrap_or_else(warn);
}
