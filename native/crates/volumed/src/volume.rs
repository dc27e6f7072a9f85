//! One volume, and every change to it that its account must know of. The caller syncs.
//!
//! A refund must not be given twice, whatever guests on two hosts do at once. So a length changes only under the lock
//! of that file, and whatever frees room or adds a second name holds the volume's lock on names.

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::account::{Account, Balance, Settle};
use crate::caller::{Caller, EXECUTE, WRITE};
use crate::error::{Error, Result, unless_missing};
use crate::handles::Handles;
use crate::node::{self, Name, Node, is_folder, kind, safe_mode};
use crate::reserve::Allowance;
use crate::system::{now_ms, random};
use crate::tree;

/// What each name costs, beside the length of a file.
pub const NAME_BYTES: u64 = 4096;

/// The user and group of the base image's `user`.
pub const DEFAULT_OWNER: u32 = 1000;

const RECORD: &str = "volume.json";
const NAMES: &str = "names.lock";
const FILES: &str = "files";
const DRAFTS: &str = "drafts";
const HANDLES: &str = "handles";

/// It never changes, but for being emptied when the volume is removed.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub created_at: u64,
    #[serde(with = "hex")]
    key: [u8; 32],
}

impl Record {
    pub fn read(folder: &Node) -> Result<Self> {
        Self::parse(&folder.own_file(RECORD, OFlags::empty())?)
    }

    /// Every host sees that at its next call, even one that has the volume open.
    pub fn erase(folder: &Node) -> Result<()> {
        folder.own_file(RECORD, OFlags::TRUNC).map(drop)
    }

    fn parse(file: &File) -> Result<Self> {
        let mut text = [0; 512];
        match file.read_at(&mut text, 0)? {
            0 => Err(Error::NoVolume),
            length => Ok(serde_json::from_slice(&text[..length])?),
        }
    }
}

pub enum New<'a> {
    /// Any kind but a link, and its mode.
    Node(FileType, u32),
    Link(&'a [u8]),
}

/// A file's attributes just before and just after a write, with no other write between them.
pub struct Written {
    pub before: Statx,
    pub after: Statx,
}

fn length(stat: &Statx) -> u64 {
    if kind(stat) == FileType::RegularFile { stat.stx_size } else { 0 }
}

pub struct Volume {
    pub id: Uuid,
    pub created_at: u64,
    pub root: Node,
    /// Uploads that are not whole yet, where no guest sees them.
    pub drafts: Node,
    pub handles: Handles,
    pub account: Account,
    /// The content calls that are under way.
    pub calls: AtomicUsize,
    disk: Arc<Allowance>,
    folder: Node,
    record: File,
}

impl Volume {
    /// Fills an empty folder.
    pub fn prepare(folder: &Node, limit: u64) -> Result<()> {
        let mut record = folder.own_file(RECORD, OFlags::CREATE)?;
        record.write_all(&serde_json::to_vec(&Record { created_at: now_ms(), key: random() })?)?;
        folder.own_file(NAMES, OFlags::CREATE)?;
        for name in [FILES, DRAFTS, HANDLES] {
            fs::mkdirat(folder, name, Mode::RWXU)?;
        }
        let root = folder.child(Name::new(FILES)?)?;
        root.set_owner(Some(DEFAULT_OWNER), Some(DEFAULT_OWNER), &Caller::ROOT)?;
        root.set_mode(0o777, &Caller::ROOT)?;
        Balance::create(folder, limit)?;
        record.sync_all()?;
        root.sync()?;
        folder.sync()
    }

    pub fn open(id: Uuid, folder: Node, disk: Arc<Allowance>) -> Result<Self> {
        let record = folder.own_file(RECORD, OFlags::empty())?;
        let Record { created_at, key } = Record::parse(&record)?;
        let child = |name: &str| folder.child(Name::new(name)?);
        let root = child(FILES)?;
        Ok(Self {
            id,
            created_at,
            drafts: child(DRAFTS)?,
            handles: Handles::new(id, &key, &root, child(HANDLES)?)?,
            account: Account::new(Node::by_handle(&folder.handle()?)?),
            disk,
            calls: AtomicUsize::new(0),
            root,
            folder,
            record,
        })
    }

    pub fn exists(&self) -> Result<bool> {
        Ok(unless_missing(node::stat(&self.record))?.is_some_and(|stat| stat.stx_size > 0))
    }

    pub fn create(&self, folder: &Node, name: Name, new: New, caller: &Caller) -> Result<Node> {
        // Also in a full volume, the answer is that it exists.
        if unless_missing(folder.stat_of(name))?.is_some() {
            return Err(Errno::EXIST.into());
        }
        self.add_name(|| {
            caller.act(|| match new {
                New::Link(target) => Ok(fs::symlinkat(target, folder, name.bytes())?),
                New::Node(kind @ FileType::Directory, mode) => {
                    Ok(fs::mkdirat(folder, name.bytes(), safe_mode(kind, mode))?)
                }
                New::Node(kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket), mode) => {
                    Ok(fs::mknodat(folder, name.bytes(), kind, safe_mode(kind, mode), 0)?)
                }
                New::Node(..) => Err(Errno::PERM.into()),
            })
        })?;
        folder.child(name)
    }

    pub fn link(&self, file: &Node, folder: &Node, name: Name, caller: &Caller) -> Result<()> {
        // Only root may link a descriptor, so the kernel cannot be the one to check.
        if caller.permissions(&folder.stat) & (WRITE | EXECUTE) != WRITE | EXECUTE {
            return Err(Errno::ACCESS.into());
        }
        let _names = self.lock_names()?;
        self.add_name(|| Ok(fs::linkat(file, "", folder, name.bytes(), AtFlags::EMPTY_PATH)?))
    }

    pub fn unlink(&self, folder: &Node, name: Name, is_folder: bool, caller: &Caller) -> Result<()> {
        let _names = self.lock_names()?;
        self.drop_name(folder, name, || caller.act(|| folder.unlink(name, is_folder)))
    }

    /// With all that is below it.
    pub fn remove(&self, folder: &Node, name: Name) -> Result<()> {
        tree::walk(folder, name, |folder, name, stat| self.unlink(folder, name, is_folder(stat), &Caller::ROOT))
    }

    pub fn rename(&self, from: (&Node, Name), to: (&Node, Name), caller: &Caller) -> Result<()> {
        let _names = self.lock_names()?;
        let moved = from.0.stat_of(from.1)?;
        let rename = || caller.act(|| Ok(fs::renameat(from.0, from.1.bytes(), to.0, to.1.bytes())?));
        // Between two names of one file, a rename does nothing.
        if unless_missing(to.0.stat_of(to.1))?.is_some_and(|replaced| replaced.stx_ino != moved.stx_ino) {
            return self.drop_name(to.0, to.1, rename);
        }
        let _change = self.account.begin(0, Settle::AtOnce)?;
        rename()
    }

    /// Moves a file that has one name, unless something is at `to`. NFS has no rename that refuses to replace.
    pub fn rename_to_new(&self, from: (&Node, Name), to: (&Node, Name)) -> Result<()> {
        let _names = self.lock_names()?;
        let _change = self.account.begin(0, Settle::AtOnce)?;
        fs::linkat(from.0, from.1.bytes(), to.0, to.1.bytes(), AtFlags::empty())?;
        from.0.unlink(from.1, false)
    }

    pub fn write(&self, file: &File, offset: u64, data: &[u8]) -> Result<Written> {
        let end = offset.checked_add(data.len() as u64).filter(|end| *end <= i64::MAX as u64).ok_or(Errno::FBIG)?;
        // Also within the file's length, since that may be a hole.
        self.disk.take(data.len() as u64)?;
        let new_length = |old: u64| if data.is_empty() { old } else { old.max(end) };
        self.resize(file, Settle::Later, new_length, || Ok(file.write_all_at(data, offset)?))
    }

    pub fn truncate(&self, node: &Node, length: u64) -> Result<()> {
        let file = node.open(OFlags::WRONLY)?;
        let _names = self.lock_names()?;
        self.resize(&file, Settle::AtOnce, |_| length, || Ok(fs::ftruncate(&file, length)?)).map(drop)
    }

    /// If the count is in doubt. That also removes the drafts of servers that have died.
    pub fn recount(&self) -> Result<()> {
        let leftovers = || self.drafts.names()?.collect::<Result<Vec<_>>>();
        self.account.recount(leftovers, |leftovers| {
            for name in leftovers {
                tree::erase(&self.drafts, Name::new(&name)?)?;
            }
            let (mut used, mut linked) = (0u64, HashSet::new());
            tree::walk(&self.folder, Name::new(FILES)?, |_, _, stat| {
                let is_first_name = is_folder(stat) || stat.stx_nlink == 1 || linked.insert(stat.stx_ino);
                used = used.saturating_add(NAME_BYTES + if is_first_name { length(stat) } else { 0 });
                Ok(())
            })?;
            // The root is free.
            Ok(used.saturating_sub(NAME_BYTES))
        })
    }

    fn lock_names(&self) -> Result<File> {
        let lock = self.folder.own_file(NAMES, OFlags::empty())?;
        lock.lock()?;
        Ok(lock)
    }

    fn add_name(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.disk.take(NAME_BYTES)?;
        let change = self.account.begin(NAME_BYTES, Settle::AtOnce)?;
        work().inspect_err(|_| change.refund(NAME_BYTES))
    }

    fn drop_name(&self, folder: &Node, name: Name, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let (stat, handle) = (folder.stat_of(name)?, folder.handle_of(name)?);
        let change = self.account.begin(0, Settle::AtOnce)?;
        work()?;
        change.refund(NAME_BYTES);
        if is_folder(&stat) || stat.stx_nlink == 1 {
            change.refund(length(&stat));
            self.handles.forget(&handle);
        }
        Ok(())
    }

    fn resize(
        &self,
        file: &File,
        settle: Settle,
        new_length: impl FnOnce(u64) -> u64,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Written> {
        let _lock = FileLock::take(file)?;
        let before = node::stat(file)?;
        let (old, new) = (before.stx_size, new_length(before.stx_size));
        let change = (new != old).then(|| self.account.begin(new.saturating_sub(old), settle)).transpose()?;
        let result = work();
        let after = node::stat(file)?;
        if let Some(change) = change {
            change.refund(old.max(new).saturating_sub(after.stx_size));
        }
        result.map(|()| Written { before, after })
    }
}

struct FileLock<'a>(&'a File);

impl<'a> FileLock<'a> {
    fn take(file: &'a File) -> Result<Self> {
        file.lock()?;
        Ok(Self(file))
    }
}

impl Drop for FileLock<'_> {
    fn drop(&mut self) {
        // Closing the file does the same.
        let _ = self.0.unlock();
    }
}
