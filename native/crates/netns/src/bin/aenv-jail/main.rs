//! Confines a VMM, and then becomes it under the same pid.
//!
//! `aenv-jail run <plan> <arguments>` follows the plan in that file of JSON. `aenv-jail give <pid> <user>` adds the
//! files that its input names to a jail that runs. All mounts are in the VMM's own namespace, so none can outlive it.

mod files;
mod qemu_root;
mod sys;
mod tap;

use std::convert::Infallible;
use std::env;
use std::fs::{self, File};
use std::io::{self, Error, ErrorKind};
use std::os::unix::fs::{chown, chroot};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitCode};

use serde::Deserialize;

use crate::files::Grant;
use crate::sys::Context;
use crate::tap::Tap;

/// The folder, in the machine's, that the VMM works in. It is the only one that the VMM can change.
const WORK_FOLDER: &str = "vmm";
const JAIL_ID: &str = "machine";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Plan {
    directory: PathBuf,
    program: PathBuf,
    /// Firecracker's. Without one, the program is QEMU.
    jailer: Option<PathBuf>,
    network_namespace: PathBuf,
    tap: String,
    /// The VMM's user and group are this plus its pid, which no other living VMM has.
    first_user: u32,
    cgroups: Vec<Cgroup>,
    files: Vec<Grant>,
}

#[derive(Deserialize)]
struct Cgroup {
    path: PathBuf,
    version: u8,
    limits: Vec<(String, String)>,
}

impl Cgroup {
    /// Moving a process waits for an RCU grace period. A thread that moves itself does not, but only v1 allows that.
    fn join(&self) -> io::Result<()> {
        fs::create_dir(&self.path)?;
        for (name, value) in &self.limits {
            match fs::write(self.path.join(name), value) {
                // The parent's quota is the lower one, and applies.
                Err(error) if name == "cpu.cfs_quota_us" && error.kind() == ErrorKind::InvalidInput => {}
                other => other.context(name)?,
            }
        }
        fs::write(self.path.join("tasks"), "0")
    }
}

fn run(plan: &Plan, arguments: &[String]) -> io::Result<Infallible> {
    let Plan { directory, program, .. } = plan;
    let user = plan.first_user + process::id();
    sys::start_session()?;
    for cgroup in plan.cgroups.iter().filter(|cgroup| cgroup.version == 1) {
        cgroup.join().context(format_args!("cannot join the cgroup {}", cgroup.path.display()))?;
    }
    File::open(&plan.network_namespace)
        .and_then(|namespace| sys::enter(&namespace, libc::CLONE_NEWNET))
        .context("cannot enter the network namespace")?;
    Tap::open(&plan.tap)
        .and_then(|tap| if plan.jailer.is_some() { tap.give_to(user) } else { tap.leave_open() })
        .context("cannot open the tap device")?;
    let files = files::hold(&plan.files)?;

    sys::reset_umask();
    sys::keep_mounts_private().context("cannot make a mount namespace")?;
    chown(directory.join(WORK_FOLDER), Some(user), Some(user)).context(format_args!("cannot use the uid {user}"))?;
    let work = sys::detach(&directory.join(WORK_FOLDER))?;
    // This hides the machine's records, and what is built in it needs no cleaning up.
    sys::mount_scratch(directory)?;
    let work_path = match plan.jailer {
        Some(_) => directory.join(program.file_name().unwrap_or_default()).join(JAIL_ID).join("root"),
        None => directory.join(WORK_FOLDER),
    };
    fs::create_dir_all(&work_path)?;
    sys::attach(&work, &work_path, true)?;
    env::set_current_dir(&work_path)?;
    files.iter().try_for_each(|file| file.place(user))?;

    sys::forbid_new_privileges()?;
    let mut command = match &plan.jailer {
        Some(jailer) => under_jailer(jailer, plan, user),
        None => in_own_root(plan, user)?,
    };
    Err(command.args(arguments).exec()).context(format_args!("cannot run {}", command.get_program().display()))
}

fn under_jailer(jailer: &Path, plan: &Plan, user: u32) -> Command {
    let (mut command, user) = (Command::new(jailer), user.to_string());
    command.args(["--id", JAIL_ID, "--uid", &user, "--gid", &user]);
    command.arg("--exec-file").arg(&plan.program).arg("--chroot-base-dir").arg(&plan.directory).arg("--");
    command
}

fn in_own_root(plan: &Plan, user: u32) -> io::Result<Command> {
    qemu_root::furnish(&plan.directory, &plan.program, user).context("cannot make the jail")?;
    chroot(&plan.directory)?;
    let mut command = Command::new(&plan.program);
    // Changing the user also drops root's other groups.
    command.env_clear().env("LD_PRELOAD", qemu_root::PRELOAD).uid(user).gid(user);
    Ok(command)
}

/// Only for a VMM that has run no guest yet, and so can be trusted with its folder.
fn give(pid: &str, user: u32) -> io::Result<()> {
    let grants: Vec<Grant> = serde_json::from_reader(io::stdin())?;
    let files = files::hold(&grants)?;
    let work = File::open(format!("/proc/{pid}/cwd"))?;
    sys::enter(&File::open(format!("/proc/{pid}/ns/mnt"))?, libc::CLONE_NEWNS)?;
    sys::change_folder(&work)?;
    files.iter().try_for_each(|file| file.place(user))
}

fn perform(arguments: &[String]) -> io::Result<()> {
    match arguments {
        [verb, plan, rest @ ..] if verb == "run" => match run(&serde_json::from_slice(&fs::read(plan)?)?, rest)? {},
        [verb, pid, user] if verb == "give" => give(pid, user.parse().map_err(Error::other)?),
        [flag] if flag == "--version" => {
            println!("aenv-jail {}", env!("CARGO_PKG_VERSION"));
            Ok(())
        }
        _ => Err(Error::other("usage: aenv-jail run <plan> <arguments> | give <pid> <user>")),
    }
}

fn main() -> ExitCode {
    let Err(error) = perform(&env::args().skip(1).collect::<Vec<_>>()) else { return ExitCode::SUCCESS };
    eprintln!("aenv-jail: {error}");
    ExitCode::FAILURE
}
