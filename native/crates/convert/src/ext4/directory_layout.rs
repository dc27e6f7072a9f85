//! The blocks of a directory: one plain block if the entries fit, and otherwise a hash tree of one or two levels.
//! libext2fs fills in the checksums.

use super::{BLOCK, DirectoryEntry, FileType, Ino};
use crate::failure::{Failure, Result};

type Block = [u8; BLOCK];

const LEAF_TAIL_BYTES: usize = 12;
const LEAF_TAIL_TYPE: u8 = 0xde;
const INDEX_TAIL_BYTES: usize = 8;
const INDEX_SLOT_BYTES: usize = 8;
const ROOT_INFO_OFFSET: usize = 24;
const ROOT_INFO_BYTES: u8 = 8;
const ROOT_SLOTS_OFFSET: usize = 32;
const NODE_SLOTS_OFFSET: usize = 8;

pub struct Layout {
    pub ino: Ino,
    pub parent: Ino,
    pub checksummed: bool,
    pub hash_version: u8,
}

/// The lowest hash in a block, and the block's position in the directory.
type Slot = (u32, u32);

fn record_bytes(entry: &DirectoryEntry) -> usize {
    (8 + entry.name.len()).next_multiple_of(4)
}

fn put_record(block: &mut Block, offset: usize, length: usize, ino: Ino, name: &[u8], file_type: u8) {
    let record = &mut block[offset..];
    record[..4].copy_from_slice(&ino.to_le_bytes());
    record[4..6].copy_from_slice(&(length as u16).to_le_bytes());
    record[6..8].copy_from_slice(&[name.len() as u8, file_type]);
    record[8..8 + name.len()].copy_from_slice(name);
}

/// A block whose last entry stretches to `end`.
fn block_of(entries: &[DirectoryEntry], end: usize) -> Block {
    let (mut block, mut offset) = ([0; BLOCK], 0);
    for (index, entry) in entries.iter().enumerate() {
        let length = if index + 1 == entries.len() { end - offset } else { record_bytes(entry) };
        put_record(&mut block, offset, length, entry.ino, entry.name, entry.file_type as u8);
        offset += length;
    }
    block
}

impl Layout {
    fn dots(&self) -> [DirectoryEntry<'static>; 2] {
        let dot = |name, ino| DirectoryEntry { name, ino, file_type: FileType::Directory };
        [dot(b".", self.ino), dot(b"..", self.parent)]
    }

    fn leaf_capacity(&self) -> usize {
        BLOCK - if self.checksummed { LEAF_TAIL_BYTES } else { 0 }
    }

    fn leaf(&self, entries: &[DirectoryEntry]) -> Block {
        let mut block = block_of(entries, self.leaf_capacity());
        if self.checksummed {
            put_record(&mut block, self.leaf_capacity(), LEAF_TAIL_BYTES, 0, b"", LEAF_TAIL_TYPE);
        }
        block
    }

    fn slot_capacity(&self, offset: usize) -> usize {
        (BLOCK - offset - if self.checksummed { INDEX_TAIL_BYTES } else { 0 }) / INDEX_SLOT_BYTES
    }

    fn put_slots(&self, block: &mut Block, offset: usize, slots: &[Slot]) {
        // The first slot needs no hash, so the capacity and the count take its place.
        let header = self.slot_capacity(offset) as u32 | (slots.len() as u32) << 16;
        for (index, (bytes, (hash, position))) in block[offset..].chunks_mut(INDEX_SLOT_BYTES).zip(slots).enumerate() {
            bytes[..4].copy_from_slice(&if index == 0 { header } else { *hash }.to_le_bytes());
            bytes[4..].copy_from_slice(&position.to_le_bytes());
        }
    }

    fn node(&self, slots: &[Slot]) -> Block {
        let mut block = [0; BLOCK];
        put_record(&mut block, 0, BLOCK, 0, b"", 0);
        self.put_slots(&mut block, NODE_SLOTS_OFFSET, slots);
        block
    }

    fn root(&self, slots: &[Slot], has_nodes: bool) -> Block {
        let mut block = block_of(&self.dots(), BLOCK);
        block[ROOT_INFO_OFFSET + 4..][..3].copy_from_slice(&[self.hash_version, ROOT_INFO_BYTES, has_nodes.into()]);
        self.put_slots(&mut block, ROOT_SLOTS_OFFSET, slots);
        block
    }
}

pub fn lay_out(layout: &Layout, entries: &[DirectoryEntry], hash: impl Fn(&[u8]) -> Result<u32>) -> Result<Vec<Block>> {
    if layout.dots().iter().chain(entries).map(record_bytes).sum::<usize>() <= layout.leaf_capacity() {
        return Ok(vec![layout.leaf(&[&layout.dots(), entries].concat())]);
    }
    let mut hashed = entries.iter().map(|entry| Ok((hash(entry.name)?, *entry))).collect::<Result<Vec<_>>>()?;
    hashed.sort_by_key(|(hash, _)| *hash);
    let (hashes, entries): (Vec<u32>, Vec<DirectoryEntry>) = hashed.into_iter().unzip();

    let (mut blocks, mut slots) = (vec![[0; BLOCK]], Vec::new());
    let mut first = 0;
    while first < entries.len() {
        let mut bytes = 0;
        let fitting = entries[first..].iter().take_while(|entry| {
            bytes += record_bytes(entry);
            bytes <= layout.leaf_capacity()
        });
        let end = first + fitting.count();
        // The low bit tells a reader that names with this hash begin in the leaf before.
        let continued = first > 0 && hashes[first - 1] == hashes[first];
        slots.push((hashes[first] | u32::from(continued), blocks.len() as u32));
        blocks.push(layout.leaf(&entries[first..end]));
        first = end;
    }

    let root_capacity = layout.slot_capacity(ROOT_SLOTS_OFFSET);
    let has_nodes = slots.len() > root_capacity;
    if has_nodes {
        for children in std::mem::take(&mut slots).chunks(layout.slot_capacity(NODE_SLOTS_OFFSET)) {
            slots.push((children[0].0, blocks.len() as u32));
            blocks.push(layout.node(children));
        }
    }
    if slots.len() > root_capacity {
        return Err(Failure::invalid("a directory has more entries than ext4 can index"));
    }
    blocks[0] = layout.root(&slots, has_nodes);
    Ok(blocks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leaf_that_continues_a_hash_is_marked() {
        let entries = [DirectoryEntry { name: &[b'x'; 255], ino: 12, file_type: FileType::Regular }; 16];
        let layout = Layout { ino: 2, parent: 2, checksummed: true, hash_version: 1 };
        let blocks = lay_out(&layout, &entries, |_| Ok(0x40)).unwrap();
        assert_eq!(blocks.len(), 3);
        assert_eq!(blocks[0][ROOT_SLOTS_OFFSET + INDEX_SLOT_BYTES..][..8], [0x41, 0, 0, 0, 2, 0, 0, 0]);
    }
}
