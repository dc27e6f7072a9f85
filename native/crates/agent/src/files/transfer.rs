//! The content of one file, streamed. A small file takes a single trip to the disk threads.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Read as _, Seek, SeekFrom, Write as _};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::XattrFlags;
use serde::Deserialize;
use serde_json::json;

use super::{Located, Place, create_parents, entry, found};
use crate::call::{Call, Reply, empty_reply, reply};
use crate::error::{Code, Context, Result};
use crate::tasks::blocking;
use crate::wire::WINDOW;

const PIECE_BYTES: u64 = WINDOW / 2;

/// A pipe or a device could block a thread for ever, or never end.
fn expect_regular(metadata: &fs::Metadata, path: &Path) -> Result<()> {
    let problem = if metadata.is_dir() { "is a directory" } else { "is not a regular file" };
    if metadata.is_file() { Ok(()) } else { Err(Code::Invalid.error(format!("path '{}' {problem}", path.display()))) }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Read {
    at: Place,
    #[serde(default)]
    offset: u64,
    length: Option<u64>,
}

fn read_piece(file: &mut io::Take<File>) -> io::Result<Vec<u8>> {
    let mut piece = Vec::with_capacity(PIECE_BYTES as usize);
    file.take(PIECE_BYTES).read_to_end(&mut piece)?;
    Ok(piece)
}

impl Read {
    pub async fn run(self, call: &Call) -> Result<Reply> {
        let (mut file, mut piece, header) = blocking(move || {
            let path = self.at.locate()?.path;
            let metadata = found(fs::metadata(&path), &path)?;
            expect_regular(&metadata, &path)?;
            let mut file = found(OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(&path), &path)?;
            if self.offset > 0 {
                file.seek(SeekFrom::Start(self.offset)).doing("read", &path)?;
            }
            let mut file = file.take(self.length.unwrap_or(u64::MAX));
            let piece = read_piece(&mut file).doing("read", &path)?;

            // Files under /proc and /sys misstate their size. Others are sent as long as they are now, if they grow.
            let (read, stated) = (piece.len() as u64, metadata.len().saturating_sub(self.offset));
            let length = match read < PIECE_BYTES {
                true => Some(read),
                false => (stated >= read).then(|| stated.min(self.length.unwrap_or(u64::MAX))),
            };
            if let Some(length) = length {
                file.set_limit(length - read);
            }
            Ok((file, piece, json!({ "length": length, "modifiedMs": metadata.mtime().saturating_mul(1000) })))
        })
        .await?;
        call.send_message(&header).await?;
        loop {
            call.send_data(0, &piece).await;
            if piece.is_empty() || file.limit() == 0 {
                return empty_reply();
            }
            (piece, file) = blocking(move || Ok((read_piece(&mut file)?, file))).await?;
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Write {
    at: Place,
    mode: Option<u32>,
    #[serde(default)]
    attributes: BTreeMap<String, String>,
}

/// Written in place, so that links, watchers and open descriptors see the change.
struct Upload {
    place: Located,
    file: File,
    is_new: bool,
}

enum Progress {
    Partial(Box<Upload>),
    Complete(Reply),
}

impl Write {
    pub async fn run(self, call: &Call) -> Result<Reply> {
        // Nothing is truncated until the first of the new content is here.
        let (bytes, is_last) = (call.receive().await.unwrap_or_default(), call.has_received_all());
        let mut progress = blocking(move || self.open()?.append(&bytes, is_last)).await?;
        loop {
            let upload = match progress {
                Progress::Partial(upload) => upload,
                Progress::Complete(reply) => return Ok(reply),
            };
            let (bytes, is_last) = (call.receive().await.unwrap_or_default(), call.has_received_all());
            progress = blocking(move || upload.append(&bytes, is_last)).await?;
        }
    }

    fn open(self) -> Result<Box<Upload>> {
        let place = self.at.locate()?;
        let path = &place.path;
        let existing = fs::metadata(path).ok();
        match &existing {
            Some(metadata) => expect_regular(metadata, path)?,
            None => create_parents(path, place.owner())?,
        }
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(true).custom_flags(libc::O_NONBLOCK);
        let file = options.open(path).doing("write", path)?;
        if existing.is_none() {
            fchown(&file, Some(place.user.uid), Some(place.user.gid)).doing("set the owner of", path)?;
        }
        if let Some(mode) = self.mode {
            file.set_permissions(Permissions::from_mode(mode)).doing("set the mode of", path)?;
        }
        if let Some(prefix) = &place.attribute_prefix {
            for (name, _) in existing.iter().flat_map(|_| entry::attributes(path, prefix)) {
                rustix::fs::fremovexattr(&file, name).doing("replace the metadata of", path)?;
            }
            for (name, value) in &self.attributes {
                rustix::fs::fsetxattr(&file, format!("{prefix}{name}"), value.as_bytes(), XattrFlags::empty())
                    .doing("store the metadata of", path)?;
            }
        }
        Ok(Box::new(Upload { place, file, is_new: existing.is_none() }))
    }
}

impl Upload {
    fn append(mut self: Box<Self>, bytes: &[u8], is_last: bool) -> Result<Progress> {
        let path = &self.place.path;
        if let Err(error) = self.file.write_all(bytes).doing("write", path) {
            // The stump of a file that did not fit would keep the disk full.
            if self.is_new {
                let _ = fs::remove_file(path);
            }
            return Err(error);
        }
        if !is_last {
            return Ok(Progress::Partial(self));
        }
        // Closed first: a program that is open for writing cannot be run.
        drop(self.file);
        Ok(Progress::Complete(reply(&json!({ "path": path.to_string_lossy() }))?))
    }
}
