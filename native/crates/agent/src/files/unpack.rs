//! Extracts a tar stream as Docker's COPY does: directories merge, and anything else replaces what is in its way.

use std::collections::HashSet;
use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, BufWriter, Cursor, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use serde::Deserialize;
use tar::{Archive, Entry, EntryType};
use tokio::sync::mpsc;

use super::pack::PAX_ATTRIBUTE;
use super::stage::Stage;
use super::{Owner, Place, create_directories, create_parents};
use crate::call::{Call, Reply, empty_reply};
use crate::error::{Code, Context, Result};
use crate::tasks::on_own_thread;
use crate::wire::MAX_DATA_BYTES;

/// The tar reader holds an entry's long name and attributes in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Unpack {
    at: Place,
    /// Replaces the archive's numeric owners.
    owner: Option<String>,
    /// Replaces the archive's permissions.
    mode: Option<u32>,
}

/// The host's bytes, as a blocking reader. An empty piece marks their end; a cancelled call sends none.
struct FromHost<'a> {
    pieces: mpsc::Receiver<Vec<u8>>,
    current: Cursor<Vec<u8>>,
    ended: bool,
    allowance: &'a std::cell::Cell<u64>,
}

impl Read for FromHost<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.ended && self.current.position() == self.current.get_ref().len() as u64 {
            let piece = self.pieces.blocking_recv().ok_or(io::ErrorKind::BrokenPipe)?;
            self.ended = piece.is_empty();
            self.current = Cursor::new(piece);
        }
        let length = self.current.read(buffer)?;
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("an entry's header is larger than 1 MiB"))?);
        Ok(length)
    }
}

impl Unpack {
    pub async fn run(self, call: &Call) -> Result<Reply> {
        let (sender, pieces) = mpsc::channel(1);
        let fed = async {
            while let Some(piece) = call.receive().await {
                // Padding may follow the end of the archive.
                let _ = sender.send(piece).await;
            }
            let _ = sender.send(Vec::new()).await;
            Ok(())
        };
        tokio::try_join!(on_own_thread(move || self.extract(pieces)), fed)?;
        empty_reply()
    }

    fn extract(self, pieces: mpsc::Receiver<Vec<u8>>) -> Result<()> {
        let place = self.at.locate()?;
        let owner = self.owner.map(|spec| place.accounts.resolve(&spec)).transpose()?.map(|user| (user.uid, user.gid));
        let parent_owner = owner.unwrap_or(place.owner());
        create_directories(&place.path, parent_owner)?;
        let mut target = Target { root: place.path, owner, parent_owner, mode: self.mode, links: HashSet::new() };

        let allowance = MAX_HEADER_BYTES.into();
        let mut archive =
            Archive::new(FromHost { pieces, current: Cursor::default(), ended: false, allowance: &allowance });
        let mut directory_times = Vec::new();
        for entry in archive.entries().map_err(damaged)? {
            let mut entry = entry.map_err(damaged)?;
            allowance.set(entry.size().saturating_add(MAX_HEADER_BYTES));
            directory_times.extend(target.add(&mut entry)?);
            allowance.set(MAX_HEADER_BYTES);
        }
        // Filling a directory has changed its time.
        directory_times.iter().try_for_each(|(path, time)| set_time(path, *time))
    }
}

fn damaged(error: io::Error) -> crate::error::Error {
    Code::Invalid.error(format!("the tar archive is damaged: {error}"))
}

fn set_time(path: &Path, seconds: u64) -> Result<()> {
    let time = Timespec { tv_sec: seconds.min(i64::MAX as u64) as i64, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).doing("set the time of", path)
}

struct Target {
    root: PathBuf,
    owner: Option<Owner>,
    parent_owner: Owner,
    mode: Option<u32>,
    /// Links that were there before, such as /bin, are followed. The archive's own must not lead it elsewhere.
    links: HashSet<PathBuf>,
}

impl Target {
    fn place(&self, name: &Path) -> Result<PathBuf> {
        let mut path = self.root.clone();
        for component in name.components() {
            if component == Component::ParentDir || self.links.contains(&path) {
                return Err(Code::Invalid.error(format!("the archive's '{}' leads out of its folder", name.display())));
            }
            if let Component::Normal(part) = component {
                path.push(part);
            }
        }
        Ok(path)
    }

    /// Returns a directory and the time to give it at the end.
    fn add(&mut self, entry: &mut Entry<impl Read>) -> Result<Option<(PathBuf, u64)>> {
        let kind = entry.header().entry_type();
        let path = self.place(&entry.path().map_err(damaged)?)?;
        if kind == EntryType::XGlobalHeader || (kind.is_dir() && path == self.root) {
            return Ok(None);
        }
        create_parents(&path, self.parent_owner)?;
        match fs::symlink_metadata(&path) {
            Ok(existing) if existing.is_dir() && kind.is_dir() => {}
            Ok(existing) if existing.is_dir() => {
                return Err(Code::Invalid.error(format!("cannot replace directory '{}' with a file", path.display())));
            }
            Ok(_) if kind.is_dir() && path.is_dir() && !self.links.contains(&path) => return Ok(None),
            Ok(existing) if existing.is_file() && kind.is_file() => {
                let (size, mut stage) = (entry.size(), Stage::new(&path));
                copy_exactly(entry, size, &mut stage, &path)?;
                let mut content = stage.finish(existing.nlink() == 1).doing("write", &path)?;
                fs::remove_file(&path).doing("replace", &path)?;
                write_content(&mut content, size, &path)?;
            }
            existing => {
                if existing.is_ok() {
                    fs::remove_file(&path).doing("replace", &path)?;
                    self.links.remove(&path);
                }
                self.create(entry, &path)?;
            }
        }
        if kind.is_hard_link() {
            return Ok(None);
        }
        self.set_metadata(entry, &path)?;
        let time = entry.header().mtime().unwrap_or(0);
        if kind.is_dir() { Ok(Some((path, time))) } else { set_time(&path, time).map(|()| None) }
    }

    fn create(&mut self, entry: &mut Entry<impl Read>, path: &Path) -> Result<()> {
        let link = entry.link_name().map_err(damaged)?.unwrap_or_default().into_owned();
        let (header, size) = (entry.header(), entry.size());
        let node = |kind| {
            let number = |field: io::Result<Option<u32>>| field.ok().flatten().unwrap_or(0);
            let device = rustix::fs::makedev(number(header.device_major()), number(header.device_minor()));
            rustix::fs::mknodat(CWD, path, kind, Mode::empty(), device).map_err(io::Error::from)
        };
        match header.entry_type() {
            EntryType::Directory => fs::create_dir(path),
            EntryType::Symlink => symlink(link, path),
            EntryType::Link => fs::hard_link(self.place(&link)?, path),
            EntryType::Char => node(FileType::CharacterDevice),
            EntryType::Block => node(FileType::BlockDevice),
            EntryType::Fifo => node(FileType::Fifo),
            _ => return write_content(entry, size, path),
        }
        .doing("create", path)?;
        if path.is_symlink() {
            self.links.insert(path.into());
        }
        Ok(())
    }

    /// In this order, because a change of owner clears the setuid bit and capabilities.
    fn set_metadata(&self, entry: &mut Entry<impl Read>, path: &Path) -> Result<()> {
        let header = entry.header();
        let id = |field: io::Result<u64>| field.ok().and_then(|id| id.try_into().ok()).unwrap_or(0);
        let (uid, gid) = self.owner.unwrap_or((id(header.uid()), id(header.gid())));
        lchown(path, Some(uid), Some(gid)).doing("set the owner of", path)?;
        if header.entry_type().is_symlink() {
            return Ok(());
        }
        let mode = self.mode.map_or_else(|| header.mode().map_err(damaged), Ok)?;
        fs::set_permissions(path, Permissions::from_mode(mode & 0o7777)).doing("set the mode of", path)?;
        for extension in entry.pax_extensions().map_err(damaged)?.into_iter().flatten().flatten() {
            if let Some(name) = extension.key().ok().and_then(|key| key.strip_prefix(PAX_ATTRIBUTE)) {
                match rustix::fs::lsetxattr(path, name, extension.value_bytes(), XattrFlags::empty()) {
                    // Another system's, such as com.apple.provenance.
                    Err(rustix::io::Errno::OPNOTSUPP) => {}
                    result => result.doing("set an attribute of", path)?,
                }
            }
        }
        Ok(())
    }
}

/// Leaves no stump.
fn write_content(content: &mut impl Read, size: u64, path: &Path) -> Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path).doing("create", path)?;
    copy_exactly(content, size, &file, path)
        .and_then(|()| super::confirm_written(&file).doing("write", path))
        .inspect_err(|_| drop(fs::remove_file(path)))
}

fn copy_exactly(content: &mut impl Read, size: u64, sink: impl Write, path: &Path) -> Result<()> {
    let mut sink = BufWriter::with_capacity(MAX_DATA_BYTES, sink);
    let written = io::copy(content, &mut sink).doing("write", path)?;
    sink.flush().doing("write", path)?;
    if written == size { Ok(()) } else { Err(damaged(io::ErrorKind::UnexpectedEof.into())) }
}
