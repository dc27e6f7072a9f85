//! PID 1 of every guest, unless it hands that to systemd. It prepares the machine, then serves the host on one thread; whatever may wait for the disk
//! runs on others. docs/agent.md describes the protocol.

mod boot;
mod call;
mod drives;
mod error;
mod files;
mod free_space;
mod identity;
mod init;
mod metrics;
mod modprobe;
mod port;
mod process;
mod recovery;
mod request;
mod server;
mod system;
mod tasks;
mod users;
mod volumes;
mod watch;
mod wire;

use std::path::Path;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use error::{Result, warn};

/// Everything that outlives a connection, and so follows a snapshot to another host.
pub struct Agent {
    system: Rc<system::System>,
    processes: Rc<process::Table>,
    watchers: watch::Watchers,
}

fn main() -> ExitCode {
    if std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("modprobe")) {
        return modprobe::main();
    }
    let restarted = recovery::is_restart();
    let is_service = restarted && Path::new(boot::AGENT).exists();
    if !init::is_pid_1() && !is_service {
        warn("this program is the init of an aenv guest, and runs only as PID 1");
        return ExitCode::FAILURE;
    }
    recovery::restart_on_crash();
    if !init::is_pid_1() {
        recovery::ignore_signals();
    }
    process::block_child_signal();
    // SAFETY: no other thread exists yet. One arena keeps the disk threads from each holding memory of their own.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };

    let booted = if restarted { Ok(()) } else { boot::boot() };
    if let Err(error) = &booted {
        warn(error);
    }
    if let Err(error) = serve(booted, restarted) {
        warn(error);
    }
    // The kernel panics if PID 1 exits.
    std::thread::sleep(Duration::from_secs(1));
    recovery::restart()
}

fn serve(booted: Result<()>, restarted: bool) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(64)
        .thread_stack_size(8 << 20)
        // Starting a thread is slow under emulation, so the idle ones stay.
        .thread_keep_alive(Duration::from_secs(365 * 24 * 3600))
        .build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        tasks::blocking(|| Ok(())).await?;
        let system = Rc::new(system::System::new(booted, restarted)?);
        let agent = Agent { system, processes: process::Table::start()?, watchers: watch::Watchers::default() };
        server::listen(Rc::new(agent)).await
    })
}
