//! One file of either disk.

use crate::diff::Written;
use crate::ext4::{FileSystem, FileType, Ino, Inode};
use crate::failure::{Failure, Result};

const PART_BYTES: u64 = 1 << 20;
const MAX_SHORT_LINK_BYTES: u64 = 59;
const MAX_LINK_BYTES: u64 = 4095;

pub fn damaged() -> Failure {
    Failure::invalid("its file system is damaged")
}

pub struct File<'a> {
    fs: &'a FileSystem,
    pub ino: Ino,
    pub inode: Inode,
    pub file_type: FileType,
}

impl<'a> File<'a> {
    pub fn open(fs: &'a FileSystem, ino: Ino) -> Result<Self> {
        let inode = fs.read_inode(ino)?;
        Ok(Self { fs, ino, file_type: inode.file_type().ok_or_else(damaged)?, inode })
    }

    pub fn is_folder(&self) -> bool {
        self.file_type == FileType::Directory
    }

    /// How many bytes follow its header in a layer.
    pub fn size(&self) -> u64 {
        if self.file_type == FileType::Regular { self.inode.size() } else { 0 }
    }

    pub fn xattrs(&self) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        self.fs.xattrs(self.ino, self.file_type)
    }

    pub fn children(&self) -> Result<Vec<(Box<[u8]>, Ino)>> {
        let entries = if self.is_folder() { self.fs.read_directory(self.ino)? } else { Vec::new() };
        let is_name = |name: &[u8]| !name.is_empty() && !name.contains(&b'/') && !name.contains(&0);
        entries.into_iter().map(|(name, ino, _)| is_name(&name).then_some((name, ino)).ok_or_else(damaged)).collect()
    }

    pub fn parts(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        let size = self.inode.size();
        (0..size).step_by(PART_BYTES as usize).map(move |offset| {
            let length = (size - offset).min(PART_BYTES) as usize;
            let part = self.fs.read_file(self.ino, offset, length as u32)?;
            if part.len() == length { Ok(part) } else { Err(damaged()) }
        })
    }

    /// None unless it is a regular file of at most that size.
    pub fn content(&self, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        if self.file_type != FileType::Regular || self.size() > max_bytes {
            return Ok(None);
        }
        Ok(Some(self.parts().collect::<Result<Vec<_>>>()?.concat()))
    }

    pub fn link_target(&self) -> Result<Vec<u8>> {
        let target = match self.inode.size() {
            size @ 1..=MAX_SHORT_LINK_BYTES => {
                self.inode.map.iter().flat_map(|word| word.to_le_bytes()).take(size as usize).collect()
            }
            ..=MAX_LINK_BYTES => self.parts().next().ok_or_else(damaged)??,
            _ => return Err(damaged()),
        };
        if target.contains(&0) { Err(damaged()) } else { Ok(target) }
    }

    /// Whether its type, mode, owner and extended attributes are those of `old`.
    pub fn has_access_of(&self, old: &File) -> Result<bool> {
        Ok(self.inode.access() == old.inode.access() && self.xattrs()? == old.xattrs()?)
    }

    pub fn has_time_of(&self, old: &File) -> bool {
        self.inode.attributes().modified == old.inode.attributes().modified
    }

    /// Whether a layer would hold the same for both. Neither a time nor an inode's number proves anything: a guest can
    /// set the first, and a resize changes the second.
    pub fn equals(&self, old: &File, written: &Written) -> Result<bool> {
        if self.size() != old.size() || !self.has_time_of(old) || !self.has_access_of(old)? {
            return Ok(false);
        }
        match self.file_type {
            FileType::Symlink => Ok(self.link_target()? == old.link_target()?),
            FileType::CharDevice | FileType::BlockDevice => Ok(self.inode.device() == old.inode.device()),
            FileType::Regular if !self.is_untouched(old, written)? => {
                for (ours, theirs) in self.parts().zip(old.parts()) {
                    if ours? != theirs? {
                        return Ok(false);
                    }
                }
                Ok(true)
            }
            _ => Ok(true),
        }
    }

    fn is_untouched(&self, old: &File, written: &Written) -> Result<bool> {
        if self.inode != old.inode {
            return Ok(false);
        }
        let block = u64::from(self.fs.summary().block_size);
        let extents = self.fs.data_extents(self.ino)?;
        let mut places =
            extents.iter().map(|extent| extent.physical * block..(extent.physical + extent.length) * block);
        Ok(places.all(|place| written.within(place).next().is_none()) && extents == old.fs.data_extents(old.ino)?)
    }
}
