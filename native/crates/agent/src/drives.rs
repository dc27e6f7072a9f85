//! Attached drives. They are the disks after the root disk and that of the kernel's modules, in the host's order.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, UnmountFlags};
use serde::Deserialize;

use crate::call::{Reply, empty_reply};
use crate::error::{Code, Context, Result};
use crate::tasks::blocking;

const MAX_DRIVES: u8 = 24;
/// Where a drive is while one of its folders is given its place.
const STAGE: &str = "/dev/.aenv/drive";

fn device_of(drive: u8) -> Result<String> {
    if drive >= MAX_DRIVES {
        return Err(Code::Invalid.error(format!("there is no drive {drive}")));
    }
    Ok(format!("vd{}", char::from(b'c' + drive)))
}

fn is_read_only(device: &str) -> Result<bool> {
    Ok(fs::read_to_string(format!("/sys/block/{device}/ro")).doing("find the disk", device)?.trim() == "1")
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct MountDrive {
    drive: u8,
    path: PathBuf,
    /// The folder of the drive to show, if not its root.
    sub_path: Option<PathBuf>,
}

impl MountDrive {
    /// One at a time.
    pub async fn run(self) -> Result<Reply> {
        blocking(move || {
            let device = device_of(self.drive)?;
            let flags = if is_read_only(&device)? { MountFlags::RDONLY } else { MountFlags::empty() };
            fs::create_dir_all(STAGE)?;
            // As for the root disk.
            mount::mount(
                format!("/dev/{device}"),
                STAGE,
                "ext4",
                flags | MountFlags::NOATIME,
                c"discard,noinit_itable",
            )
            // A file system that the guest has damaged is refused as one that it has erased is.
            .map_err(|errno| if matches!(errno, Errno::UCLEAN | Errno::BADMSG) { Errno::INVAL } else { errno })
            .doing("mount", &device)?;
            let placed = self.place();
            mount::unmount(STAGE, UnmountFlags::empty())?;
            placed.and_then(|()| empty_reply())
        })
        .await
    }

    fn place(&self) -> Result<()> {
        let inner = self.sub_path.as_deref().unwrap_or(Path::new(""));
        refuse_links(Path::new(STAGE), inner)?;
        let source = Path::new(STAGE).join(inner);
        if !source.is_dir() {
            return Err(Code::Invalid.error(format!("it has no folder '{}'", inner.display())));
        }
        refuse_links(Path::new("/"), &self.path)?;
        fs::create_dir_all(&self.path).doing("make the folder", &self.path)?;
        mount::mount_bind(source, &self.path).doing("mount it at", &self.path)
    }
}

/// A link could lead to where no drive may be, and the host could not tell which files are on which disk.
fn refuse_links(root: &Path, path: &Path) -> Result<()> {
    let link = path.ancestors().find_map(|folder| Some((folder, fs::read_link(root.join(folder)).ok()?)));
    let Some((folder, target)) = link else { return Ok(()) };
    Err(Code::Invalid.error(format!(
        "'{}' is a link to '{}'; name the folder itself",
        folder.display(),
        target.display()
    )))
}

/// The root folder of a drive that is mounted for writing, wherever that is by now and whatever covers it.
pub fn open_writable(drive: u8) -> Result<Option<File>> {
    let device = device_of(drive)?;
    if !Path::new("/sys/fs/ext4").join(&device).exists() || is_read_only(&device)? {
        return Ok(None);
    }
    let context = mount::fsopen("ext4", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&context, "source", format!("/dev/{device}"))?;
    match mount::fsconfig_create(&context) {
        // Its user has made it read-only.
        Err(Errno::BUSY) => return Ok(None),
        result => result.doing("open", &device)?,
    }
    let tree = mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    Ok(Some(rustix::fs::openat(tree, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into()))
}

/// Does `work` on each of those, also after a failure, and returns the first.
pub fn for_each_writable(work: impl Fn(&File, &str) -> Result<()>) -> Result<()> {
    let mut outcome = Ok(());
    for drive in 0..MAX_DRIVES {
        let device = device_of(drive)?;
        if !Path::new("/sys/block").join(&device).exists() {
            break;
        }
        outcome = outcome.and(open_writable(drive).and_then(|root| root.map_or(Ok(()), |root| work(&root, &device))));
    }
    outcome
}
