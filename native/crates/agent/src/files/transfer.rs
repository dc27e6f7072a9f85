//! The content of one file, streamed. A small file takes a single trip to the disk threads.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, BufRead as _, Read as _, Seek, SeekFrom, Write as _};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::XattrFlags;
use serde::Deserialize;
use serde_json::json;

use super::stage::{Stage, unnamed_file};
use super::{Located, Place, confirm_written, create_parents, entry, found};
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

/// The file is written in place, so that links, watchers and open descriptors see the change.
struct Upload {
    place: Located,
    mode: Option<u32>,
    attributes: BTreeMap<String, String>,
}

enum Sink {
    /// There is nothing to lose, so the content goes straight to the file.
    Direct(Unfinished),
    Staged(Stage),
}

/// Takes back what has been written, unless it is kept. A stump would pass for the file, or keep the disk full.
struct Unfinished {
    file: File,
    /// With links resolved.
    created: Option<PathBuf>,
    keep: bool,
    /// Its length then says nothing: a volume may have taken any part of what was written.
    has_failed: bool,
}

impl Unfinished {
    fn append(&mut self, bytes: &[u8], is_last: bool) -> io::Result<()> {
        let written =
            self.file.write_all(bytes).and_then(|()| if is_last { confirm_written(&self.file) } else { Ok(()) });
        (self.keep, self.has_failed) = (is_last && written.is_ok(), written.is_err());
        written
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        let (false, Ok(ours), Ok(written)) = (self.keep, self.file.metadata(), self.file.stream_position()) else {
            return;
        };
        // A retry may have written or replaced the file meanwhile.
        let is_ours = |path| fs::metadata(path).is_ok_and(|now| (now.dev(), now.ino()) == (ours.dev(), ours.ino()));
        match &self.created {
            _ if ours.len() != written && !self.has_failed => {}
            Some(path) if is_ours(path) => drop(fs::remove_file(path)),
            None if written > 0 => drop(self.file.set_len(0)),
            _ => {}
        }
    }
}

/// An upload that waits for the host. If its call is cancelled, the clean-up must not wait for a frozen disk on the
/// thread that would thaw it.
struct Waiting(Option<Box<(Upload, Sink)>>);

impl Drop for Waiting {
    fn drop(&mut self) {
        if let Some(upload) = self.0.take() {
            tokio::task::spawn_blocking(move || drop(upload));
        }
    }
}

enum Progress {
    Partial(Waiting),
    Complete(Reply),
}

impl Write {
    pub async fn run(self, call: &Call) -> Result<Reply> {
        let (bytes, is_last) = (call.receive().await.unwrap_or_default(), call.has_received_all());
        let mut progress = blocking(move || {
            let upload = Upload { place: self.at.locate()?, mode: self.mode, attributes: self.attributes };
            let sink = upload.begin()?;
            upload.append(sink, &bytes, is_last)
        })
        .await?;
        loop {
            let mut waiting = match progress {
                Progress::Partial(waiting) => waiting,
                Progress::Complete(reply) => return Ok(reply),
            };
            let (bytes, is_last) = (call.receive().await.unwrap_or_default(), call.has_received_all());
            progress = blocking(move || {
                let (upload, sink) = *waiting.0.take().ok_or_else(|| Code::Failed.error("the upload is over"))?;
                upload.append(sink, &bytes, is_last)
            })
            .await?;
        }
    }
}

impl Upload {
    fn begin(&self) -> Result<Sink> {
        let path = &self.place.path;
        let existing = self.existing()?;
        let changes_metadata =
            || self.mode.is_some() || !self.attributes.is_empty() || !self.old_attributes().is_empty();
        if existing.as_ref().is_some_and(|old| old.len() > 0 || changes_metadata()) {
            // Metadata that the file system refuses must fail before the old content has gone.
            if !self.attributes.is_empty()
                && let Ok(trial) = unnamed_file(path)
            {
                self.store_attributes(&trial)?;
            }
            return Ok(Sink::Staged(Stage::new(path)));
        }
        let file = self.open(existing.is_none())?;
        let created = if existing.is_none() { path.canonicalize().ok() } else { None };
        let unfinished = Unfinished { file, created, keep: false, has_failed: false };
        self.set_metadata(&unfinished.file, existing.is_none())?;
        Ok(Sink::Direct(unfinished))
    }

    fn append(self, mut sink: Sink, bytes: &[u8], is_last: bool) -> Result<Progress> {
        let path = &self.place.path;
        match &mut sink {
            Sink::Direct(unfinished) => unfinished.append(bytes, is_last),
            Sink::Staged(stage) => stage.write_all(bytes),
        }
        .doing("write", path)?;
        if !is_last {
            return Ok(Progress::Partial(Waiting(Some(Box::new((self, sink))))));
        }
        // Either way the file is closed before the answer: a program that is open for writing cannot be run.
        match sink {
            Sink::Direct(unfinished) => drop(unfinished),
            Sink::Staged(stage) => self.replace_with(stage)?,
        }
        Ok(Progress::Complete(reply(&json!({ "path": path.to_string_lossy() }))?))
    }

    fn replace_with(&self, stage: Stage) -> Result<()> {
        let path = &self.place.path;
        let existing = self.existing()?;
        let mut content = stage.finish(true).doing("write", path)?;
        let mut file = self.open(existing.is_none())?;
        self.set_metadata(&file, existing.is_none())?;
        // In large pieces, because a file under /sys takes its value from a single write.
        while let piece @ [_, ..] = content.fill_buf().doing("write", path)? {
            let length = piece.len();
            file.write_all(piece).doing("write", path)?;
            content.consume(length);
        }
        confirm_written(&file).doing("write", path)
    }

    fn existing(&self) -> Result<Option<fs::Metadata>> {
        let path = &self.place.path;
        fs::metadata(path).ok().map(|metadata| expect_regular(&metadata, path).map(|()| metadata)).transpose()
    }

    fn open(&self, is_new: bool) -> Result<File> {
        let path = &self.place.path;
        if is_new {
            create_parents(path, self.place.owner())?;
        }
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(true).custom_flags(libc::O_NONBLOCK);
        options.open(path).doing("write", path)
    }

    fn set_metadata(&self, file: &File, is_new: bool) -> Result<()> {
        let Located { path, user, .. } = &self.place;
        if is_new {
            fchown(file, Some(user.uid), Some(user.gid)).doing("set the owner of", path)?;
        }
        if let Some(mode) = self.mode {
            file.set_permissions(Permissions::from_mode(mode)).doing("set the mode of", path)?;
        }
        for (name, _) in if is_new { Vec::new() } else { self.old_attributes() } {
            rustix::fs::fremovexattr(file, name).doing("replace the metadata of", path)?;
        }
        self.store_attributes(file)
    }

    fn old_attributes(&self) -> Vec<(String, Vec<u8>)> {
        let Located { path, attribute_prefix, .. } = &self.place;
        attribute_prefix.as_ref().map_or_else(Vec::new, |prefix| entry::attributes(path, prefix))
    }

    fn store_attributes(&self, file: &File) -> Result<()> {
        let Some(prefix) = &self.place.attribute_prefix else { return Ok(()) };
        self.attributes.iter().try_for_each(|(name, value)| {
            rustix::fs::fsetxattr(file, format!("{prefix}{name}"), value.as_bytes(), XattrFlags::empty())
                .doing("store the metadata of", &self.place.path)
        })
    }
}
