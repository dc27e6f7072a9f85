//! Starts a program as `vfork` would, but straight into a cgroup. Under emulation a real fork costs milliseconds, and
//! moving a process to a cgroup afterwards waits for the whole kernel to pass a grace period.

use std::ffi::{CStr, CString, c_char};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null;
use std::sync::atomic::{AtomicI32, Ordering};

use crate::error::check;
use crate::users::User;

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

pub struct Child<'a> {
    pub program: &'a CStr,
    pub args: &'a [CString],
    pub env: &'a [CString],
    pub cwd: &'a CStr,
    pub user: &'a User,
    pub stdio: [BorrowedFd<'a>; 3],
    pub has_terminal: bool,
}

/// All that the new process reads. It shares our memory until it has called `execve`, so it must not allocate.
struct Shared<'a> {
    child: &'a Child<'a>,
    args: Vec<*const c_char>,
    env: Vec<*const c_char>,
    errno: AtomicI32,
}

#[repr(C, align(16))]
struct Stack(MaybeUninit<[u8; 32 << 10]>);

impl Child<'_> {
    /// Returns the pid once the program has been loaded, which may wait for the disk.
    pub fn spawn(&self, cgroup: Option<BorrowedFd>) -> io::Result<i32> {
        let pointers = |strings: &[CString]| strings.iter().map(|text| text.as_ptr()).chain([null()]).collect();
        let shared = Shared { child: self, args: pointers(self.args), env: pointers(self.env), errno: 0.into() };
        let mut stack = Stack(MaybeUninit::uninit());

        // SAFETY: all zeros is a valid `clone_args`.
        let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
        arguments.flags = (libc::CLONE_VM | libc::CLONE_VFORK) as u64 | CLONE_CLEAR_SIGHAND;
        arguments.exit_signal = libc::SIGCHLD as u64;
        arguments.stack = &raw mut stack as u64;
        arguments.stack_size = size_of::<Stack>() as u64;
        if let Some(cgroup) = cgroup {
            arguments.flags |= CLONE_INTO_CGROUP;
            arguments.cgroup = cgroup.as_raw_fd() as u64;
        }

        let result: i64;
        // SAFETY: the child starts on its own aligned stack and calls `enter`, which never returns. CLONE_VFORK holds
        // this thread until the child has left our memory, so `stack` and `shared` outlive their use.
        unsafe {
            std::arch::asm!(
                "syscall",
                "test rax, rax",
                "jnz 2f",
                "mov rdi, r12",
                "call {enter}",
                "2:",
                enter = sym enter,
                inlateout("rax") libc::SYS_clone3 => result,
                in("rdi") &raw const arguments,
                in("rsi") size_of::<libc::clone_args>(),
                in("r12") &raw const shared,
                out("rcx") _,
                out("r11") _,
            );
        }
        match shared.errno.load(Ordering::Acquire) {
            _ if result < 0 => Err(io::Error::from_raw_os_error(-result as i32)),
            0 => Ok(result as i32),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}

extern "C" fn enter(shared: &Shared) -> ! {
    let errno = execute(shared).err().and_then(|error| error.raw_os_error());
    shared.errno.store(errno.unwrap_or(libc::EINVAL), Ordering::Release);
    // SAFETY: `_exit` runs no handlers, which would act on the parent's memory.
    unsafe { libc::_exit(127) }
}

fn execute(Shared { child, args, env, .. }: &Shared) -> io::Result<()> {
    let User { uid, gid, groups, .. } = child.user;
    // SAFETY: these are plain system calls on descriptors and terminated strings that the parent keeps alive. The ids
    // are set by raw calls, because libc's wrappers would signal every thread of the parent to do the same.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        let no_signals: libc::sigset_t = std::mem::zeroed();
        check(libc::sigprocmask(libc::SIG_SETMASK, &no_signals, std::ptr::null_mut()))?;
        check(libc::setsid())?;
        // As a service the agent is exempt from the OOM killer, which a command must not inherit.
        if libc::getppid() != 1 {
            let score = libc::open(c"/proc/self/oom_score_adj".as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC);
            libc::write(score, c"0".as_ptr().cast(), 1);
        }
        for (target, source) in (0..).zip(child.stdio) {
            check(libc::dup2(source.as_raw_fd(), target))?;
        }
        if child.has_terminal {
            check(libc::ioctl(0, libc::TIOCSCTTY, 0))?;
        }
        check(libc::chdir(child.cwd.as_ptr()))?;
        check(libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) as i32)?;
        check(libc::syscall(libc::SYS_setgid, u64::from(*gid)) as i32)?;
        check(libc::syscall(libc::SYS_setuid, u64::from(*uid)) as i32)?;
        check(libc::execve(child.program.as_ptr(), args.as_ptr(), env.as_ptr()))?;
    }
    Ok(())
}
