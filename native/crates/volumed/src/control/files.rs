//! What E2B's content routes do. Paths and links resolve as if the volume were the root of the file system.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;

use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags, StatxTimestamp};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::account::Settle;
use crate::caller::Caller;
use crate::error::{Error, Result, unless_missing};
use crate::node::{self, Name, Node, is_folder};
use crate::system::random_name;
use crate::volume::{DEFAULT_OWNER, NAME_BYTES, New, Volume};

const FILE_MODE: u32 = 0o666;
const FOLDER_MODE: u32 = 0o777;

pub const CHUNK_BYTES: usize = 256 * 1024;
const MAX_LISTING_BYTES: usize = 32 << 20;
/// Of an entry's JSON, beside its name, path and target.
const ENTRY_BYTES: usize = 200;

/// The kernel gives up on a `..` while anything is being renamed.
const RESOLVE_ATTEMPTS: usize = 64;

#[derive(Deserialize)]
pub struct Creation {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    #[serde(default)]
    force: bool,
}

impl Creation {
    fn apply(&self, node: &Node, mode: u32) -> Result<()> {
        node.set_owner(self.uid.or(Some(DEFAULT_OWNER)), self.gid.or(Some(DEFAULT_OWNER)), &Caller::ROOT)?;
        node.set_mode(mode, &Caller::ROOT)?;
        node.sync()
    }
}

/// Times are in milliseconds.
#[derive(Serialize)]
pub struct Entry {
    name: String,
    r#type: &'static str,
    path: String,
    size: u64,
    mode: u16,
    uid: u32,
    gid: u32,
    atime: i64,
    mtime: i64,
    ctime: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
}

impl Entry {
    fn new(node: &Node, path: &str) -> Result<Self> {
        let stat = &node.stat;
        let ms =
            |time: StatxTimestamp| time.tv_sec.clamp(0, u32::MAX.into()) * 1000 + i64::from(time.tv_nsec / 1_000_000);
        let target = (node.kind() == FileType::Symlink).then(|| node.target()).transpose()?;
        Ok(Self {
            name: split(path).map_or("/", |(_, name)| name).into(),
            r#type: match node.kind() {
                FileType::RegularFile => "file",
                FileType::Directory => "directory",
                FileType::Symlink => "symlink",
                _ => "unknown",
            },
            path: path.into(),
            size: stat.stx_size,
            mode: stat.stx_mode & 0o7777,
            uid: stat.stx_uid,
            gid: stat.stx_gid,
            atime: ms(stat.stx_atime),
            mtime: ms(stat.stx_mtime),
            ctime: ms(stat.stx_ctime),
            target: target.map(|target| String::from_utf8_lossy(&target).into()),
        })
    }

    fn now(mut node: Node, path: &str) -> Result<Self> {
        node.stat = node::stat(&node)?;
        Self::new(&node, path)
    }
}

/// The parent's path and the last name, which the root lacks.
fn split(path: &str) -> Option<(&str, &str)> {
    let (parent, name) = path.rsplit_once('/').filter(|(_, name)| !name.is_empty())?;
    Some((if parent.is_empty() { "/" } else { parent }, name))
}

/// For a call that makes nothing, what is below a file is missing.
fn missing_below_file(error: Error) -> Error {
    if error == Errno::NOTDIR.into() { Errno::NOENT.into() } else { error }
}

/// At most. A control character is escaped, and a byte that is not UTF-8 is replaced.
fn json_length(text: &[u8]) -> usize {
    let length_of = |byte: &u8| match byte {
        ..b' ' => 6,
        b'"' | b'\\' => 2,
        _ => 1,
    };
    text.utf8_chunks()
        .map(|chunk| chunk.valid().as_bytes().iter().map(length_of).sum::<usize>() + 3 * chunk.invalid().len())
        .sum()
}

#[derive(Default)]
struct Listing {
    entries: Vec<Entry>,
    bytes: usize,
}

impl Listing {
    fn add(&mut self, folder: &Node, path: &str, depth: u32) -> Result<()> {
        let mut names = Vec::new();
        for name in folder.names()? {
            let name = name?;
            self.grow(ENTRY_BYTES + json_length(path.as_bytes()) + 2 * json_length(&name))?;
            names.push(name);
        }
        names.sort_unstable();
        for name in names {
            let Some(node) = unless_missing(folder.child(Name::new(&name)?))? else { continue };
            let path = format!("{path}/{}", String::from_utf8_lossy(&name));
            let entry = Entry::new(&node, &path)?;
            self.grow(entry.target.as_ref().map_or(0, |target| json_length(target.as_bytes())))?;
            self.entries.push(entry);
            if depth > 1 && is_folder(&node.stat) {
                unless_missing(self.add(&node, &path, depth - 1))?;
            }
        }
        Ok(())
    }

    fn grow(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        if self.bytes > MAX_LISTING_BYTES {
            return Err(Error::Refused("holds more than fits in a listing of 32 MiB; list less of it at a time"));
        }
        Ok(())
    }
}

pub struct Files<'a> {
    pub volume: &'a Volume,
    /// Absolute and normalised.
    pub path: &'a str,
}

impl Files<'_> {
    pub fn stat(&self) -> Result<Entry> {
        Entry::new(&self.find(OFlags::NOFOLLOW)?, self.path)
    }

    pub fn change(&self, attributes: &Creation) -> Result<Entry> {
        self.check(attributes)?;
        let node = self.find(OFlags::empty())?;
        node.set_owner(attributes.uid, attributes.gid, &Caller::ROOT)?;
        if let Some(mode) = attributes.mode {
            node.set_mode(mode, &Caller::ROOT)?;
        }
        node.sync()?;
        self.stat()
    }

    pub fn remove(&self) -> Result<()> {
        let (parent, name) = split(self.path).ok_or(Error::Refused("is the volume's root, which cannot be removed"))?;
        let (parent, name) = (self.resolve(parent, OFlags::DIRECTORY).map_err(missing_below_file)?, Name::new(name)?);
        parent.stat_of(name)?;
        self.volume.remove(&parent, name)?;
        parent.sync()
    }

    pub fn list(&self, depth: u32) -> Result<Vec<Entry>> {
        let folder = self.find(OFlags::empty())?;
        if !is_folder(&folder.stat) {
            return Err(Error::Refused("is not a folder"));
        }
        let mut listing = Listing::default();
        listing.add(&folder, self.path.trim_end_matches('/'), depth)?;
        Ok(listing.entries)
    }

    pub fn make_folder(&self, creation: &Creation) -> Result<Entry> {
        self.check(creation)?;
        let made = split(self.path).ok_or(Errno::EXIST.into()).and_then(|(parent, name)| {
            let mode = creation.mode.unwrap_or(FOLDER_MODE);
            self.add_folder(&self.parent(parent, creation)?, name, creation, mode)
        });
        match made {
            Err(Error::Os(Errno::EXIST)) if creation.force => {
                Entry::new(&self.resolve(self.path, OFlags::DIRECTORY).map_err(|_| Errno::EXIST)?, self.path)
            }
            made => Entry::now(made?, self.path),
        }
    }

    pub fn read(&self) -> Result<(File, u64)> {
        let node = self.find(OFlags::empty())?;
        if !matches!(node.kind(), FileType::RegularFile | FileType::Directory) {
            return Err(Error::Refused("is not a regular file"));
        }
        Ok((node.open(OFlags::RDONLY)?, node.stat.stx_size))
    }

    /// Finds what would fail a write before its bytes are sent.
    pub fn check_write(&self, creation: &Creation) -> Result<()> {
        let (parent, _) = split(self.path).ok_or(Errno::ISDIR)?;
        self.check(creation)?;
        match unless_missing(self.resolve(self.path, OFlags::NOFOLLOW))? {
            Some(_) if !creation.force => Err(Errno::EXIST.into()),
            Some(node) if is_folder(&node.stat) => Err(Errno::ISDIR.into()),
            None if !creation.force => self.resolve(parent, OFlags::DIRECTORY).map(drop),
            _ => Ok(()),
        }
    }

    pub fn write(&self, creation: &Creation, chunks: &mut impl Read) -> Result<Entry> {
        let volume = self.volume;
        // While this lives, no host takes the draft for a leftover. It is refused if there is no room even for a name.
        let change = volume.account.begin(NAME_BYTES, Settle::AtOnce)?;
        change.refund(NAME_BYTES);
        let draft = random_name();
        let draft = Name::new(&draft)?;
        let written = self.receive(draft, creation, chunks).and_then(|entry| {
            self.publish(draft, creation)?;
            Ok(entry)
        });
        written.inspect_err(|_| {
            // It may not exist, and otherwise the next count removes it.
            let _ = volume.unlink(&volume.drafts, draft, false, &Caller::ROOT);
        })
    }

    /// So that a call that must fail makes no parents first.
    fn check(&self, creation: &Creation) -> Result<()> {
        if [creation.uid, creation.gid].contains(&Some(u32::MAX)) {
            return Err(Error::Refused("cannot have the owner or group 4294967295"));
        }
        self.path.split('/').filter(|name| !name.is_empty()).try_for_each(|name| Name::new(name).map(drop))
    }

    /// The entry is read from the draft, because another writer may replace the file as soon as it has its name.
    fn receive(&self, draft: Name, creation: &Creation, chunks: &mut impl Read) -> Result<Entry> {
        let volume = self.volume;
        let node = volume.create(&volume.drafts, draft, New::Node(FileType::RegularFile, 0o600), &Caller::ROOT)?;
        let file = node.open(OFlags::WRONLY)?;
        let (mut buffer, mut offset) = (Vec::with_capacity(CHUNK_BYTES), 0);
        let mut flush = |buffer: &mut Vec<u8>| -> Result<()> {
            volume.write(&file, offset, buffer)?;
            offset += buffer.len() as u64;
            buffer.clear();
            Ok(())
        };
        loop {
            let mut length = [0; 4];
            chunks.read_exact(&mut length)?;
            let mut left = u32::from_be_bytes(length) as usize;
            if left == 0 {
                break;
            }
            while left > 0 {
                let (start, part) = (buffer.len(), left.min(CHUNK_BYTES - buffer.len()));
                buffer.resize(start + part, 0);
                chunks.read_exact(&mut buffer[start..])?;
                left -= part;
                if buffer.len() == CHUNK_BYTES {
                    flush(&mut buffer)?;
                }
            }
        }
        flush(&mut buffer)?;
        // Through the descriptor that wrote, which is sure to be told of a failure.
        file.sync_data()?;
        creation.apply(&node, creation.mode.unwrap_or(FILE_MODE))?;
        Entry::now(node, self.path)
    }

    fn publish(&self, draft: Name, creation: &Creation) -> Result<()> {
        let volume = self.volume;
        if !volume.exists()? {
            return Err(Error::NoVolume);
        }
        self.refresh();
        let (parent, name) = split(self.path).ok_or(Errno::ISDIR)?;
        let parent = self.parent(parent, creation)?;
        let (from, to) = ((&volume.drafts, draft), (&parent, Name::new(name)?));
        if creation.force { volume.rename(from, to, &Caller::ROOT) } else { volume.rename_to_new(from, to) }?;
        parent.sync()
    }

    /// With `force`, it and its own parents are made.
    fn parent(&self, path: &str, creation: &Creation) -> Result<Node> {
        let mut missing = Vec::new();
        let mut nearest = path;
        let mut folder = loop {
            match (self.resolve(nearest, OFlags::DIRECTORY), split(nearest)) {
                (Err(Error::Os(Errno::NOENT)), Some((parent, name))) if creation.force => {
                    missing.push((nearest, name));
                    nearest = parent;
                }
                (found, _) => break found?,
            }
        };
        for (path, name) in missing.into_iter().rev() {
            folder = match self.add_folder(&folder, name, creation, FOLDER_MODE) {
                Err(Error::Os(Errno::EXIST)) => self.resolve(path, OFlags::DIRECTORY),
                made => made,
            }?;
        }
        Ok(folder)
    }

    fn add_folder(&self, parent: &Node, name: &str, creation: &Creation, mode: u32) -> Result<Node> {
        let new = New::Node(FileType::Directory, mode);
        let folder = self.volume.create(parent, Name::new(name)?, new, &Caller::ROOT)?;
        creation.apply(&folder, mode)?;
        parent.sync()?;
        Ok(folder)
    }

    fn find(&self, flags: OFlags) -> Result<Node> {
        self.resolve(self.path, flags).map_err(missing_below_file)
    }

    fn resolve(&self, path: &str, flags: OFlags) -> Result<Node> {
        Node::new(self.open(path, flags)?)
    }

    /// On NFS, this host trusts what it remembers of a folder's names until it sees that the folder has changed.
    pub fn refresh(&self) {
        for (end, _) in self.path.match_indices('/') {
            let parent = self.open(&self.path[..=end], OFlags::DIRECTORY);
            if parent.and_then(node::stat).is_err() {
                break;
            }
        }
    }

    fn open(&self, path: &str, flags: OFlags) -> Result<OwnedFd> {
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS | ResolveFlags::NO_XDEV;
        let mut attempts = (0..RESOLVE_ATTEMPTS)
            .map(|_| fs::openat2(&self.volume.root, path, OFlags::PATH | flags, Mode::empty(), within));
        Ok(attempts.find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))?)
    }
}
