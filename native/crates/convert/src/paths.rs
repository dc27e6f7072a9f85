//! Finds the directory that an entry's path means, with the image's root as `/`.

use crate::ext4::{Attributes, FileType, Ino, ROOT, Time};
use crate::failure::{Failure, Result};
use crate::tree::{Node, Tree};
use std::borrow::Cow;

/// Linux's own limit for one look-up.
const MAX_SYMLINKS: usize = 40;

/// The names in a path, with `.` and `..` worked out before any link is followed, as Docker does.
pub fn split(path: &[u8]) -> Result<Vec<&[u8]>> {
    let mut names = Vec::new();
    for name in path.split(|byte| *byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." if names.pop().is_none() => return Err(Failure::invalid("a path leads out of the image")),
            b".." => {}
            _ => names.push(name),
        }
    }
    Ok(names)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Changes nothing.
    Find,
    /// The directories on the way become part of this layer, and missing ones are made with this time.
    Place(Time),
}

/// Nothing if a name on the way is not a directory and cannot become one.
pub fn resolve(tree: &mut Tree, names: &[&[u8]], purpose: Purpose) -> Result<Option<Ino>> {
    let mut remaining: Vec<Cow<[u8]>> = names.iter().rev().map(|name| Cow::Borrowed(*name)).collect();
    let (mut current, mut symlinks) = (ROOT, 0);
    while let Some(name) = remaining.pop() {
        match &*name {
            b"" | b"." => continue,
            b".." => {
                current = tree.parent(current)?;
                continue;
            }
            _ => {}
        }
        match (tree.child(current, &name)?, purpose) {
            (Some(node @ Node { file_type: FileType::Directory, .. }), _) => {
                node.in_layer |= purpose != Purpose::Find;
                let ino = node.ino;
                tree.load(ino, current)?;
                current = ino;
            }
            (Some(&mut Node { file_type: FileType::Symlink, ino, .. }), _) => {
                symlinks += 1;
                if symlinks > MAX_SYMLINKS {
                    return Err(Failure::invalid("a path has a loop of symbolic links"));
                }
                let target = tree.fs.read_symlink(ino)?;
                if target.starts_with(b"/") {
                    current = ROOT;
                }
                remaining.extend(target.rsplit(|byte| *byte == b'/').map(|name| Cow::Owned(name.to_vec())));
            }
            // As in an overlay, a directory that this layer implies covers a file from a lower one.
            (None | Some(Node { in_layer: false, .. }), Purpose::Place(modified)) => {
                let attributes = Attributes { permissions: 0o755, uid: 0, gid: 0, modified };
                current = tree.create(current, &name, FileType::Directory, &attributes)?;
            }
            _ => return Ok(None),
        }
    }
    Ok(Some(current))
}
