//! Makes network namespaces and starts programs for the worker, which is too large to start a program cheaply
//! and cannot enter a namespace. Requests and replies are lines of JSON on standard input and output. Each request has
//! a thread, because a network namespace belongs to a thread and passes to the programs that it starts.

mod conntrack;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Error, ErrorKind, Write};
use std::net::SocketAddrV4;
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize)]
struct Request {
    id: u64,
    operation: Operation,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Operation {
    /// Replies with the path of a new namespace, which is held until `Release` names that path.
    Create {
        sysctls: HashMap<String, String>,
    },
    Release {
        path: String,
    },
    /// Replies with the program's output. Without a namespace, the program runs in this process's own.
    Run {
        namespace: Option<String>,
        program: String,
        args: Vec<String>,
        input: String,
    },
    /// Replies with the address and port that a connection was made to, before the namespace translated them.
    OriginalDestination {
        namespace: String,
        server: SocketAddrV4,
        client: SocketAddrV4,
    },
    /// Replies with the pid of a program that outlives this process. Each needs its `Wait`.
    Start {
        program: String,
        args: Vec<String>,
        cwd: String,
        log_path: String,
    },
    /// Replies with how it ended.
    Wait {
        pid: u32,
    },
}

#[derive(Default)]
struct Held {
    namespaces: Mutex<HashMap<String, File>>,
    children: Mutex<HashMap<u32, Child>>,
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(Error::last_os_error()) }
}

fn create(sysctls: &HashMap<String, String>, held: &Held) -> io::Result<String> {
    // SAFETY: `unshare` takes no pointer, and moves only this thread, which ends with the request.
    check(unsafe { libc::unshare(libc::CLONE_NEWNET) })?;
    for (name, value) in sysctls {
        match fs::write(format!("/proc/sys/net/{name}"), value) {
            // A kernel without IPv6 has none of its settings.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            other => other?,
        }
    }
    let namespace = File::open("/proc/thread-self/ns/net")?;
    let path = format!("/proc/{}/fd/{}", process::id(), namespace.as_raw_fd());
    held.namespaces.lock().unwrap().insert(path.clone(), namespace);
    Ok(path)
}

fn enter(path: &str) -> io::Result<()> {
    let namespace = File::open(path)?;
    // SAFETY: the descriptor is open, and `setns` moves only this thread, which ends with the request.
    check(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) })
}

fn run(program: &str, args: &[String], input: &str) -> io::Result<String> {
    let mut child = Command::new(program)
        .args(args)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| Error::other(format!("{program} did not start: {error}")))?;
    let mut stdin = child.stdin.take().expect("its input is a pipe");
    let output = thread::scope(|scope| {
        // A program that stops reading says why in its status.
        scope.spawn(move || stdin.write_all(input.as_bytes()));
        child.wait_with_output()
    })?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    Err(Error::other(format!("{program} ended with {}: {}", output.status, complaint.trim())))
}

fn start(command: &mut Command, log_path: &str, held: &Held) -> io::Result<String> {
    let log = File::options().append(true).create(true).open(log_path)?;
    let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?;
    let pid = child.id();
    held.children.lock().unwrap().insert(pid, child);
    Ok(pid.to_string())
}

fn wait(pid: u32, held: &Held) -> io::Result<String> {
    let mut child = held.children.lock().unwrap().remove(&pid).ok_or(ErrorKind::NotFound)?;
    let status = child.wait()?;
    Ok(match status.code() {
        Some(code) => format!("status {code}"),
        None => format!("signal {}", status.signal().unwrap_or_default()),
    })
}

fn perform(operation: Operation, held: &Held) -> io::Result<String> {
    match operation {
        Operation::Create { sysctls } => return create(&sysctls, held),
        Operation::Release { path } => drop(held.namespaces.lock().unwrap().remove(&path)),
        Operation::Run { namespace, program, args, input } => {
            namespace.as_deref().map_or(Ok(()), enter)?;
            return run(&program, &args, &input);
        }
        Operation::OriginalDestination { namespace, server, client } => {
            enter(&namespace)?;
            return Ok(conntrack::original_destination(server, client)?.to_string());
        }
        Operation::Start { program, args, cwd, log_path } => {
            return start(Command::new(program).args(args).current_dir(cwd), &log_path, held);
        }
        Operation::Wait { pid } => return wait(pid, held),
    }
    Ok(String::new())
}

fn main() -> io::Result<()> {
    let held = Arc::new(Held::default());
    for line in io::stdin().lines() {
        let Request { id, operation } = serde_json::from_str(&line?)?;
        let held = Arc::clone(&held);
        thread::spawn(move || {
            let reply = match perform(operation, &held) {
                Ok(result) => json!({ "id": id, "result": result }),
                Err(error) => json!({ "id": id, "error": error.to_string() }),
            };
            // This fails only once the worker has gone, and then the input ends too.
            let _ = io::stdout().write_all(format!("{reply}\n").as_bytes());
        });
    }
    Ok(())
}
