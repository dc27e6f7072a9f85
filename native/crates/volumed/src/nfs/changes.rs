//! The procedures that change a volume. All but an unstable write are on the disk before they are answered.

use std::fs::File;
use std::os::fd::AsRawFd;

use nfs3_types::nfs3::*;
use rustix::fs::{FileType, OFlags, Timespec, Timestamps};
use rustix::io::Errno;

use super::MAX_DATA;
use super::attributes::{apply, changed, current, handle, time, written};
use super::call::{Call, Failure, Object, Outcome};
use super::xdr::{Output, option};
use crate::caller::{Caller, WRITE};
use crate::error::{Error, Result};
use crate::node::{Name, Node};
use crate::system::{locked, random, warn};
use crate::volume::New;

/// A write of this size is part of a stream, so the disk may as well begin on it before the guest asks for a sync.
const STREAM_BYTES: usize = 256 * 1024;

/// An exclusive create leaves its verifier in the file's times, until the guest sets the real ones.
fn times_of(createverf3(verifier): createverf3) -> Timestamps {
    let verifier = u64::from_be_bytes(verifier);
    // Some file systems keep no time past 2038.
    let seconds = |bits: u64| Timespec { tv_sec: (bits & 0x7fff_ffff) as i64, tv_nsec: 0 };
    Timestamps { last_access: seconds(verifier >> 32), last_modification: seconds(verifier) }
}

fn created(Object { volume, node: folder, .. }: &Object, node: &Node, out: &mut Output) -> Outcome {
    folder.sync()?;
    // The replies to MKDIR, SYMLINK and MKNOD have the same form.
    out.put(CREATE3resok {
        obj: Nfs3Option::Some(handle(volume, node)?),
        obj_attributes: current(volume, node),
        dir_wcc: changed(volume, folder),
    });
    Ok(())
}

impl<'a> Call<'a> {
    pub fn set_attributes(&mut self, out: &mut Output) -> Outcome {
        let Object { volume, node, .. } = self.writable()?;
        let (wanted, guard): (sattr3, sattrguard3) = (self.input.fixed()?, self.input.fixed()?);
        if option(guard).is_some_and(|expected| expected != time(node.stat.stx_ctime)) {
            return Err(Failure::Status(nfsstat3::NFS3ERR_NOT_SYNC));
        }
        apply(&volume, &node, wanted, &self.caller)?;
        self.synced(node.sync())?;
        out.put(changed(&volume, &node));
        Ok(())
    }

    pub fn write(&mut self, out: &mut Output) -> Outcome {
        let Object { volume, node, .. } = self.writable()?;
        let (offset, count, stable): (u64, u32, stable_how) =
            (self.input.fixed()?, self.input.fixed()?, self.input.fixed()?);
        let data = self.input.bytes(MAX_DATA as usize)?.get(..count as usize).ok_or(Failure::Garbage)?;
        // From before the write, so that a failed sync meanwhile has it sent again.
        let verf = self.verifier();
        let file = node.open(OFlags::WRONLY)?;
        let file_wcc = written(&volume, &volume.write(&file, offset, data)?);
        let committed = if stable == stable_how::UNSTABLE {
            start_writeback(&file, offset, data.len());
            stable
        } else {
            self.synced(file.sync_all().map_err(Error::from))?;
            volume.account.settle()?;
            stable_how::FILE_SYNC
        };
        out.put(WRITE3resok { file_wcc, count, committed, verf });
        Ok(())
    }

    pub fn commit(&mut self, out: &mut Output) -> Outcome {
        let Object { volume, node, .. } = self.writable()?;
        self.synced(node.sync())?;
        volume.account.settle()?;
        out.put(COMMIT3resok { file_wcc: changed(&volume, &node), verf: self.verifier() });
        Ok(())
    }

    pub fn create(&mut self, out: &mut Output) -> Outcome {
        let (folder, name) = self.entry()?;
        let node = match self.input.fixed()? {
            createhow3::GUARDED(wanted) => self.make(&folder, name, FileType::RegularFile, wanted)?,
            createhow3::UNCHECKED(wanted) => self.create_or_open(&folder, name, wanted)?,
            createhow3::EXCLUSIVE(verifier) => self.create_once(&folder, name, &times_of(verifier))?,
        };
        created(&folder, &node, out)
    }

    pub fn make_folder(&mut self, out: &mut Output) -> Outcome {
        let ((folder, name), wanted) = (self.entry()?, self.input.fixed()?);
        created(&folder, &self.make(&folder, name, FileType::Directory, wanted)?, out)
    }

    pub fn make_link(&mut self, out: &mut Output) -> Outcome {
        let ((folder, name), _wanted, target) = (self.entry()?, self.input.fixed::<sattr3>()?, self.input.text()?);
        created(&folder, &folder.volume.create(&folder.node, name, New::Link(target), &self.caller)?, out)
    }

    pub fn make_special(&mut self, out: &mut Output) -> Outcome {
        let (folder, name) = self.entry()?;
        let (kind, wanted) = match self.input.fixed()? {
            mknoddata3::NF3FIFO(wanted) => (FileType::Fifo, wanted),
            mknoddata3::NF3SOCK(wanted) => (FileType::Socket, wanted),
            mknoddata3::NF3CHR(_) | mknoddata3::NF3BLK(_) => return Err(Errno::PERM.into()),
            mknoddata3::default => return Err(Failure::Status(nfsstat3::NFS3ERR_BADTYPE)),
        };
        created(&folder, &self.make(&folder, name, kind, wanted)?, out)
    }

    pub fn remove(&mut self, is_folder: bool, out: &mut Output) -> Outcome {
        let (Object { volume, node: folder, .. }, name) = self.entry()?;
        volume.unlink(&folder, name, is_folder, &self.caller)?;
        folder.sync()?;
        out.put(changed(&volume, &folder));
        Ok(())
    }

    pub fn rename(&mut self, out: &mut Output) -> Outcome {
        let ((from, old_name), (to, new_name)) = (self.entry()?, self.entry()?);
        let volume = &from.volume;
        if volume.id != to.volume.id {
            return Err(Errno::XDEV.into());
        }
        volume.rename((&from.node, old_name), (&to.node, new_name), &self.caller)?;
        to.node.sync()?;
        if from.node.stat.stx_ino != to.node.stat.stx_ino {
            from.node.sync()?;
        }
        out.put(RENAME3resok { fromdir_wcc: changed(volume, &from.node), todir_wcc: changed(volume, &to.node) });
        Ok(())
    }

    pub fn link(&mut self, out: &mut Output) -> Outcome {
        let (file, (Object { volume, node: folder, .. }, name)) = (self.object()?, self.entry()?);
        if volume.id != file.volume.id {
            return Err(Errno::XDEV.into());
        }
        volume.link(&file.node, &folder, name, &self.caller)?;
        folder.sync()?;
        out.put(LINK3resok { file_attributes: current(&volume, &file.node), linkdir_wcc: changed(&volume, &folder) });
        Ok(())
    }

    /// Reads the handle of a folder that may be changed, and a name in it.
    fn entry(&mut self) -> Outcome<(Object, Name<'a>)> {
        Ok((self.writable()?, Name::new(self.input.text()?)?))
    }

    fn make(&self, folder: &Object, name: Name, kind: FileType, wanted: sattr3) -> Result<Node> {
        let mode = option(wanted.mode).unwrap_or(if kind == FileType::Directory { 0o700 } else { 0o600 });
        let node = folder.volume.create(&folder.node, name, New::Node(kind, mode), &self.caller)?;
        // Setting the mode again would clear the setgid that a folder inherits.
        let size = if kind == FileType::RegularFile { wanted.size } else { Nfs3Option::None };
        apply(&folder.volume, &node, sattr3 { mode: Nfs3Option::None, size, ..wanted }, &self.caller)?;
        Ok(node)
    }

    /// Of a file that exists, only the length is set.
    fn create_or_open(&self, folder: &Object, name: Name, wanted: sattr3) -> Result<Node> {
        let length = option(wanted.size);
        match self.make(folder, name, FileType::RegularFile, wanted) {
            Err(Error::Os(Errno::EXIST)) => {
                let node = existing_file(folder, name)?;
                if let Some(length) = length {
                    if self.caller.permissions(&node.stat) & WRITE == 0 {
                        return Err(Errno::ACCESS.into());
                    }
                    folder.volume.truncate(&node, length)?;
                    self.synced(node.sync())?;
                }
                Ok(node)
            }
            made => made,
        }
    }

    /// The same call succeeds again, on any host.
    fn create_once(&self, folder: &Object, name: Name, mark: &Timestamps) -> Result<Node> {
        match self.make(folder, name, FileType::RegularFile, sattr3::default()) {
            Ok(node) => node.set_times(mark, &Caller::ROOT).map(|()| node),
            Err(Error::Os(Errno::EXIST)) => {
                let node = existing_file(folder, name)?;
                let found = (node.stat.stx_atime.tv_sec, node.stat.stx_mtime.tv_sec, node.stat.stx_size);
                let is_ours = found == (mark.last_access.tv_sec, mark.last_modification.tv_sec, 0);
                if is_ours { Ok(node) } else { Err(Errno::EXIST.into()) }
            }
            failed => failed,
        }
    }

    fn verifier(&self) -> writeverf3 {
        writeverf3(*locked(&self.server.verifier))
    }

    /// The kernel reports a lost write to one sync only, which may be another guest's than the writer's.
    fn synced(&self, result: Result<()>) -> Result<()> {
        result.inspect_err(|error| {
            if *error != Errno::STALE.into() {
                *locked(&self.server.verifier) = random();
                warn(format_args!("could not sync a file: {error}"));
            }
        })
    }
}

fn existing_file(folder: &Object, name: Name) -> Result<Node> {
    let node = folder.node.child(name)?;
    if node.kind() == FileType::RegularFile { Ok(node) } else { Err(Errno::EXIST.into()) }
}

fn start_writeback(file: &File, offset: u64, length: usize) {
    if length >= STREAM_BYTES {
        // SAFETY: it takes no pointers. A failure shows at the sync.
        unsafe { libc::sync_file_range(file.as_raw_fd(), offset as i64, length as i64, libc::SYNC_FILE_RANGE_WRITE) };
    }
}
