//! The directories that a layer touches, kept in memory and written once at the end. Names lead only to inodes of the
//! image, so no path can reach the host.

use crate::ext4::{Attributes, DirectoryEntry, FileSystem, FileType, Ino, ROOT};
use crate::failure::{Failure, Result};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

const MAX_NAME_BYTES: usize = 255;

#[derive(Clone, Copy)]
pub struct Node {
    pub ino: Ino,
    pub file_type: FileType,
    /// Whether this layer has named it or something in it. Whiteouts hide only what it has not.
    pub in_layer: bool,
}

#[derive(Default)]
struct Directory {
    parent: Ino,
    children: BTreeMap<Box<[u8]>, Node>,
    changed: bool,
    /// Nothing from lower layers is left at any depth, so another whiteout need not look.
    only_in_layer: bool,
}

pub struct Tree {
    pub fs: FileSystem,
    directories: BTreeMap<Ino, Directory>,
    created: u64,
    max_entries: u64,
}

pub fn too_many_entries(max_entries: u64) -> Failure {
    Failure::invalid(format!("it has more than the limit of {max_entries} entries"))
}

impl Tree {
    pub fn new(fs: FileSystem, max_entries: u64) -> Result<Self> {
        let mut tree = Self { fs, directories: BTreeMap::new(), created: 0, max_entries };
        tree.load(ROOT, ROOT)?;
        Ok(tree)
    }

    /// A directory must be loaded before it is named in any other call.
    pub fn load(&mut self, ino: Ino, parent: Ino) -> Result<()> {
        if let Entry::Vacant(slot) = self.directories.entry(ino) {
            let entries = self.fs.read_directory(ino)?.into_iter();
            let children = entries.map(|(name, ino, file_type)| (name, Node { ino, file_type, in_layer: false }));
            slot.insert(Directory { parent, children: children.collect(), ..Directory::default() });
        }
        Ok(())
    }

    fn directory(&mut self, ino: Ino) -> Result<&mut Directory> {
        self.directories.get_mut(&ino).ok_or_else(|| Failure::failed("a directory is damaged"))
    }

    pub fn parent(&mut self, directory: Ino) -> Result<Ino> {
        Ok(self.directory(directory)?.parent)
    }

    pub fn child(&mut self, directory: Ino, name: &[u8]) -> Result<Option<&mut Node>> {
        Ok(self.directory(directory)?.children.get_mut(name))
    }

    /// Gives `ino` a name that is free.
    pub fn link(&mut self, directory: Ino, name: &[u8], ino: Ino, file_type: FileType) -> Result<()> {
        if name.len() > MAX_NAME_BYTES {
            return Err(Failure::invalid("a name is longer than 255 bytes"));
        }
        let directory = self.directory(directory)?;
        directory.children.insert(name.into(), Node { ino, file_type, in_layer: true });
        directory.changed = true;
        Ok(())
    }

    /// Makes an empty inode in place of whatever has the name.
    pub fn create(&mut self, parent: Ino, name: &[u8], file_type: FileType, attributes: &Attributes) -> Result<Ino> {
        // Counted here too, because one entry can imply thousands of directories.
        self.created += 1;
        if self.created > self.max_entries {
            return Err(too_many_entries(self.max_entries));
        }
        self.remove(parent, name)?;
        let ino = self.fs.create_inode(file_type, attributes)?;
        if file_type == FileType::Directory {
            self.directories
                .insert(ino, Directory { parent, changed: true, only_in_layer: true, ..Default::default() });
        }
        self.link(parent, name, ino, file_type)?;
        Ok(ino)
    }

    /// Removes a name, if it exists, and all that is under it.
    pub fn remove(&mut self, parent: Ino, name: &[u8]) -> Result<()> {
        let directory = self.directory(parent)?;
        let mut doomed = Vec::from_iter(directory.children.remove(name));
        directory.changed |= !doomed.is_empty();
        while let Some(node) = doomed.pop() {
            if node.file_type == FileType::Directory {
                self.load(node.ino, parent)?;
                doomed.extend(self.directories.remove(&node.ino).into_iter().flat_map(|it| it.children.into_values()));
            }
            self.fs.unlink(node.ino, node.file_type)?;
        }
        Ok(())
    }

    /// Removes what lower layers have put at a name, and keeps what this layer has.
    pub fn hide(&mut self, directory: Ino, name: &[u8]) -> Result<()> {
        match self.child(directory, name)?.copied() {
            Some(Node { in_layer: false, .. }) => self.remove(directory, name),
            Some(Node { ino, file_type: FileType::Directory, .. }) => self.hide_contents(ino),
            _ => Ok(()),
        }
    }

    /// Removes what lower layers have put in a directory, and keeps what this layer has.
    pub fn hide_contents(&mut self, directory: Ino) -> Result<()> {
        let mut pending = vec![directory];
        while let Some(ino) = pending.pop() {
            let directory = self.directory(ino)?;
            if std::mem::replace(&mut directory.only_in_layer, true) {
                continue;
            }
            let mut hidden = Vec::new();
            for (name, node) in &directory.children {
                if !node.in_layer {
                    hidden.push(name.clone());
                } else if node.file_type == FileType::Directory {
                    pending.push(node.ino);
                }
            }
            hidden.iter().try_for_each(|name| self.remove(ino, name))?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        for (ino, directory) in self.directories.iter().filter(|(_, directory)| directory.changed) {
            let children = directory.children.iter();
            let entries =
                children.map(|(name, node)| DirectoryEntry { name, ino: node.ino, file_type: node.file_type });
            self.fs.write_directory(*ino, directory.parent, &entries.collect::<Vec<_>>())?;
        }
        self.fs.finish()
    }
}
