use rustix::process::{Resource, Rlimit, setrlimit};

const SETTINGS: &[(&str, &str)] = &[
    // As in a container.
    ("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0"),
    ("/proc/sys/net/ipv4/ping_group_range", "0 2147483647"),
    // An ended command is found by its pid, so pids should take long to come round again.
    ("/proc/sys/kernel/pid_max", "4194304"),
    // The defaults shrink with memory, to less than one package tree needs.
    ("/proc/sys/fs/inotify/max_user_instances", "1024"),
    ("/proc/sys/fs/inotify/max_user_watches", "262144"),
    ("/proc/sys/fs/file-max", "1048576"),
    // Each of these would wake an idle guest.
    ("/proc/sys/kernel/watchdog", "0"),
    ("/proc/sys/kernel/hung_task_timeout_secs", "0"),
    ("/proc/sys/vm/compaction_proactiveness", "0"),
    ("/proc/sys/vm/stat_interval", "10"),
    // Left to grow, a CPU's own list keeps a sixteenth of the memory, which is then not reported as free.
    ("/proc/sys/vm/percpu_pagelist_high_fraction", "512"),
    // Touching one byte of a huge page puts 2 MiB into the next snapshot.
    ("/sys/kernel/mm/transparent_hugepage/enabled", "madvise"),
    // The serial console is slow, and the guest stands still while it prints.
    ("/proc/sys/vm/oom_dump_tasks", "0"),
];

/// Another kernel may lack any of these, and works without.
pub fn apply() {
    for (path, value) in SETTINGS {
        let _ = std::fs::write(path, value);
    }
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(1_048_576) });
    // Each command has a limit of its own. One for each user would let a fork bomb starve the next command.
    let _ = setrlimit(Resource::Nproc, Rlimit { current: None, maximum: None });
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
}
