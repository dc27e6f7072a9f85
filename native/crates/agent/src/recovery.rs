//! The kernel panics when PID 1 dies, so a crash replaces the program with a fresh copy. Commands keep running, but
//! the new agent does not know them.

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicI32, Ordering};

const RESTARTED: &CStr = c"--restarted";
const CRASHES: [c_int; 5] = [libc::SIGABRT, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];

/// A signal handler can be passed nothing.
static LISTENER: AtomicI32 = AtomicI32::new(-1);

/// `execve` closes sockets in no useful order. A host that saw its connection end could dial the old listener, and lose
/// its next call with it.
pub fn close_first(listener: &impl AsRawFd) {
    LISTENER.store(listener.as_raw_fd(), Ordering::Relaxed);
}

pub fn is_restart() -> bool {
    std::env::args_os().any(|argument| argument.as_encoded_bytes() == RESTARTED.to_bytes())
}

/// Covers panics and failed allocations too: both end in SIGABRT.
pub fn restart_on_crash() {
    for signal in CRASHES {
        // SAFETY: all zeros is a valid `sigaction`, and the handler makes only async-signal-safe calls.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_crash as *const () as usize;
            // Without NODEFER the next copy would inherit the signal as blocked.
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER | libc::SA_RESTART;
            libc::sigaction(signal, &action, null_mut());
        }
    }
}

/// The kernel does this for PID 1. It must run before the first thread starts.
pub fn ignore_signals() {
    // SAFETY: the set is filled before it is read, and the old mask is not asked for.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigfillset(&mut signals);
        for signal in CRASHES {
            libc::sigdelset(&mut signals, signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, &signals, null_mut());
    }
}

extern "C" fn on_crash(_signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`, in which a code of zero or less means that the sender is set.
    let sent_by_a_command = unsafe { (*info).si_code <= 0 && (*info).si_pid() != libc::getpid() };
    if !sent_by_a_command {
        restart();
    }
}

pub fn restart() -> ! {
    let arguments = [c"/init".as_ptr(), RESTARTED.as_ptr(), null()];
    // SAFETY: it takes no pointer, and only fails for a descriptor that is not a socket.
    unsafe { libc::shutdown(LISTENER.load(Ordering::Relaxed), libc::SHUT_RDWR) };
    loop {
        // SAFETY: both lists end with a null pointer and point at static strings.
        unsafe {
            libc::execve(c"/proc/self/exe".as_ptr(), arguments.as_ptr(), [null()].as_ptr());
            libc::sleep(1);
        }
    }
}
