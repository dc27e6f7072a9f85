//! Walks both trees, and lists what the layer must hold.

use super::Request;
use super::file::{File, damaged};
use super::own::{Author, OwnFiles};
use crate::ext4::{FileSystem, FileType, Ino, ROOT};
use crate::failure::{Failure, Result};
use std::collections::{BTreeMap, HashMap, HashSet};

pub const WHITEOUT_PREFIX: &[u8] = b".wh.";
/// A whiteout of this name hides all that its folder had.
const OPAQUE: &[u8] = b".wh..opq";
/// No runtime can unpack a longer path.
const MAX_PATH_BYTES: usize = 4095;
const MAX_EXAMPLES: usize = 3;

pub enum Content {
    Whiteout,
    Changed(Ino),
    /// A folder that is needed if something in it is, or a hard link that is if another name of its file is.
    Unchanged(Ino),
    /// The image's own file.
    Restored(Ino),
    Rewritten(Ino, Box<[u8]>),
}

/// A folder comes before what it holds, and whiteouts come before their siblings.
pub struct Item {
    pub depth: usize,
    pub name: Box<[u8]>,
    pub content: Content,
}

/// What a layer has no form for.
#[derive(Default)]
pub struct LeftOut {
    pub count: u64,
    pub examples: Vec<String>,
}

/// What the exported image has at a path.
#[derive(Clone, Copy, PartialEq)]
enum Found {
    Something,
    /// The image's file in place of aenv's.
    Restored,
    /// Nothing in place of aenv's.
    Removed,
}

struct Planner<'a> {
    disk: &'a FileSystem,
    image: Option<&'a FileSystem>,
    request: &'a Request,
    own: OwnFiles<'a>,
    path: Vec<u8>,
    items: Vec<Item>,
    left_out: LeftOut,
    folders: HashSet<Ino>,
    /// A link cannot lead to a lower layer, so all the names of these are written.
    relinked: HashSet<Ino>,
    /// For unchanged files with several names: which inode of the image each was, and the reverse.
    was: HashMap<Ino, Ino>,
    became: HashMap<Ino, Ino>,
}

pub fn plan(disk: &FileSystem, image: Option<&FileSystem>, request: &Request) -> Result<(Vec<Item>, LeftOut)> {
    let own = OwnFiles::new(disk, request, image.is_some());
    let (path, items, left_out, folders, relinked, was, became) = Default::default();
    let mut planner = Planner { disk, image, request, own, path, items, left_out, folders, relinked, was, became };
    let old = image.map(|fs| File::open(fs, ROOT)).transpose()?;
    planner.visit_children(0, old.as_ref(), &File::open(disk, ROOT)?).map_err(|failure| failure.at(&planner.path))?;

    let Planner { mut items, relinked, left_out, .. } = planner;
    let mut next_depth = 0;
    items.reverse();
    items.retain(|Item { depth, content, .. }| {
        let is_needed = !matches!(content, Content::Unchanged(ino) if next_depth <= *depth && !relinked.contains(ino));
        if is_needed {
            next_depth = *depth;
        }
        is_needed
    });
    items.reverse();
    Ok((items, left_out))
}

/// overlayfs takes the device 0:0 for a whiteout.
fn fits_in_layer(name: &[u8], file: &File) -> bool {
    let is_whiteout = file.file_type == FileType::CharDevice && file.inode.device() == (0, 0);
    !name.starts_with(WHITEOUT_PREFIX) && !is_whiteout && file.file_type != FileType::Socket
}

impl Planner<'_> {
    fn push(&mut self, depth: usize, name: &[u8], content: Content) -> Result<()> {
        if self.items.len() as u64 >= self.request.max_entries {
            return Err(crate::tree::too_many_entries(self.request.max_entries));
        }
        self.items.push(Item { depth, name: name.into(), content });
        Ok(())
    }

    fn enter(&mut self, name: &[u8]) -> Result<()> {
        if !self.path.is_empty() {
            self.path.push(b'/');
        }
        self.path.extend(name);
        if self.path.len() > MAX_PATH_BYTES {
            return Err(Failure::invalid("a path is longer than 4,095 bytes"));
        }
        Ok(())
    }

    fn visit_children(&mut self, depth: usize, old: Option<&File>, new: &File) -> Result<Vec<Found>> {
        // A folder with two names could make the walk endless.
        if !self.folders.insert(new.ino) {
            return Err(damaged());
        }
        let length = self.path.len();
        let mut children = BTreeMap::new();
        for (name, ino) in new.children()? {
            self.enter(&name)?;
            if fits_in_layer(&name, &File::open(self.disk, ino)?) {
                children.insert(name, ino);
            } else {
                self.leave_out();
            }
            self.path.truncate(length);
        }
        let mut before = BTreeMap::from_iter(old.map(File::children).transpose()?.unwrap_or_default());
        before.retain(|name, _| !name.starts_with(WHITEOUT_PREFIX));

        let gone: Vec<_> = before.keys().filter(|name| !self.request.whole && !children.contains_key(*name)).collect();
        // overlayfs ignores an opaque root.
        if depth > 0 && gone.len() > 1 && gone.len() == before.len() {
            self.push(depth, OPAQUE, Content::Whiteout)?;
        } else {
            gone.into_iter().try_for_each(|name| self.push(depth, name, Content::Whiteout))?;
        }

        let mut found = Vec::new();
        for (name, ino) in children {
            self.enter(&name)?;
            let old = self.image.zip(before.get(&name)).map(|(fs, ino)| File::open(fs, *ino)).transpose()?;
            let new = File::open(self.disk, ino)?;
            let visit = if new.is_folder() { Self::visit_folder } else { Self::visit_file };
            found.push(visit(self, depth, &name, old.as_ref(), &new)?);
            self.path.truncate(length);
        }
        Ok(found)
    }

    fn leave_out(&mut self) {
        self.left_out.count += 1;
        if self.left_out.examples.len() < MAX_EXAMPLES {
            self.left_out.examples.push(format!("/{}", String::from_utf8_lossy(&self.path)));
        }
    }

    fn visit_folder(&mut self, depth: usize, name: &[u8], old: Option<&File>, new: &File) -> Result<Found> {
        let at = self.items.len();
        self.push(depth, name, Content::Changed(new.ino))?;
        let found = self.visit_children(depth + 1, old, new)?;
        let holds_ours = found.iter().any(|it| *it != Found::Something);
        match old {
            None if found.iter().all(|it| *it == Found::Removed) && self.own.has_made(&self.path, holds_ours) => {
                self.items.truncate(at);
                return Ok(Found::Removed);
            }
            // aenv's own files have changed its time.
            Some(old) if !self.request.whole && new.has_access_of(old)? && (holds_ours || new.has_time_of(old)) => {
                self.items[at].content = Content::Unchanged(new.ino);
                if self.items.len() == at + 1 {
                    self.items.pop();
                }
            }
            _ => {}
        }
        Ok(Found::Something)
    }

    fn visit_file(&mut self, depth: usize, name: &[u8], old: Option<&File>, new: &File) -> Result<Found> {
        if let Some(old) = old
            && !self.request.whole
            && new.equals(old, &self.request.written)?
        {
            if old.inode.links > 1 || new.inode.links > 1 {
                self.push(depth, name, Content::Unchanged(new.ino))?;
                let has_joined = *self.was.entry(new.ino).or_insert(old.ino) != old.ino;
                let has_split = *self.became.entry(old.ino).or_insert(new.ino) != new.ino;
                if has_joined || has_split {
                    self.relinked.insert(new.ino);
                }
            }
            return Ok(Found::Something);
        }
        let content = match (self.own.author_of(&self.path, old, new)?, old) {
            (Author::Aenv, None) => return Ok(Found::Removed),
            (Author::Aenv, Some(old)) if !old.is_folder() && fits_in_layer(name, old) => {
                if self.request.whole {
                    self.push(depth, name, Content::Restored(old.ino))?;
                }
                return Ok(Found::Restored);
            }
            (Author::Both(bytes), _) => Content::Rewritten(new.ino, bytes.into()),
            _ => {
                if new.inode.links > 1 {
                    self.relinked.insert(new.ino);
                }
                Content::Changed(new.ino)
            }
        };
        self.push(depth, name, content)?;
        Ok(Found::Something)
    }
}
