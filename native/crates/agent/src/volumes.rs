//! Volumes, which the host serves over NFS. Their connection is in the agent's network, where no firewall of the guest's applies.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use rustix::fs::{major, minor};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use serde::Deserialize;

use crate::boot::network::{GATEWAY, VOLUME_PORT, enter_agent_namespace};
use crate::call::{Reply, empty_reply};
use crate::error::{Code, Context, Result, tolerate};
use crate::modprobe;
use crate::tasks::{blocking, on_own_thread};

const OPTIONS: [&str; 4] = [
    // A call waits through a restart of the host's server, and is sent again to the next host.
    "vers=3,proto=tcp,mountproto=tcp,sec=sys,hard",
    // Other sandboxes write too, so every look at a name or a file asks the server.
    "actimeo=0,lookupcache=none",
    "nolock,noacl,rsize=1048576,wsize=1048576",
    // One volume may be mounted both read-only and writable.
    "nosharecache",
];
/// The default of 128 makes a round trip of each read.
const READ_AHEAD_KIB: &str = "4096";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Mount {
    volume_id: String,
    path: String,
    read_only: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Paths {
    paths: Vec<String>,
}

/// By name, since the kernel would ask for an alias, and their index is slow to read.
fn load_modules() -> Result<()> {
    if fs::exists("/sys/module/nfsv3")? { Ok(()) } else { modprobe::load("nfsv3") }
}

/// For a template, so that its sandboxes find the modules loaded.
pub async fn prepare() -> Result<Reply> {
    blocking(|| load_modules().and_then(|()| empty_reply())).await
}

impl Mount {
    pub async fn run(self) -> Result<Reply> {
        on_own_thread(move || {
            let Self { volume_id, path, read_only } = self;
            // Another kernel may have NFS built in.
            tolerate(load_modules());
            fs::create_dir_all(&path).map_err(|error| Code::Invalid.error(error.to_string())).doing("create", &path)?;
            enter_agent_namespace()?;
            let server = format!("addr={GATEWAY},port={VOLUME_PORT},mountaddr={GATEWAY},mountport={VOLUME_PORT}");
            let options = CString::new(format!("{server},{}", OPTIONS.join(","))).unwrap_or_default();
            let mut flags = MountFlags::NOSUID | MountFlags::NODEV;
            flags.set(MountFlags::RDONLY, read_only);
            match mount(format!("{GATEWAY}:/{volume_id}"), &path, "nfs", flags, &*options) {
                Err(Errno::NODEV) => return Err(Code::Refused.error("the guest's kernel has no NFS")),
                result => result.doing("mount", &path)?,
            }
            let device = fs::metadata(&path).doing("read", &path)?.dev();
            let _ =
                fs::write(format!("/sys/class/bdi/{}:{}/read_ahead_kb", major(device), minor(device)), READ_AHEAD_KIB);
            empty_reply()
        })
        .await
    }
}

impl Paths {
    /// Files that are open stay so, and fail. What the guest has unmounted itself is passed over.
    pub async fn unmount(self) -> Result<Reply> {
        on_own_thread(move || {
            for path in self.paths {
                match unmount(&path, UnmountFlags::DETACH) {
                    Ok(()) | Err(Errno::INVAL | Errno::NOENT | Errno::NOTDIR) => {}
                    failure => failure.doing("unmount", &path)?,
                }
            }
            empty_reply()
        })
        .await
    }

    /// Sends what is only in the guest's cache. A write that fails is for its own writer to hear of.
    pub async fn flush(self) -> Result<Reply> {
        // Every thread of the pool may be waiting for a volume or for a thaw.
        on_own_thread(move || {
            for folder in self.paths.iter().filter_map(|path| File::open(format!("{path}/.")).ok()) {
                let _ = rustix::fs::syncfs(folder);
            }
            empty_reply()
        })
        .await
    }
}
