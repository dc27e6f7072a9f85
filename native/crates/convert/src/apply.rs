//! What each entry of an OCI layer does to the tree.

use crate::ext4::{FileType, Ino, MAX_LINKS, ROOT};
use crate::failure::{Failure, Result};
use crate::paths::{self, Purpose};
use crate::tar::{Archive, Entry, Kind};
use crate::tree::{Node, Tree, too_many_entries};
use std::io::Read;

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";
/// Layers from AUFS keep its own records under such names, and among them the targets of hard links.
const AUFS_PREFIX: &[u8] = b".wh..wh.";
const AUFS_LINK_FOLDER: &[u8] = b".wh..wh.plnk";

pub fn apply_layer(tree: &mut Tree, archive: &mut Archive<impl Read>, max_entries: u64) -> Result<()> {
    let mut entries = 0;
    while let Some(entry) = archive.next_entry()? {
        entries += 1;
        if entries > max_entries {
            return Err(too_many_entries(max_entries));
        }
        apply_entry(tree, &entry, archive.data()).map_err(|failure| failure.at(&entry.path))?;
    }
    tree.remove(ROOT, AUFS_LINK_FOLDER)
}

fn apply_entry(tree: &mut Tree, entry: &Entry, data: &mut impl Read) -> Result<()> {
    let names = paths::split(&entry.path)?;
    // Docker leaves the root's own mode and owner alone.
    let Some((&name, parents)) = names.split_last() else { return Ok(()) };
    if names[0].starts_with(AUFS_PREFIX) && ![OPAQUE_MARKER, AUFS_LINK_FOLDER].contains(&names[0]) {
        return Ok(());
    }
    // overlayfs spells a whiteout as device 0:0, so under Docker such an entry is one too.
    let is_overlay_whiteout = matches!(entry.kind, Kind::CharDevice(0, 0));
    let hidden = name.strip_prefix(WHITEOUT_PREFIX).or(is_overlay_whiteout.then_some(name));

    let parent = paths::resolve(tree, parents, Purpose::Place(entry.attributes.modified))?;
    match (parent, hidden) {
        (_, Some(b"" | b"." | b"..")) => Err(Failure::invalid("a whiteout names no file")),
        (Some(parent), Some(_)) if name == OPAQUE_MARKER => tree.hide_contents(parent),
        (Some(parent), Some(hidden)) => tree.hide(parent, hidden),
        // Some builders list the old contents of a directory that has become a file.
        (None, Some(_)) => Ok(()),
        (Some(parent), None) => place(tree, parent, name, entry, data),
        (None, None) => Err(Failure::invalid("an entry's parent is not a directory")),
    }
}

fn place(tree: &mut Tree, parent: Ino, name: &[u8], entry: &Entry, data: &mut impl Read) -> Result<()> {
    let file_type = match &entry.kind {
        Kind::HardLink(target) => return place_hard_link(tree, parent, name, target, entry),
        Kind::File(_) => FileType::Regular,
        Kind::Directory => FileType::Directory,
        Kind::Symlink(_) => FileType::Symlink,
        Kind::CharDevice(..) => FileType::CharDevice,
        Kind::BlockDevice(..) => FileType::BlockDevice,
        Kind::Fifo => FileType::Fifo,
    };
    let ino = match tree.child(parent, name)? {
        // Two directories merge, under the attributes of the upper one.
        Some(node) if node.file_type == FileType::Directory && file_type == FileType::Directory => {
            node.in_layer = true;
            let ino = node.ino;
            tree.load(ino, parent)?;
            tree.fs.clear_xattrs(ino)?;
            tree.fs.update_inode(ino, |inode| inode.set_attributes(&entry.attributes))?;
            ino
        }
        _ => tree.create(parent, name, file_type, &entry.attributes)?,
    };
    match &entry.kind {
        Kind::File(content) => tree.fs.write_file(ino, content.size, &content.regions, data)?,
        Kind::Symlink(target) => tree.fs.write_symlink(ino, target)?,
        Kind::CharDevice(major, minor) | Kind::BlockDevice(major, minor) => {
            tree.fs.update_inode(ino, |inode| inode.set_device(*major, *minor))?;
        }
        Kind::Directory | Kind::Fifo | Kind::HardLink(_) => {}
    }
    tree.fs.set_xattrs(ino, file_type, &entry.xattrs)
}

fn find(tree: &mut Tree, path: &[u8]) -> Result<Option<Node>> {
    let names = paths::split(path)?;
    let Some((name, parents)) = names.split_last() else { return Ok(None) };
    let Some(parent) = paths::resolve(tree, parents, Purpose::Find)? else { return Ok(None) };
    Ok(tree.child(parent, name)?.copied())
}

fn place_hard_link(tree: &mut Tree, parent: Ino, name: &[u8], target: &[u8], entry: &Entry) -> Result<()> {
    let Some(Node { ino, file_type, .. }) = find(tree, target)?.filter(|it| it.file_type != FileType::Directory) else {
        return Err(Failure::invalid("a hard link's target is missing or a directory"));
    };
    if tree.fs.read_inode(ino)?.links >= MAX_LINKS {
        return Err(Failure::invalid(format!("a file has more than {MAX_LINKS} hard links")));
    }
    // Counted first, because what the link replaces may hold the file's only other name.
    tree.fs.update_inode(ino, |inode| {
        inode.links += 1;
        inode.set_attributes(&entry.attributes);
    })?;
    tree.remove(parent, name)?;
    tree.link(parent, name, ino, file_type)?;
    tree.fs.set_xattrs(ino, file_type, &entry.xattrs)
}
