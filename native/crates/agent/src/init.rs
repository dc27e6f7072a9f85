//! Hands PID 1 to the image's systemd, which runs the agent again as one of its services.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::mount::{MountFlags, mount, mount_move};
use serde::Deserialize;

use crate::boot::AGENT;
use crate::call::{Reply, empty_reply};
use crate::error::{Context, Result};
use crate::identity;

const SERVICE: &str = "aenv-agent.service";
/// Where the new /run is filled.
const DRAFT: &str = "/dev/.aenv/run";

const MASKED: &[&str] = &[
    // Nobody logs in at the console, or could answer a question there.
    "getty.target",
    "systemd-firstboot.service",
    // The agent has made the devices, has set up the network, and sets the clock.
    "kmod-static-nodes.service",
    "systemd-networkd-wait-online.service",
    "NetworkManager-wait-online.service",
    "systemd-timesyncd.service",
    // It would hide what the image has there.
    "tmp.mount",
    // These are overdue in every sandbox of a template that is a day old, and would take apt's lock or the disk's time.
    "apt-daily.timer",
    "apt-daily-upgrade.timer",
    "e2scrub_all.timer",
    "fstrim.timer",
    "man-db.timer",
];

/// In place of the rules that empty these folders at a boot, and as their files age.
const KEEP_TEMPORARY_FILES: &str = "d /tmp 1777 root root -\nd /var/tmp 1777 root root -\n";

/// It starts first, and no target or shutdown stops it: systemd spares a program whose name begins with `@`.
fn unit() -> String {
    format!(
        "[Unit]
Description=aenv guest agent
DefaultDependencies=no
IgnoreOnIsolate=yes
RefuseManualStop=yes
StartLimitIntervalSec=0

[Service]
ExecStart=@{AGENT} @aenv-agent --restarted
Restart=always
KillMode=process
Slice=-.slice
OOMScoreAdjust=-1000
TasksMax=infinity
LimitNOFILE=65536:1048576
LimitNPROC=infinity
KeyringMode=inherit
StandardOutput=null
StandardError=kmsg
"
    )
}

pub fn is_pid_1() -> bool {
    std::process::id() == 1
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StartInit {
    program: String,
}

impl StartInit {
    /// If this works there is no answer: the connection ends. Commands that are running are forgotten.
    pub fn run(self) -> Result<Reply> {
        if is_pid_1() {
            self.hand_over()?;
        }
        empty_reply()
    }

    fn hand_over(self) -> Result<Infallible> {
        // A package may have replaced /etc/resolv.conf since the boot.
        identity::write_name_server();
        // Without this file, systemd takes the boot for an installation and enables every service.
        let _ = File::create_new("/etc/machine-id");
        prepare_run().doing("prepare", "/run")?;
        Err(Command::new(&self.program).arg("--show-status=no").env_clear().exec()).doing("run", &self.program)
    }
}

/// systemd needs a tmpfs there. Images count on what they have put in /run, so it starts as a copy.
fn prepare_run() -> io::Result<()> {
    let draft = Path::new(DRAFT);
    fs::create_dir_all("/run")?;
    fs::create_dir_all(draft)?;
    mount("tmpfs", draft, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=755")?;
    copy_tree(Path::new("/run"), draft)?;

    let units = draft.join("systemd/system");
    let _ = fs::remove_dir_all(draft.join("systemd"));
    fs::create_dir_all(&units)?;
    fs::write(units.join(SERVICE), unit())?;
    for target in ["sysinit", "emergency"] {
        let wants = units.join(format!("{target}.target.wants"));
        fs::create_dir(&wants)?;
        symlink(format!("../{SERVICE}"), wants.join(SERVICE))?;
    }
    for name in MASKED {
        symlink("/dev/null", units.join(name))?;
    }
    fs::create_dir_all(draft.join("tmpfiles.d"))?;
    fs::write(draft.join("tmpfiles.d/tmp.conf"), KEEP_TEMPORARY_FILES)?;
    Ok(mount_move(draft, "/run")?)
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (source, target, found) = (entry.path(), to.join(entry.file_name()), entry.metadata()?);
        if found.is_dir() {
            fs::create_dir(&target)?;
            fs::set_permissions(&target, found.permissions())?;
            copy_tree(&source, &target)?;
        } else if found.is_symlink() {
            symlink(fs::read_link(&source)?, &target)?;
        } else if found.is_file() {
            fs::copy(&source, &target)?;
        } else {
            continue;
        }
        lchown(&target, Some(found.uid()), Some(found.gid()))?;
    }
    Ok(())
}
