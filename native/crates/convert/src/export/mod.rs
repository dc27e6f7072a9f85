//! Writes a guest's disk as an OCI layer in gzip: what differs from its image's disk, or all of it. The same disks always
//! give the same bytes.

mod file;
mod own;
mod plan;

use crate::diff::Written;
use crate::ext4::{Attributes, FileSystem, FileType, Ino, Time};
use crate::failure::{Failure, Result};
use crate::input::BUFFER_BYTES;
use crate::tar::{self, Entry, Kind, Writer};
use file::{File, damaged};
use flate2::Compression;
use flate2::write::GzEncoder;
use plan::{Content, Item, WHITEOUT_PREFIX};
use serde_json::{Value, from_value, json};
use sha2::{Digest, Sha256};
use std::collections::{HashMap, HashSet};
use std::io::{self, BufWriter, Read, Write};

/// Higher levels take twice the time to save a few percent.
const GZIP_LEVEL: u32 = 3;
/// What a header and its PAX records usually take.
const HEADER_BYTES: u64 = 1536;
const PROGRESS_BYTES: u64 = 8 << 20;
const MAX_PASSWD_BYTES: u64 = 16 << 20;

/// host/exports/layer.ts describes the fields.
pub struct Request {
    whole: bool,
    written: Written,
    max_bytes: u64,
    max_entries: u64,
    seconds: u64,
    user: String,
    init: bool,
    authority: String,
    public_authorities: String,
    bundles: Vec<String>,
}

impl Request {
    pub fn read(input: impl Read) -> serde_json::Result<Self> {
        let mut fields: serde_json::Map<String, Value> = serde_json::from_reader(input)?;
        let mut take = |name| fields.remove(name).unwrap_or_default();
        Ok(Self {
            whole: from_value(take("whole"))?,
            written: Written(from_value(take("written"))?),
            max_bytes: from_value(take("maxBytes"))?,
            max_entries: from_value(take("maxEntries"))?,
            seconds: from_value(take("seconds"))?,
            user: from_value(take("user"))?,
            init: from_value(take("init"))?,
            authority: from_value(take("authority"))?,
            public_authorities: from_value(take("publicAuthorities"))?,
            bundles: from_value(take("bundles"))?,
        })
    }
}

struct Hashed<W>(W, Sha256);

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.0.write(bytes)?;
        self.1.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Calls `visit` with each item and the path of its folder, which is empty or ends in `/`.
fn for_each(items: &[Item], mut visit: impl FnMut(&[u8], &Item) -> Result<()>) -> Result<()> {
    let (mut path, mut lengths) = (Vec::new(), vec![0]);
    for item in items {
        lengths.truncate(item.depth + 1);
        path.truncate(lengths[item.depth]);
        visit(&path, item).map_err(|failure| failure.at(&[&path[..], &item.name].concat()))?;
        path.extend(item.name.iter().chain(b"/"));
        lengths.push(path.len());
    }
    Ok(())
}

/// Refuses a layer that is too large before any of it is written, and names the file to blame.
fn measure(disk: &FileSystem, items: &[Item], max_bytes: u64) -> Result<u64> {
    let (mut total, mut linked, mut largest) = (0_u64, HashSet::new(), (0, Vec::new()));
    for_each(items, |folder, item| {
        let mut size = 0;
        if let Content::Changed(ino) | Content::Unchanged(ino) = item.content {
            let file = File::open(disk, ino)?;
            size = if file.inode.links == 1 || linked.insert(ino) { file.size() } else { 0 };
        }
        total = total.saturating_add(size).saturating_add(HEADER_BYTES);
        if size >= largest.0 {
            largest = (size, [folder, &item.name].concat());
        }
        Ok(())
    })?;
    if total <= max_bytes {
        return Ok(total);
    }
    let (limit, (size, path)) = (max_bytes >> 20, largest);
    let reason = format!("its files pass the limit of {limit} MiB, holes included; the largest has {} MiB", size >> 20);
    Err(Failure::invalid(reason).at(&path))
}

fn regular(size: u64) -> Kind {
    Kind::File(tar::Content { size, regions: Vec::new() })
}

fn entry_of(mut path: Vec<u8>, file: &File) -> Result<Entry> {
    let (major, minor) = file.inode.device();
    let kind = match file.file_type {
        FileType::Regular => regular(file.size()),
        FileType::Directory => Kind::Directory,
        FileType::Symlink => Kind::Symlink(file.link_target()?),
        FileType::CharDevice => Kind::CharDevice(major, minor),
        FileType::BlockDevice => Kind::BlockDevice(major, minor),
        FileType::Fifo => Kind::Fifo,
        FileType::Socket => return Err(damaged()),
    };
    if file.is_folder() {
        path.push(b'/');
    }
    Ok(Entry { path, kind, attributes: file.inode.attributes(), xattrs: file.xattrs()? })
}

struct Packer<'a, W> {
    disk: &'a FileSystem,
    image: Option<&'a FileSystem>,
    /// For what has no time of its own.
    time: Time,
    tar: Writer<W>,
    first_names: HashMap<Ino, Vec<u8>>,
    done: u64,
    total: u64,
}

impl<W: Write> Packer<'_, W> {
    fn add(&mut self, folder: &[u8], Item { name, content, .. }: &Item) -> Result<()> {
        self.count(HEADER_BYTES);
        let path = [folder, name].concat();
        match content {
            Content::Whiteout => {
                let attributes = Attributes { permissions: 0o600, uid: 0, gid: 0, modified: self.time };
                let path = [folder, WHITEOUT_PREFIX, name].concat();
                Ok(self.tar.begin(&Entry { path, kind: regular(0), attributes, xattrs: Vec::new() })?)
            }
            Content::Rewritten(ino, bytes) => {
                let mut entry = entry_of(path, &File::open(self.disk, *ino)?)?;
                (entry.kind, entry.attributes.modified) = (regular(bytes.len() as u64), self.time);
                self.tar.begin(&entry)?;
                Ok(self.tar.write_all(bytes)?)
            }
            Content::Restored(ino) => self.add_file(path, &File::open(self.image.ok_or_else(damaged)?, *ino)?),
            Content::Changed(ino) | Content::Unchanged(ino) => {
                let file = File::open(self.disk, *ino)?;
                if let Some(first) = self.first_names.get(ino) {
                    // Runtimes apply a link's attributes to the file, and a change of owner drops its capabilities.
                    let entry = Entry { kind: Kind::HardLink(first.clone()), ..entry_of(path, &file)? };
                    return Ok(self.tar.begin(&entry)?);
                }
                if file.inode.links > 1 && !file.is_folder() {
                    self.first_names.insert(*ino, path.clone());
                }
                self.add_file(path, &file)
            }
        }
    }

    fn add_file(&mut self, path: Vec<u8>, file: &File) -> Result<()> {
        self.tar.begin(&entry_of(path, file)?)?;
        if file.file_type == FileType::Regular {
            for part in file.parts() {
                let part = part?;
                self.tar.write_all(&part)?;
                self.count(part.len() as u64);
            }
        }
        Ok(())
    }

    fn count(&mut self, bytes: u64) {
        if self.done == 0 || self.done / PROGRESS_BYTES != (self.done + bytes) / PROGRESS_BYTES {
            println!("{}", json!({ "bytes": (self.done + bytes).min(self.total), "totalBytes": self.total }));
        }
        self.done += bytes;
    }
}

/// By the agent's rules. `user` is a name or a number, and perhaps `:` and a group.
fn home_of(disk: &FileSystem, user: &str) -> Result<String> {
    let user = user.split(':').next().unwrap_or_default();
    let passwd = disk.look_up("/etc/passwd")?.map(|ino| File::open(disk, ino)?.content(MAX_PASSWD_BYTES));
    let passwd = passwd.transpose()?.flatten().unwrap_or_default();
    let passwd = String::from_utf8_lossy(&passwd);
    let mut accounts = passwd.lines().map(|line| line.trim().split(':').collect::<Vec<_>>());
    let home = match accounts.find(|fields| fields.len() > 2 && (fields[0] == user || fields[2] == user)) {
        Some(fields) => fields.get(5).copied().filter(|home| home.starts_with('/') && home.len() < 4096),
        None => ["root", "0"].contains(&user).then_some("/root"),
    };
    Ok(home.unwrap_or("/").into())
}

pub fn export(disk: &FileSystem, image: Option<&FileSystem>, request: &Request, layer: impl Write) -> Result<Value> {
    if disk.summary().needs_recovery {
        return Err(Failure::invalid("its guest did not flush its file system"));
    }
    let (items, left_out) = plan::plan(disk, image, request)?;
    let total = measure(disk, &items, request.max_bytes)?;

    let gzip = GzEncoder::new(layer, Compression::new(GZIP_LEVEL));
    let tar = Writer::new(BufWriter::with_capacity(BUFFER_BYTES, Hashed(gzip, Sha256::new())));
    let time = Time { seconds: request.seconds, nanoseconds: 0 };
    let mut packer = Packer { disk, image, time, tar, first_names: HashMap::new(), done: 0, total };
    for_each(&items, |folder, item| packer.add(folder, item))?;
    let Hashed(gzip, hash) = packer.tar.finish()?.into_inner().map_err(io::Error::from)?;
    gzip.finish()?;
    Ok(json!({
        "diffId": format!("sha256:{:x}", hash.finalize()),
        "home": home_of(disk, &request.user)?,
        "leftOut": { "count": left_out.count, "examples": left_out.examples },
    }))
}
