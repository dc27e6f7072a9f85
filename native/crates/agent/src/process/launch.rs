//! Turns a request into a process. All of it may wait for the disk.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};

use super::child::Child;
use super::{Size, Start};
use crate::error::{Code, Context, Result};
use crate::files::resolve_path;
use crate::users::{Accounts, User};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const TERMINAL: u8 = 3;

/// Our ends of a process's streams, none of which blocks.
pub struct Streams {
    pub input: Option<OwnedFd>,
    /// Each with its channel in the protocol.
    pub outputs: Vec<(u8, OwnedFd)>,
}

pub fn launch(request: &Start, cgroup: Option<&File>) -> Result<(i32, Streams)> {
    let user = Accounts::load().resolve(&request.user)?;
    let cwd = working_directory(request.cwd.as_deref(), &user)?;

    let system = rustix::system::uname();
    let mut env: BTreeMap<&str, &str> =
        [("PATH", DEFAULT_PATH), ("HOME", &user.home), ("USER", &user.name), ("LOGNAME", &user.name)].into();
    env.insert("HOSTNAME", system.nodename().to_str().unwrap_or_default());
    env.extend(request.env.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    let search_path = env.get("PATH").copied().unwrap_or_default();
    let found = request.programs.iter().find_map(|name| Some((name, find_program(name, search_path, &cwd)?)));
    let (name, program) = found
        .ok_or_else(|| Code::NoProgram.error(format!("there is no program '{}'", request.programs.join("' or '"))))?;

    let args = [name].into_iter().chain(&request.args).map(|arg| c_string(arg.as_bytes()));
    let env = env.iter().map(|(name, value)| c_string(format!("{name}={value}").as_bytes()));
    let (streams, theirs) = match request.terminal {
        Some(size) => open_terminal(size, &user).doing("open a terminal for", name)?,
        None => open_pipes(request.stdin, &user).doing("open pipes for", name)?,
    };
    let child = Child {
        program: &c_string(program.as_os_str().as_encoded_bytes())?,
        args: &args.collect::<Result<Vec<_>>>()?,
        env: &env.collect::<Result<Vec<_>>>()?,
        cwd: &c_string(cwd.as_os_str().as_encoded_bytes())?,
        user: &user,
        stdio: theirs.each_ref().map(AsFd::as_fd),
        has_terminal: request.terminal.is_some(),
    };
    let pid = child.spawn(cgroup.map(AsFd::as_fd)).doing("run", name).map_err(|error| match error.code {
        Code::NotFound => Code::Invalid.error(format!("cannot run '{name}': its interpreter is missing")),
        _ => error,
    })?;
    Ok((pid, streams))
}

fn c_string(bytes: &[u8]) -> Result<CString> {
    CString::new(bytes).map_err(|_| Code::Invalid.error("arguments and variables cannot hold a NUL byte"))
}

fn working_directory(requested: Option<&str>, user: &User) -> Result<PathBuf> {
    let path = resolve_path(requested.unwrap_or_default(), &user.home);
    match requested {
        _ if path.is_dir() => Ok(path),
        None => Ok("/".into()),
        Some(_) => Err(Code::Invalid.error(format!("cwd '{}' does not exist or is not a directory", path.display()))),
    }
}

fn find_program(name: &str, search_path: &str, cwd: &Path) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(cwd.join(name)).filter(|path| path.exists());
    }
    let mut candidates = search_path.split(':').map(|folder| cwd.join(folder).join(name));
    candidates.find(|path| path.metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o111 != 0))
}

fn open_pipes(stdin: bool, user: &User) -> Result<(Streams, [OwnedFd; 3])> {
    let pipe = || -> Result<(OwnedFd, OwnedFd)> {
        let ends = pipe_with(PipeFlags::CLOEXEC)?;
        // Opening /dev/stdout checks the owner of the pipe.
        fchown(&ends.0, Some(user.uid), Some(user.gid))?;
        Ok(ends)
    };
    let (their_input, input) = match stdin {
        true => pipe().map(|(theirs, ours)| (theirs, Some(ours)))?,
        false => (File::open("/dev/null")?.into(), None),
    };
    let ((stdout, their_stdout), (stderr, their_stderr)) = (pipe()?, pipe()?);
    for ours in input.iter().chain([&stdout, &stderr]) {
        fcntl_setfl(ours, OFlags::NONBLOCK)?;
    }
    let outputs = vec![(STDOUT, stdout), (STDERR, stderr)];
    Ok((Streams { input, outputs }, [their_input, their_stdout, their_stderr]))
}

fn open_terminal(size: Size, user: &User) -> Result<(Streams, [OwnedFd; 3])> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags)?;
    pty::unlockpt(&ours)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    fchown(&theirs, Some(user.uid), None)?;
    resize(&ours, size)?;
    let mut modes = termios::tcgetattr(&theirs)?;
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&theirs, OptionalActions::Now, &modes)?;
    fcntl_setfl(&ours, OFlags::NONBLOCK)?;
    let streams = Streams { input: Some(ours.try_clone()?), outputs: vec![(TERMINAL, ours)] };
    Ok((streams, [theirs.try_clone()?, theirs.try_clone()?, theirs]))
}

pub fn resize(terminal: &OwnedFd, Size { cols, rows }: Size) -> Result<()> {
    Ok(termios::tcsetwinsize(terminal, Winsize { ws_col: cols, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 })?)
}
