//! Finds the directories that name some inodes. ext4 keeps no way back from a file, so this looks in the likely places
//! first, and walks the tree only for what they lack.

use crate::ext4::{FileSystem, FileType, Ino, ROOT};
use crate::failure::Result;
use std::collections::{HashMap, HashSet, VecDeque};

/// How far back from a file to look for a directory.
const NEAR_INODES: u32 = 4096;

struct Search<'a> {
    fs: &'a FileSystem,
    /// How many names of each inode are still missing.
    wanted: HashMap<Ino, u16>,
    searched: HashSet<Ino>,
    found: Vec<Ino>,
}

impl Search<'_> {
    /// Returns the directories in it.
    fn look_in(&mut self, directory: Ino) -> Result<Vec<Ino>> {
        let entries = self.fs.read_directory(directory)?;
        if self.searched.insert(directory) {
            for (_, ino, _) in &entries {
                let Some(missing) = self.wanted.get_mut(ino) else { continue };
                self.found.push(directory);
                *missing -= 1;
                if *missing == 0 {
                    self.wanted.remove(ino);
                }
            }
        }
        Ok(entries.into_iter().filter(|entry| entry.2 == FileType::Directory).map(|entry| entry.1).collect())
    }

    /// An image's files are numbered in the order of its archive, and a guest's after their directory. So the last
    /// directory before a file is usually its own, or lies below that.
    fn look_near(&mut self, ino: Ino) -> Result<()> {
        let (group, _) = self.fs.inode_table((ino - 1) / self.fs.summary().inodes_per_group);
        for earlier in (ino.saturating_sub(NEAR_INODES).max(group.start)..ino).rev() {
            if self.fs.read_inode(earlier)?.file_type() != Some(FileType::Directory) {
                continue;
            }
            let mut next = Some(earlier);
            while let Some(directory) = next.filter(|it| self.wanted.contains_key(&ino) && !self.searched.contains(it))
            {
                self.look_in(directory)?;
                next = self.fs.parent_of(directory)?;
            }
            break;
        }
        Ok(())
    }
}

/// `wanted` gives the number of each inode's names.
pub fn directories_of(fs: &FileSystem, wanted: HashMap<Ino, u16>, likely: &[Ino]) -> Result<Vec<Ino>> {
    let mut search = Search { fs, wanted, searched: HashSet::new(), found: Vec::new() };
    for directory in likely {
        if !search.wanted.is_empty() {
            search.look_in(*directory)?;
        }
    }
    for ino in search.wanted.keys().copied().collect::<Vec<_>>() {
        if search.wanted.contains_key(&ino) {
            search.look_near(ino)?;
        }
    }
    let (mut queue, mut queued) = (VecDeque::from([ROOT]), HashSet::from([ROOT]));
    while let Some(directory) = queue.pop_front().filter(|_| !search.wanted.is_empty()) {
        queue.extend(search.look_in(directory)?.into_iter().filter(|ino| queued.insert(*ino)));
    }
    Ok(search.found)
}
