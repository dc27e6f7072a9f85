//! `aenv-volumed <folder> <address> [port]`: see docs/volume-server.md.
//!
//! The worker writes guests' grants to the standard input, and the program ends with that input. All other calls come
//! through `control.sock` in the working directory.

mod account;
mod caller;
mod confine;
mod control;
mod error;
mod handles;
mod nfs;
mod node;
mod reserve;
mod system;
mod tree;
mod volume;
mod volumes;

use std::collections::HashMap;
use std::io::{self, ErrorKind, Write};
use std::net::{IpAddr, TcpListener};
use std::ops::Range;
use std::os::unix::net::UnixListener;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use serde_json::{Value, json};

use crate::nfs::{Mount, Server};
use crate::system::spawn;
use crate::volumes::Volumes;

const SOCKET: &str = "control.sock";

/// Below the ports of outgoing connections, so that none of those takes it during a restart.
const PORTS: Range<u16> = 20490..21490;

/// The worker kills this program two seconds after it has closed its input.
const LAST_REPLIES: Duration = Duration::from_millis(1500);

/// A line of input. An address without mounts loses its grant.
type Grants = HashMap<IpAddr, Option<Vec<Mount>>>;

type Failure = Box<dyn std::error::Error>;

fn listen(address: IpAddr, port: Option<u16>) -> io::Result<TcpListener> {
    let is_taken = |bound: &io::Result<_>| bound.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
    match port {
        Some(port) => TcpListener::bind((address, port)),
        None => PORTS
            .map(|port| TcpListener::bind((address, port)))
            .find(|bound| !is_taken(bound))
            .unwrap_or(Err(ErrorKind::AddrInUse.into())),
    }
}

fn say(line: Value) -> io::Result<()> {
    writeln!(io::stdout(), "{line}")
}

fn run() -> Result<(), Failure> {
    let args: Vec<String> = env::args().skip(1).collect();
    let [folder, address, port @ ..] = args.as_slice() else {
        return Err("usage: aenv-volumed <folder> <address> [port]".into());
    };
    let guests = listen(address.parse()?, port.first().map(|port| port.parse()).transpose()?)
        .map_err(|error| format!("it cannot listen on {address}: {error}"))?;
    let _ = fs::remove_file(SOCKET);
    let worker = UnixListener::bind(SOCKET)?;
    confine::confine(folder).map_err(|error| format!("it cannot confine itself: {error}"))?;

    let volumes = Volumes::open()?;
    let server = Arc::new(Server::new(volumes.clone()));
    let mut lines = io::stdin().lines().map_while(Result::ok);
    let apply = |line: String| -> Result<(), Failure> {
        serde_json::from_str::<Grants>(&line)?.into_iter().for_each(|(address, mounts)| server.grant(address, mounts));
        Ok(())
    };
    // The first line has the grants from before a restart, so that no guest is turned away.
    apply(lines.next().ok_or("its input has ended")?)?;
    let port = guests.local_addr()?.port();
    let (nfs, held, files) = (server.clone(), server.clone(), volumes.clone());
    spawn(move || nfs.serve(&guests))?;
    spawn(move || control::serve(&worker, &files, &held))?;
    say(json!({ "port": port }))?;
    for line in lines {
        apply(line)?;
        say(json!({ "port": port }))?;
    }
    // Never released, so that no call begins before the exit.
    std::mem::forget(server.hold(None, LAST_REPLIES));
    volumes.close();
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    let _ = say(json!({ "error": error.to_string() }));
    ExitCode::FAILURE
}
