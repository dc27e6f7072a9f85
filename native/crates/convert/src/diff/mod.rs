//! Lists the paths at which two states of one file system differ. It starts from the inodes that lie in written blocks,
//! and so reads what has changed, not the whole tree.

mod names;

use crate::ext4::{FileSystem, FileType, Ino, Inode, ROOT};
use crate::failure::Result;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;

const FIRST_FILE: Ino = 11;
const MAX_CHANGES: usize = 100_000;
const MAX_PATH_BYTES: usize = 4096;
const COMPARED_BYTES: u32 = 1 << 20;
const MAX_TEXT_BYTES: u32 = 1 << 20;
const MAX_ALL_TEXT_BYTES: u64 = 16 << 20;

/// Ascending ranges of bytes, outside which the two disks are equal.
pub struct Written(pub Vec<(u64, u64)>);

impl Written {
    pub fn within(&self, bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.0.partition_point(|(_, end)| *end <= bytes.start);
        let overlapping = self.0[first..].iter().take_while(move |(start, _)| *start < bytes.end);
        overlapping.map(move |(start, end)| bytes.start.max(*start)..bytes.end.min(*end))
    }

    fn inodes_of(&self, fs: &FileSystem) -> BTreeSet<Ino> {
        let summary = fs.summary();
        let size = u64::from(summary.inode_size);
        let mut inodes = BTreeSet::new();
        for (used, start) in (0..summary.groups).map(|group| fs.inode_table(group)) {
            for part in self.within(start..start + used.len() as u64 * size) {
                let indexes = (part.start - start) / size..(part.end - start).div_ceil(size);
                inodes.extend(indexes.map(|index| used.start + index as Ino));
            }
        }
        inodes
    }
}

struct File {
    ino: Ino,
    inode: Inode,
    file_type: FileType,
}

fn file(fs: &FileSystem, ino: Ino) -> Result<Option<File>> {
    let inode = fs.read_inode(ino)?;
    Ok(inode.file_type().map(|file_type| File { ino, inode, file_type }))
}

fn size_of(file: Option<&File>) -> u64 {
    file.filter(|file| file.file_type != FileType::Directory).map_or(0, |file| file.inode.size())
}

fn is_within(path: &[u8], folder: &[u8]) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.first().is_none_or(|byte| *byte == b'/'))
}

struct Diff<'a> {
    before: &'a FileSystem,
    after: &'a FileSystem,
    written: &'a Written,
    /// Only this path and what is below it is listed. It has no `/` at its end.
    under: &'a [u8],
    /// The inodes that may differ, and the directories that lead to them.
    suspects: HashSet<Ino>,
    /// How much text may still be shown, if any is wanted.
    text_budget: Option<u64>,
    changes: Vec<Value>,
    truncated: bool,
}

pub fn diff(before: &FileSystem, after: &FileSystem, written: &Written, under: &str, with_text: bool) -> Result<Value> {
    let (under, text_budget) = (under.trim_end_matches('/').as_bytes(), with_text.then_some(MAX_ALL_TEXT_BYTES));
    let (suspects, changes) = Default::default();
    let mut diff = Diff { before, after, written, under, suspects, text_budget, changes, truncated: false };
    diff.find_suspects()?;
    diff.compare(&mut Vec::new(), file(before, ROOT)?, file(after, ROOT)?)?;
    Ok(json!({ "changes": diff.changes, "truncated": diff.truncated }))
}

impl Diff<'_> {
    fn find_suspects(&mut self) -> Result<()> {
        let existed = self.written.inodes_of(self.before);
        let mut directories = Vec::new();
        // A file that was changed in place has not changed its directory, which must be found.
        let mut nameless = HashMap::new();
        // The journal is among the reserved inodes, and no directory names it.
        for ino in self.written.inodes_of(self.after).into_iter().filter(|ino| *ino == ROOT || *ino >= FIRST_FILE) {
            let Some(new) = file(self.after, ino)? else { continue };
            let old = if existed.contains(&ino) { file(self.before, ino)? } else { None };
            match old {
                _ if new.file_type == FileType::Directory => directories.push(ino),
                Some(old) if self.are_equal(&old, &new)? => {}
                Some(old) if old.inode.generation() == new.inode.generation() => {
                    nameless.insert(ino, new.inode.links);
                    self.suspects.insert(ino);
                }
                _ => drop(self.suspects.insert(ino)),
            }
        }
        directories.extend(names::directories_of(self.after, nameless, &directories)?);
        for directory in directories {
            let mut next = Some(directory);
            while let Some(ino) = next.filter(|ino| self.suspects.insert(*ino)) {
                next = self.after.parent_of(ino)?;
            }
        }
        Ok(())
    }

    fn compare(&mut self, path: &mut Vec<u8>, old: Option<File>, new: Option<File>) -> Result<()> {
        if !is_within(path, self.under) && !is_within(self.under, path) {
            return Ok(());
        }
        if self.changes.len() >= MAX_CHANGES || path.len() > MAX_PATH_BYTES {
            self.truncated = true;
            return Ok(());
        }
        let change = match (&old, &new) {
            (Some(old), Some(new)) => (!self.are_equal(old, new)?).then_some("modified"),
            (None, Some(_)) => Some("added"),
            (Some(_), None) => Some("deleted"),
            (None, None) => None,
        };
        if let Some(change) = change.filter(|_| is_within(path, self.under)) {
            self.report(path, change, old.as_ref(), new.as_ref())?;
        }

        let mut children: BTreeMap<Box<[u8]>, [Option<Ino>; 2]> = BTreeMap::new();
        for (side, (fs, file)) in [(self.before, old), (self.after, new)].into_iter().enumerate() {
            let Some(File { ino, file_type: FileType::Directory, .. }) = file else { continue };
            for (name, child, _) in fs.read_directory(ino)? {
                children.entry(name).or_default()[side] = Some(child);
            }
        }
        for (name, [old, new]) in children {
            if old == new && new.is_some_and(|ino| !self.suspects.contains(&ino)) {
                continue;
            }
            let length = path.len();
            path.push(b'/');
            path.extend(name);
            let at = |fs, ino: Option<Ino>| ino.map_or(Ok(None), |ino| file(fs, ino));
            self.compare(path, at(self.before, old)?, at(self.after, new)?)?;
            path.truncate(length);
        }
        Ok(())
    }

    /// Times do not count, nor do the entries of a directory.
    fn are_equal(&self, old: &File, new: &File) -> Result<bool> {
        let is_directory = new.file_type == FileType::Directory;
        if old.inode.access() != new.inode.access() || !is_directory && old.inode.size() != new.inode.size() {
            return Ok(false);
        }
        let extents = self.after.data_extents(new.ino)?;
        if is_directory || new.file_type != FileType::Regular && extents.is_empty() {
            // A short link's target, or a device's number.
            return Ok(is_directory || old.inode.map == new.inode.map);
        }
        let block = u64::from(self.after.summary().block_size);
        let mut parts = Vec::new();
        let old_extents = self.before.data_extents(old.ino)?;
        if extents != old_extents {
            let mapped = extents.iter().chain(&old_extents);
            parts.extend(mapped.map(|it| it.logical * block..(it.logical + it.length) * block));
        } else if extents.is_empty() {
            // Its content is all holes, or lies in the inode.
            parts.push(0..block);
        } else {
            for extent in extents {
                let (on_disk, in_file) = (extent.physical * block, extent.logical * block);
                let written = self.written.within(on_disk..on_disk + extent.length * block);
                parts.extend(written.map(|part| part.start - on_disk + in_file..part.end - on_disk + in_file));
            }
        }
        for part in parts {
            for offset in part.clone().step_by(COMPARED_BYTES as usize) {
                let length = (part.end - offset).min(COMPARED_BYTES.into()) as u32;
                if self.before.read_file(old.ino, offset, length)? != self.after.read_file(new.ino, offset, length)? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn report(&mut self, path: &[u8], change: &str, old: Option<&File>, new: Option<&File>) -> Result<()> {
        let path = if path.is_empty() { "/".into() } else { String::from_utf8_lossy(path) };
        let mut entry = json!({ "path": path, "change": change, "size": size_of(new) });
        if let Some(budget) = self.text_budget.filter(|budget| *budget > 0)
            && let (Some(before), Some(after)) = (text_of(self.before, old)?, text_of(self.after, new)?)
        {
            let left = budget.saturating_sub(size_of(old) + size_of(new));
            self.text_budget = Some(left);
            self.truncated |= left == 0;
            entry["text"] = json!({ "before": before, "after": after });
        }
        self.changes.push(entry);
        Ok(())
    }
}

/// Empty if there is no such file, and None unless it is a small one of text.
fn text_of(fs: &FileSystem, file: Option<&File>) -> Result<Option<String>> {
    let Some(file) = file else { return Ok(Some(String::new())) };
    if file.file_type != FileType::Regular || file.inode.size() > MAX_TEXT_BYTES.into() {
        return Ok(None);
    }
    let bytes = fs.read_file(file.ino, 0, file.inode.size() as u32)?;
    Ok(String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')))
}
