//! The inotify watches on one tree, and the events that have come from them.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use serde::Serialize;

use super::Watch;
use crate::error::{Code, Context, Error, Result};
use crate::files::{Describer, Entry, Walk};

const MAX_EVENTS: usize = 16_384;
/// NFS, SMB, CIFS, SMB2 and FUSE, where changes made elsewhere cause no event.
const NETWORK_FILE_SYSTEMS: [i64; 5] = [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x6573_5546];

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
enum Change {
    Create,
    Write,
    Remove,
    Rename,
    Chmod,
}

/// The new name of a renamed file is a creation.
const CHANGES: [(ReadFlags, Change); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), Change::Create),
    (ReadFlags::MODIFY, Change::Write),
    (ReadFlags::DELETE.union(ReadFlags::DELETE_SELF), Change::Remove),
    (ReadFlags::MOVED_FROM.union(ReadFlags::MOVE_SELF), Change::Rename),
    (ReadFlags::ATTRIB, Change::Chmod),
];

#[derive(Serialize)]
pub struct Event {
    change: Change,
    /// Relative to the watched directory, which is itself `.`.
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<Box<Entry>>,
}

pub struct Tree {
    pub inotify: Arc<OwnedFd>,
    root: PathBuf,
    recursive: bool,
    describer: Option<Describer>,
    directories: HashMap<i32, PathBuf>,
    events: Vec<Event>,
    /// Once a change has been missed, the watch is over.
    failure: Option<Error>,
}

fn overflow() -> Error {
    Code::Exhausted.error(format!("more than {MAX_EVENTS} changes went unread; watch the directory again"))
}

impl Tree {
    pub fn new(request: Watch) -> Result<Self> {
        let place = request.at.locate()?;
        place.expect_directory()?;
        if !request.allow_network_mounts && NETWORK_FILE_SYSTEMS.contains(&rustix::fs::statfs(&place.path)?.f_type) {
            let path = place.path.display();
            return Err(Code::Invalid.error(format!("'{path}' is on a network mount; allow those to watch it")));
        }
        let mut tree = Self {
            inotify: Arc::new(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).doing("watch", &place.path)?),
            root: place.path.clone(),
            recursive: request.recursive,
            describer: request.include_entry.then(|| place.describer()),
            directories: HashMap::new(),
            events: Vec::new(),
            failure: None,
        };
        tree.watch_below(&place.path, false)?;
        Ok(tree)
    }

    /// A new directory may have been filled before its watch was in place, so its contents are announced.
    fn watch_below(&mut self, directory: &Path, announce: bool) -> Result<()> {
        let mut walk = Walk::default();
        self.watch(directory, &mut walk)?;
        while let Some(path) = walk.next_path() {
            if announce {
                self.record(Change::Create, &path)?;
            }
            if path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                self.watch(&path, &mut walk)?;
            }
        }
        Ok(())
    }

    fn watch(&mut self, directory: &Path, walk: &mut Walk) -> Result<()> {
        let mut flags = WatchFlags::CREATE | WatchFlags::MODIFY | WatchFlags::DELETE | WatchFlags::ATTRIB;
        flags |= WatchFlags::MOVE | WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK;
        let is_root = directory == self.root;
        flags |= if is_root { WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF } else { WatchFlags::DONT_FOLLOW };
        match inotify::add_watch(&self.inotify, directory, flags) {
            Err(Errno::NOENT | Errno::NOTDIR) if !is_root => return Ok(()),
            Err(Errno::NOSPC) => return Err(Code::Exhausted.error("too many directories are being watched")),
            result => self.directories.insert(result.doing("watch", directory)?, directory.into()),
        };
        if self.recursive {
            let _ = walk.enter(directory);
        }
        Ok(())
    }

    fn record(&mut self, change: Change, path: &Path) -> Result<()> {
        if self.events.len() >= MAX_EVENTS {
            return Err(overflow());
        }
        let name = path.strip_prefix(&self.root).unwrap_or(path).to_string_lossy();
        let describer = self.describer.as_ref().filter(|_| !matches!(change, Change::Remove | Change::Rename));
        let entry = describer.and_then(|describer| describer.describe(path).ok()).map(Box::new);
        self.events.push(Event { change, name: if name.is_empty() { ".".into() } else { name.into() }, entry });
        Ok(())
    }

    fn handle(&mut self, watch: i32, flags: ReadFlags, name: Option<&OsStr>) -> Result<()> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(overflow());
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.directories.remove(&watch);
        }
        let path = match (self.directories.get(&watch), name) {
            (Some(directory), Some(name)) => directory.join(name),
            (Some(directory), None) if *directory == self.root => directory.clone(),
            // What happens to any other directory is also reported by its parent.
            _ => return Ok(()),
        };
        let Some(&(_, change)) = CHANGES.iter().find(|(wanted, _)| flags.intersects(*wanted)) else { return Ok(()) };
        self.record(change, &path)?;
        if self.recursive && flags.contains(ReadFlags::ISDIR) {
            match change {
                Change::Create => self.watch_below(&path, flags.contains(ReadFlags::CREATE))?,
                Change::Rename => self.directories.retain(|watch, directory| {
                    let moved = directory.starts_with(&path);
                    if moved {
                        let _ = inotify::remove_watch(&self.inotify, *watch);
                    }
                    !moved
                }),
                _ => {}
            }
        }
        Ok(())
    }

    /// Reads the changes that the kernel holds now.
    pub fn collect(&mut self) -> Result<()> {
        let (inotify, mut buffer) = (self.inotify.clone(), [MaybeUninit::uninit(); 16 << 10]);
        let mut reader = inotify::Reader::new(&*inotify, &mut buffer);
        let enough = self.events.len() + MAX_EVENTS / 2;
        while self.failure.is_none()
            && (self.events.len() < enough || !reader.is_buffer_empty())
            && let Ok(event) = reader.next()
        {
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            self.failure = self.handle(event.wd(), event.events(), name).err();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub fn take_events(&mut self) -> Result<Vec<Event>> {
        self.collect()?;
        Ok(std::mem::take(&mut self.events))
    }
}
