//! The worker's calls. Each has a connection of its own, with a line of JSON each way.
//!
//! A file's bytes follow the answer to `read`. `write` is answered twice: then the worker sends chunks, each after its
//! length, and an empty one says that the file is whole.

mod files;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::IpAddr;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use self::files::{Creation, Files};
use crate::error::{Error, Result};
use crate::nfs::Server;
use crate::node;
use crate::system::{accepted, spawn};
use crate::volumes::Volumes;

const MAX_REQUEST_BYTES: u64 = 64 * 1024;

/// Of one volume at a time, since each takes a thread.
const MAX_CALLS: usize = 256;

/// A download keeps the blocks of a file that has been removed or replaced, and nobody is charged for those.
const REMOVED_FILE_TIMEOUT: Duration = Duration::from_secs(30);

const HOLD_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Request {
    Create { id: Uuid, limit_bytes: u64 },
    SetLimit { id: Uuid, limit_bytes: u64 },
    Remove { id: Uuid },
    Usage { id: Uuid },
    List { after: Option<String>, limit: usize },
    Content { id: Uuid, path: String, call: Call },
    Hold { address: IpAddr },
}

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "camelCase")]
enum Call {
    Stat,
    Change(Creation),
    Remove,
    List { depth: u32 },
    MakeFolder(Creation),
    Read,
    Write(Creation),
}

/// The kinds are those of `AenvError`.
fn describe(error: Error, path: &str) -> Value {
    let (kind, message) = match error {
        Error::NoVolume => ("not-found", format!("{error}.")),
        Error::Full(_) | Error::DiskFull => ("exhausted", format!("{error}.")),
        Error::Refused(reason) => ("invalid", format!("{path} {reason}.")),
        Error::Os(errno) => match errno {
            Errno::NOENT | Errno::STALE => ("not-found", format!("{path} was not found.")),
            Errno::EXIST => ("conflict", format!("{path} already exists.")),
            Errno::NOTEMPTY => ("conflict", format!("{path} is being written to; try again.")),
            Errno::NOTDIR => ("invalid", format!("{path} leads through something that is not a folder.")),
            Errno::ISDIR => ("invalid", format!("{path} is a folder.")),
            Errno::LOOP => ("invalid", format!("{path} leads through too many links.")),
            Errno::NAMETOOLONG => ("invalid", format!("{path} is too long, or has a name of more than 255 bytes.")),
            Errno::NOSPC | Errno::DQUOT => ("exhausted", format!("{}.", Error::DiskFull)),
            Errno::AGAIN => ("unavailable", "The volume is busy; try again shortly.".into()),
            _ => ("failed", format!("The volumes' file system failed: {error}.")),
        },
    };
    json!({ "error": { "kind": kind, "message": message } })
}

fn answer(mut stream: &UnixStream, result: impl Serialize) -> Result<()> {
    Ok(stream.write_all(format!("{{\"result\":{}}}\n", serde_json::to_string(&result)?).as_bytes())?)
}

fn send_file(file: &File, size: u64, mut output: &UnixStream) -> io::Result<()> {
    output.set_write_timeout(Some(Duration::from_secs(1)))?;
    let (mut content, mut removed_at) = (BufReader::with_capacity(files::CHUNK_BYTES, file.take(size)), None);
    while let piece @ [_, ..] = content.fill_buf()? {
        match output.write(piece) {
            Ok(sent) => content.consume(sent),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        if node::stat(file).is_err() && removed_at.get_or_insert_with(Instant::now).elapsed() > REMOVED_FILE_TIMEOUT {
            break;
        }
    }
    Ok(())
}

fn content(files: &Files, call: &Call, input: &mut impl Read, output: &UnixStream) -> Result<()> {
    files.refresh();
    match call {
        Call::Stat => answer(output, files.stat()?),
        Call::Change(attributes) => answer(output, files.change(attributes)?),
        Call::Remove => answer(output, files.remove()?),
        Call::List { depth } => answer(output, files.list(*depth)?),
        Call::MakeFolder(creation) => answer(output, files.make_folder(creation)?),
        Call::Read => {
            let (file, size) = files.read()?;
            answer(output, size)?;
            // An error would be taken for content. The worker sees that bytes are missing.
            let _ = send_file(&file, size, output);
            Ok(())
        }
        Call::Write(creation) => {
            files.check_write(creation)?;
            answer(output, ())?;
            answer(output, files.write(creation, input)?)
        }
    }
}

fn run(volumes: &Volumes, nfs: &Server, request: &Request, input: &mut impl Read, output: &UnixStream) -> Result<()> {
    match request {
        Request::Create { id, limit_bytes } => answer(output, volumes.create(*id, *limit_bytes)?),
        Request::SetLimit { id, limit_bytes } => answer(output, volumes.get(*id)?.account.set_limit(*limit_bytes)?),
        Request::Remove { id } => answer(output, volumes.remove(*id)?),
        Request::Usage { id } => answer(output, volumes.usage(*id)?),
        Request::List { after, limit } => answer(output, volumes.list(after.as_deref(), *limit)?),
        Request::Hold { address } => {
            // It lasts as long as the connection, and so cannot outlast the worker's interest.
            let _holds = nfs.hold(Some(*address), HOLD_TIMEOUT);
            answer(output, ())?;
            Ok(io::copy(input, &mut io::sink()).map(drop)?)
        }
        Request::Content { id, path, call } => {
            let volume = volumes.get(*id)?;
            let result = match volume.calls.fetch_add(1, Relaxed) {
                ..MAX_CALLS => content(&Files { volume: &volume, path }, call, input, output),
                _ => Err(Errno::AGAIN.into()),
            };
            volume.calls.fetch_sub(1, Relaxed);
            result.map_err(|error| if volume.exists() == Ok(false) { Error::NoVolume } else { error })
        }
    }
}

fn converse(volumes: &Volumes, nfs: &Server, mut stream: &UnixStream) -> io::Result<()> {
    let (mut input, mut line) = (BufReader::new(stream), Vec::new());
    input.by_ref().take(MAX_REQUEST_BYTES).read_until(b'\n', &mut line)?;
    let failure = match serde_json::from_slice(&line) {
        Err(error) => json!({ "error": { "kind": "invalid", "message": format!("The call is malformed: {error}.") } }),
        Ok(request) => match (run(volumes, nfs, &request, &mut input, stream), &request) {
            (Ok(()), _) => return Ok(()),
            (Err(error), Request::Content { path, .. }) => describe(error, path),
            (Err(error), _) => describe(error, "The volume"),
        },
    };
    stream.write_all(format!("{failure}\n").as_bytes())?;
    // A worker that is still sending would see a broken pipe, and not the reason.
    io::copy(&mut input, &mut io::sink()).map(drop)
}

pub fn serve(listener: &UnixListener, volumes: &Arc<Volumes>, nfs: &Arc<Server>) {
    for stream in accepted(listener.incoming()) {
        let (volumes, nfs) = (volumes.clone(), nfs.clone());
        // After either failure the connection closes, which tells the worker.
        let _ = spawn(move || drop(converse(&volumes, &nfs, &stream)));
    }
}
