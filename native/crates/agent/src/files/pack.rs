//! A tar stream of a file or a tree, with numeric owners, links and extended attributes.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tar::{Builder, EntryType, Header};
use tokio::sync::mpsc;

use super::list::Walk;
use super::{Place, entry, found};
use crate::call::{Call, Reply, empty_reply};
use crate::error::{Context, Result};
use crate::tasks::on_own_thread;
use crate::wire::MAX_DATA_BYTES;

pub const PAX_ATTRIBUTE: &str = "SCHILY.xattr.";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pack {
    at: Place,
    /// What the path itself is called in the archive. By default a directory is `.` and anything else keeps its name.
    name: Option<PathBuf>,
    /// Whether a link at the path itself is followed. Links below it never are.
    follow: bool,
    /// Just these paths within it, without their content.
    only: Option<Vec<PathBuf>>,
}

struct ToHost(mpsc::Sender<Vec<u8>>);

impl Write for ToHost {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(bytes.to_vec()).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Pack {
    pub async fn run(self, call: &Call) -> Result<Reply> {
        let (sender, mut pieces) = mpsc::channel(2);
        let packed = on_own_thread(move || self.write(BufWriter::with_capacity(MAX_DATA_BYTES, ToHost(sender))));
        let sent = async {
            while let Some(piece) = pieces.recv().await {
                call.send_data(0, &piece).await;
            }
        };
        tokio::join!(packed, sent).0?;
        empty_reply()
    }

    fn write(self, sink: impl Write) -> Result<()> {
        let given = self.at.locate()?.path;
        let root = if self.follow { found(fs::canonicalize(&given), &given)? } else { given.clone() };
        let is_directory = found(fs::symlink_metadata(&root), &root)?.is_dir();
        let own_name = given.file_name().filter(|_| !is_directory).map_or(".".into(), PathBuf::from);
        let root_name = self.name.unwrap_or(own_name);

        let mut packer = Packer { archive: Builder::new(sink), first_names: HashMap::new() };
        let mut only = self.only.map(|names| names.into_iter().map(|name| root.join(name)));
        let mut walk = Walk::default();
        let mut next = only.as_mut().map_or_else(|| Some(root.clone()), Iterator::next);
        while let Some(path) = next {
            let mut name = root_name.clone();
            name.extend(path.strip_prefix(&root).unwrap_or(&path));
            let metadata = found(fs::symlink_metadata(&path), &path)?;
            packer.add(&path, &name, &metadata).doing("pack", &path)?;
            if only.is_none() && metadata.is_dir() && !is_kernel_view(&path) {
                walk.enter(&path).doing("list", &path)?;
            }
            next = only.as_mut().map_or_else(|| walk.next_path(), Iterator::next);
        }
        Ok(packer.archive.into_inner()?.flush()?)
    }
}

/// These are empty directories in an image.
fn is_kernel_view(path: &Path) -> bool {
    ["/proc", "/sys", "/dev"].iter().any(|view| path == Path::new(view))
}

struct Packer<W: Write> {
    archive: Builder<W>,
    /// The name under which each file with several links was packed, by device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
}

impl<W: Write> Packer<W> {
    fn add(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> io::Result<()> {
        let kind = metadata.file_type();
        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        header.set_mode(metadata.mode() & 0o7777);
        header.set_mtime(metadata.mtime().max(0) as u64);
        header.set_size(0);
        if kind.is_socket() {
            return Ok(());
        }
        if kind.is_symlink() {
            return self.archive.append_link(&mut header, name, fs::read_link(path)?);
        }
        if kind.is_file() && metadata.nlink() > 1 {
            let first = self.first_names.entry((metadata.dev(), metadata.ino())).or_insert_with(|| name.into());
            if first != name {
                header.set_entry_type(EntryType::Link);
                return self.archive.append_link(&mut header, name, first);
            }
        }
        let attributes: Vec<_> = entry::attributes(path, "")
            .into_iter()
            .map(|(key, value)| (format!("{PAX_ATTRIBUTE}{key}"), value))
            .collect();
        if !attributes.is_empty() {
            self.archive.append_pax_extensions(attributes.iter().map(|(key, value)| (key.as_str(), &value[..])))?;
        }
        if !kind.is_file() {
            header.set_device_major(rustix::fs::major(metadata.rdev()))?;
            header.set_device_minor(rustix::fs::minor(metadata.rdev()))?;
            return self.archive.append_data(&mut header, name, io::empty());
        }
        header.set_size(metadata.len());
        let mut content = File::open(path)?.take(metadata.len());
        self.archive.append_data(&mut header, name, &mut content)?;
        if content.limit() > 0 { Err(io::Error::other("it shrank while it was read")) } else { Ok(()) }
    }
}
