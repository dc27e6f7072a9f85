use std::fs;

use serde_json::json;

use crate::call::{Reply, reply};
use crate::error::Result;

const MS_PER_TICK: u64 = 10;

/// Touches no disk, so it answers while the disk is frozen or stalled.
pub fn sample(running_commands: usize) -> Result<Reply> {
    let stat = fs::read_to_string("/proc/stat")?;
    let ticks: Vec<u64> = stat.split_whitespace().skip(1).take(8).map(|n| n.parse().unwrap_or(0)).collect();
    let total: u64 = ticks.iter().sum();
    let idle_or_waiting: u64 = ticks.iter().skip(3).take(2).sum();

    let memory = fs::read_to_string("/proc/meminfo")?;
    let bytes = |label: &str| {
        let kib = memory.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok());
        kib.unwrap_or(0u64) * 1024
    };
    let disk = rustix::fs::statvfs("/")?;
    reply(&json!({
        "cpuCount": stat.lines().skip(1).take_while(|line| line.starts_with("cpu")).count(),
        "cpuBusyMs": (total - idle_or_waiting) * MS_PER_TICK,
        "cpuTotalMs": total * MS_PER_TICK,
        "memTotal": bytes("MemTotal:"),
        "memUsed": bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        "memCache": bytes("Cached:"),
        "diskTotal": disk.f_blocks * disk.f_frsize,
        "diskUsed": disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
        "runningCommands": running_commands,
    }))
}

pub fn memory_bytes() -> u64 {
    let info = rustix::system::sysinfo();
    info.totalram * u64::from(info.mem_unit)
}
