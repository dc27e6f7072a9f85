//! Takes away all that a file server does not need: the rest of the file tree, most of root's powers, and the system
//! calls that start programs or make connections.

use std::collections::BTreeMap;
use std::error::Error;

use libc::c_long;
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, chdir, chroot, getrlimit, setrlimit, umask};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch, apply_filter,
};

/// To open files by handle, and to act as a guest's users. Without `MKNOD` it can make no device.
const CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID);

#[rustfmt::skip]
const ALLOWED: &[c_long] = {
    use libc::*;
    &[
        // Memory, threads and time
        SYS_brk, SYS_clock_gettime, SYS_clock_nanosleep, SYS_clone, SYS_clone3, SYS_exit, SYS_exit_group, SYS_futex,
        SYS_getpid, SYS_getrandom, SYS_gettid, SYS_madvise, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap,
        SYS_restart_syscall, SYS_rseq, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sched_getaffinity,
        SYS_sched_yield, SYS_set_robust_list, SYS_sigaltstack,
        // The sockets that are already listening
        SYS_accept4, SYS_getpeername, SYS_getsockname, SYS_recvfrom, SYS_sendto, SYS_setsockopt, SYS_shutdown,
        // Files
        SYS_close, SYS_fchmod, SYS_fchmodat2, SYS_fchownat, SYS_fcntl, SYS_fdatasync, SYS_flock, SYS_fstat, SYS_fstatfs,
        SYS_fsync, SYS_ftruncate, SYS_getdents64, SYS_linkat, SYS_lseek, SYS_mkdirat, SYS_mknodat,
        SYS_name_to_handle_at, SYS_open_by_handle_at, SYS_openat, SYS_openat2, SYS_pread64, SYS_pwrite64, SYS_read,
        SYS_readlinkat, SYS_renameat, SYS_sendfile, SYS_statfs, SYS_statx, SYS_symlinkat, SYS_sync_file_range,
        SYS_unlinkat, SYS_utimensat, SYS_write, SYS_writev,
        // Callers
        SYS_setfsgid, SYS_setfsuid, SYS_setgroups,
    ]
};

/// Call it while the process has one thread. `folder` is then both the root and the working directory.
pub fn confine(folder: &str) -> Result<(), Box<dyn Error>> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    umask(Mode::empty());
    chroot(folder)?;
    chdir("/")?;
    let sets = CapabilitySets { effective: CAPABILITIES, permitted: CAPABILITIES, inheritable: CapabilitySet::empty() };
    set_capabilities(None, sets)?;

    let mut rules: BTreeMap<_, _> = ALLOWED.iter().map(|call| (*call, Vec::new())).collect();
    let asks_for_unsent = SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, libc::TIOCOUTQ)?;
    rules.insert(libc::SYS_ioctl, vec![SeccompRule::new(vec![asks_for_unsent])?]);
    let refusal = SeccompAction::Errno(libc::ENOSYS as u32);
    let filter = SeccompFilter::new(rules, refusal, SeccompAction::Allow, TargetArch::x86_64)?;
    // This also sets no_new_privs.
    Ok(apply_filter(&BpfProgram::try_from(filter)?)?)
}
