//! Takes away all that a parser of a guest's disk does not need. A flaw in libext2fs then gives a guest nothing but the
//! files that are already open.

use libc::{c_long, sock_filter};
use std::io;

const NOBODY: u32 = 65_534;
const MAX_MEMORY_BYTES: u64 = 2 << 30;
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;

const ALLOWED: [c_long; 14] = [
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_close,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_getrandom,
    libc::SYS_lseek,
    libc::SYS_mmap,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_pread64,
    libc::SYS_read,
    libc::SYS_rt_sigreturn,
    libc::SYS_write,
];

fn check(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn filter() -> Vec<sock_filter> {
    let step = |code: u32, k: u32, jt: usize| sock_filter { code: code as u16, k, jt: jt as u8, jf: 0 };
    let load = |offset| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0);
    let skip_if = |value, count| step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, value, count);
    let answer = |verdict| step(libc::BPF_RET | libc::BPF_K, verdict, 0);
    let mut steps = vec![load(4), skip_if(AUDIT_ARCH_X86_64, 1), answer(libc::SECCOMP_RET_KILL_PROCESS), load(0)];
    steps.extend(ALLOWED.iter().enumerate().map(|(at, call)| skip_if(*call as u32, ALLOWED.len() - at)));
    steps.extend([answer(libc::SECCOMP_RET_ERRNO | libc::EPERM as u32), answer(libc::SECCOMP_RET_ALLOW)]);
    steps
}

pub fn confine(cpu_seconds: u64) -> io::Result<()> {
    let mut steps = filter();
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: each pointer is to a value that outlives its call, and the process has one thread.
    unsafe {
        // Rust's handler of these ends the process with a call that the filter refuses, and would meet the fault again
        // for ever. An abort ends in such a fault too, since it cannot send itself a signal.
        for fault in [libc::SIGSEGV, libc::SIGBUS] {
            libc::signal(fault, libc::SIG_DFL);
        }
        for (resource, most) in
            [(libc::RLIMIT_AS, MAX_MEMORY_BYTES), (libc::RLIMIT_CPU, cpu_seconds), (libc::RLIMIT_CORE, 0)]
        {
            check(libc::setrlimit(resource, &libc::rlimit { rlim_cur: most, rlim_max: most }))?;
        }
        if libc::geteuid() == 0 {
            check(libc::setgroups(0, std::ptr::null()))?;
            check(libc::setgid(NOBODY))?;
            check(libc::setuid(NOBODY))?;
        }
        check(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))?;
        check(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program))
    }
}
