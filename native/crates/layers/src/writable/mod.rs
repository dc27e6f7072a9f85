//! The writable layer: an LSMT file that lacks only its index and trailer, and a journal of that index.
//!
//! Data is written before the journal entry that refers to it, and space is reused only after the entry that frees
//! it. So wherever the process dies, the journal describes every write that returned.

mod data;
mod journal;
mod map;
mod space;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use self::data::DataFile;
use self::journal::Journal;
pub use self::map::ExtentMap;
use self::space::Space;
use crate::extent::{Extent, Piece, for_each_piece};
use crate::lsmt::checksums::{Verified, encode_table};
use crate::lsmt::format::{Block, FLAG_DATA_FILE, FLAG_HEADER, MAX_ENTRIES, encode_ending, too_fragmented};
use crate::{FileSource, Identity, Layer, PAGE, SECTOR, corrupt};

/// The journal is rewritten when it has this many entries more than twice the index.
const JOURNAL_SLACK: usize = 4096;

pub struct Paths {
    pub data: PathBuf,
    pub journal: PathBuf,
}

pub struct Writable {
    data: DataFile,
    journal: Journal,
    map: ExtentMap,
    space: Space,
}

impl Writable {
    pub fn create(paths: Paths, virtual_size: u64) -> io::Result<Self> {
        let data = File::options().read(true).write(true).create(true).truncate(true).open(paths.data)?;
        let identity = Identity { virtual_size, ..Identity::default() };
        let header = Block { flags: FLAG_HEADER | FLAG_DATA_FILE, identity, table_offset: Some(0), ..Block::default() };
        data.write_all_at(&header.encode(), 0)?;
        Self::assemble(data, Journal::create(paths.journal)?, ExtentMap::default())
    }

    pub fn recover(paths: Paths) -> io::Result<Self> {
        let data = File::options().read(true).write(true).open(paths.data)?;
        let mut map = ExtentMap::default();
        let journal = Journal::replay(paths.journal, |extent| map.set(extent, drop))?;
        let layer = Self::assemble(data, journal, map)?;
        if layer.data.file.metadata()?.len() / SECTOR < layer.space.end() {
            return Err(corrupt("the writable layer is shorter than its journal says"));
        }
        Ok(layer)
    }

    fn assemble(data: File, journal: Journal, map: ExtentMap) -> io::Result<Self> {
        let space = Space::around(map.from(0).filter_map(Extent::stored).collect())?;
        Ok(Self { data: DataFile::new(data), journal, map, space })
    }

    pub fn map(&self) -> &ExtentMap {
        &self.map
    }

    /// How large its data has grown.
    pub fn bytes(&self) -> u64 {
        self.space.end() * SECTOR
    }

    /// Fills what this layer decides, and returns the parts of `buffer` that it leaves to the layers below.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<Vec<Range<usize>>> {
        let mut gaps = Vec::new();
        for_each_piece(self.map.from(offset / SECTOR), offset, buffer.len(), |range, piece| {
            match piece {
                Piece::Gap => gaps.push(range),
                Piece::Zeros => buffer[range].fill(0),
                Piece::Data { position, .. } => self.data.file.read_exact_at(&mut buffer[range], position)?,
            }
            Ok(())
        })?;
        Ok(gaps)
    }

    /// Writes whole sectors. Those that this layer already holds are overwritten in place.
    pub fn write_at(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        let mut placed = Vec::new();
        let outcome = self.store(data, offset, &mut placed).and_then(|()| self.commit(&placed));
        if outcome.is_err() {
            placed.iter().filter_map(Extent::stored).for_each(|stored| self.space.release(stored));
        }
        outcome
    }

    pub fn zero(&mut self, sectors: Range<u64>) -> io::Result<()> {
        self.commit(&Extent::covering(sectors, None).collect::<Vec<_>>())
    }

    /// Erases what was discarded, which the file would otherwise keep until its space is reused.
    pub fn wipe_unused(&mut self) -> io::Result<()> {
        let length = self.data.file.metadata()?.len();
        let tail = self.bytes()..length.max(self.bytes());
        let unused = self.space.unused().map(|sectors| sectors.start * SECTOR..sectors.end * SECTOR);
        unused.chain([tail]).try_for_each(|bytes| self.data.wipe(bytes))
    }

    /// Appends the index, the checksums and the trailer, which makes the data file a sealed layer. If that layer is
    /// then given up, writing can go on.
    pub fn seal(&mut self, identity: Identity) -> io::Result<Layer> {
        let extents: Vec<Extent> = self.map.from(0).copied().collect();
        let (index, trailer) = encode_ending(&extents, self.space.end(), identity, true);
        let data_end = self.space.end() * SECTOR;
        self.data.write_at(&index, data_end)?;
        let table_offset = data_end + index.len() as u64;
        let mut ending = encode_table(self.data.checksums(table_offset as usize / PAGE)?);
        ending.extend_from_slice(&trailer);
        self.data.write_at(&ending, table_offset)?;
        let (file, size) = (self.data.file.clone(), table_offset + ending.len() as u64);
        if file.metadata()?.len() > size {
            file.set_len(size)?;
        }
        let source = Arc::new(Verified::by_own_table(Arc::new(FileSource::new(file)?), table_offset));
        Ok(Layer { source, identity, extents, has_checksums: true, fallback: None })
    }

    /// Puts `data` in the file, and adds to `placed` the extents that had to be given space.
    fn store(&mut self, data: &[u8], offset: u64, placed: &mut Vec<Extent>) -> io::Result<()> {
        for_each_piece(self.map.from(offset / SECTOR), offset, data.len(), |range, piece| {
            let mut sector = (offset + range.start as u64) / SECTOR;
            let mut rest = &data[range];
            if let Piece::Data { position, .. } = piece {
                return self.data.write_at(rest, position);
            }
            while !rest.is_empty() {
                let room = self.space.take(rest.len() as u64 / SECTOR);
                let sectors = room.end - room.start;
                placed.extend(Extent::covering(sector..sector + sectors, Some(room.start)));
                let part;
                (part, rest) = rest.split_at((sectors * SECTOR) as usize);
                self.data.write_at(part, room.start * SECTOR)?;
                sector += sectors;
            }
            Ok(())
        })
    }

    /// Changes the index, or fails and changes nothing.
    fn commit(&mut self, extents: &[Extent]) -> io::Result<()> {
        if extents.is_empty() {
            return Ok(());
        }
        // Each new extent may also split an old one.
        if self.map.len() + 2 * extents.len() > MAX_ENTRIES {
            return Err(too_fragmented());
        }
        if self.journal.entries() > 2 * self.map.len() + JOURNAL_SLACK {
            self.journal.rewrite(self.map.from(0))?;
        }
        self.journal.append(extents.iter())?;
        for &extent in extents {
            self.map.set(extent, |unused| {
                self.data.give_back(unused.start * SECTOR..unused.end * SECTOR);
                self.space.release(unused);
            });
        }
        Ok(())
    }
}
