//! Commands and terminals. They outlive the call that starts them, and their output waits for the next reader.

mod cgroup;
mod child;
mod isolation;
mod launch;
mod life;
mod output;
mod reader;
mod reaper;
mod running;
pub mod scratch;
mod table;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use reaper::block_child_signal;
pub use table::Table;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Start {
    /// The first of these that exists is run.
    programs: Vec<String>,
    args: Vec<String>,
    env: BTreeMap<String, String>,
    user: String,
    cwd: Option<String>,
    terminal: Option<Size>,
    stdin: bool,
    tag: Option<String>,
    /// Counts only the time in which the guest runs.
    timeout_ms: Option<u64>,
    /// How long the end may wait for helpers that are still at work and hold the output open, such as a `tee`.
    linger_ms: u32,
    /// A command that tries to exceed this many processes and threads is killed. By default it depends on the memory.
    max_tasks: Option<u32>,
    /// Whatever the host wants to see in a listing.
    label: Option<String>,
    isolation: Option<isolation::Isolation>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Size {
    cols: u16,
    rows: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Selector {
    Pid(i64),
    Tag(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Target {
    pub process: Selector,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AwaitExit {
    process: Selector,
    /// How much of the end of its unread output to show.
    tail_bytes: usize,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Scope {
    Process,
    Group,
    /// With SIGKILL, also the descendants that have left the group.
    All,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SendSignal {
    pub process: Selector,
    pub signal: u8,
    pub scope: Scope,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resize {
    pub process: Selector,
    pub size: Size,
}

/// Why the platform killed a command, or one of its processes.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Deadline,
    OutOfMemory,
    TooManyProcesses,
}

#[derive(Clone, Copy, Serialize)]
pub struct Exit {
    code: Option<i32>,
    signal: Option<i32>,
    cause: Option<Cause>,
}
