use std::fs;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, RwLock};

use uuid::Uuid;

use crate::extent::{Extent, gaps};
use crate::lsmt::format::PADDING_OFFSET;
use crate::lsmt::page_runs;
use crate::seal_log::{self, writable_paths};
use crate::writable::{ExtentMap, Writable};
use crate::{Fallback, Identity, Layer, SECTOR, Stack, invalid};

/// A stack under a writable layer, addressed in bytes. Its folder holds all that is needed to recover it.
pub struct Disk {
    folder: PathBuf,
    size: u64,
    /// Never held while the layers below are read, since those may be far away.
    state: RwLock<State>,
    /// Keeps other writes out while a sector is read, changed in part and written back.
    write_turn: Mutex<Option<Trim>>,
}

/// A trim that has begun, and the sectors that have been written since.
struct Trim {
    id: Uuid,
    written: ExtentMap,
}

struct State {
    below: Arc<Stack>,
    top: Writable,
    seals: usize,
}

impl Disk {
    /// `folder` must exist and hold no other disk.
    pub fn create(folder: &Path, below: Arc<Stack>, size: u64) -> io::Result<Self> {
        if !size.is_multiple_of(SECTOR) || size / SECTOR > PADDING_OFFSET {
            return Err(invalid(format!("{size} bytes is not a possible size for a disk")));
        }
        let top = Writable::create(writable_paths(folder, 0), size)?;
        Ok(Self::assemble(folder, size, State { below, top, seals: 0 }))
    }

    /// The layers that the disk in `folder` has sealed, oldest first.
    pub fn sealed_layers(folder: &Path) -> io::Result<Vec<Uuid>> {
        seal_log::sealed(folder)
    }

    /// Takes up a disk whose process died. `below` is the stack it was created on, and then its `sealed_layers`.
    pub fn recover(folder: &Path, below: Arc<Stack>, size: u64) -> io::Result<Self> {
        let seals = seal_log::sealed(folder)?.len();
        let top = Writable::recover(writable_paths(folder, seals))?;
        Ok(Self::assemble(folder, size, State { below, top, seals }))
    }

    fn assemble(folder: &Path, size: u64, state: State) -> Self {
        Self { folder: folder.to_owned(), size, state: RwLock::new(state), write_turn: Mutex::new(None) }
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.check_range(offset, buffer.len() as u64)?;
        let (gaps, below) = {
            let state = self.state.read().unwrap();
            (state.top.read_at(buffer, offset)?, state.below.clone())
        };
        gaps.into_iter().try_for_each(|gap| below.read_at(&mut buffer[gap.clone()], offset + gap.start as u64))
    }

    pub fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.check_range(offset, data.len() as u64)?;
        let mut turn = self.write_turn.lock().unwrap();
        if let Some(Trim { written, .. }) = &mut *turn {
            let sectors = offset / SECTOR..(offset + data.len() as u64).div_ceil(SECTOR);
            Extent::covering(sectors, None).for_each(|extent| written.set(extent, drop));
        }
        let (head, body) = split_at_sectors(offset, data.len() as u64);
        let (head_data, rest) = data.split_at(head as usize);
        let (body_data, tail_data) = rest.split_at(body as usize);
        self.patch_sector(head_data, offset)?;
        self.state.write().unwrap().top.write_at(body_data, offset + head)?;
        self.patch_sector(tail_data, offset + head + body)
    }

    /// Like `write_at`, except that pages of zeros are not stored.
    pub fn write_pages(&self, data: &[u8], offset: u64) -> io::Result<()> {
        page_runs(data).try_for_each(|(run, is_zero)| {
            let start = offset + run.start as u64;
            if is_zero { self.zero(start, run.len() as u64) } else { self.write_at(&data[run], start) }
        })
    }

    /// Makes a range read as zeros, and frees the space that it took.
    pub fn zero(&self, offset: u64, length: u64) -> io::Result<()> {
        self.check_range(offset, length)?;
        let _turn = self.write_turn.lock().unwrap();
        let zeros = [0; SECTOR as usize];
        let (head, body) = split_at_sectors(offset, length);
        self.patch_sector(&zeros[..head as usize], offset)?;
        self.state.write().unwrap().top.zero((offset + head) / SECTOR..(offset + head + body) / SECTOR)?;
        self.patch_sector(&zeros[..(length - head - body) as usize], offset + head + body)
    }

    /// How much the next seal would hold.
    pub fn unsealed_bytes(&self) -> u64 {
        self.state.read().unwrap().top.bytes()
    }

    /// Call this before asking the file system what is free. It may then go on writing: `trim` spares those writes.
    pub fn begin_trim(&self, id: Uuid) {
        *self.write_turn.lock().unwrap() = Some(Trim { id, written: ExtentMap::default() });
    }

    /// Discards the whole sectors in `free`, but for those written since `begin_trim`. It does nothing unless that very
    /// trim is under way, as after a restart.
    pub fn trim(&self, id: Uuid, free: impl IntoIterator<Item = Range<u64>>) -> io::Result<()> {
        let mut turn = self.write_turn.lock().unwrap();
        let Some(Trim { written, .. }) = turn.take_if(|trim| trim.id == id) else { return Ok(()) };
        let mut state = self.state.write().unwrap();
        // The guest names the ranges, and must not make us go over the disk many times.
        let mut free: Vec<_> = free.into_iter().collect();
        free.sort_unstable_by_key(|bytes| bytes.start);
        let mut done = 0;
        for bytes in free {
            let sectors = bytes.start.div_ceil(SECTOR).max(done)..bytes.end.min(self.size) / SECTOR;
            done = done.max(sectors.end);
            for unused in gaps(written.from(sectors.start), sectors) {
                let is_within = |extent: &&Extent| extent.start < unused.end;
                let [own, below] = [
                    state.top.map().from(unused.start).take_while(is_within).any(|extent| extent.data.is_some()),
                    state.below.from(unused.start).take_while(is_within).any(|extent| extent.data.is_some()),
                ];
                if own || below {
                    state.top.zero(unused)?;
                }
            }
        }
        Ok(())
    }

    /// As `trim`, and then erases all that has been discarded from the file that the next seal publishes. It fails
    /// unless that very trim is under way.
    pub fn wipe(&self, id: Uuid, free: impl IntoIterator<Item = Range<u64>>) -> io::Result<()> {
        if self.write_turn.lock().unwrap().as_ref().is_none_or(|trim| trim.id != id) {
            return Err(io::Error::other("the wipe was interrupted"));
        }
        self.trim(id, free)?;
        self.state.write().unwrap().top.wipe_unused()
    }

    /// Leaves the disk with no layers below it.
    pub fn forget_sealed(&self) {
        self.state.write().unwrap().below = Arc::default();
    }

    /// Turns all that was written since the last seal into a layer, and copies none of it. `publish` gets the finished
    /// file and must rename it out of the disk's folder, or fail. The seal takes effect with that rename.
    pub fn seal(
        &self,
        uuid: Uuid,
        fallback: Option<Fallback>,
        publish: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        // A trim whose guest never answered would otherwise follow every later write.
        *self.write_turn.lock().unwrap() = None;
        let mut state = self.state.write().unwrap();
        let parent = state.below.layers().last().map(|layer| layer.identity().uuid).unwrap_or_default();
        let paths = writable_paths(&self.folder, state.seals);
        let top = Writable::create(writable_paths(&self.folder, state.seals + 1), self.size)?;
        let layer = Layer { fallback, ..state.top.seal(Identity { uuid, parent, virtual_size: self.size })? };
        seal_log::announce(&self.folder, state.seals, uuid)?;
        publish(&paths.data)?;
        *state = State { below: Arc::new(state.below.under(Arc::new(layer))), top, seals: state.seals + 1 };
        // The seal has happened. A journal that stays goes with the folder.
        let _ = fs::remove_file(paths.journal);
        Ok(())
    }

    /// Returns once no write or seal is in the way. It never waits for the layers below.
    pub fn probe_lock(&self) {
        drop(self.state.read().unwrap());
    }

    /// Writes bytes that lie within one sector.
    fn patch_sector(&self, data: &[u8], offset: u64) -> io::Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        let mut sector = [0; SECTOR as usize];
        let skip = offset % SECTOR;
        self.read_at(&mut sector, offset - skip)?;
        crate::put(&mut sector, skip as usize, data);
        self.state.write().unwrap().top.write_at(&sector, offset - skip)
    }

    fn check_range(&self, offset: u64, length: u64) -> io::Result<()> {
        match offset.checked_add(length) {
            Some(end) if end <= self.size => Ok(()),
            _ => Err(invalid("the range lies beyond the end of the disk")),
        }
    }
}

/// The bytes of a range before its first whole sector, and those in whole sectors.
fn split_at_sectors(offset: u64, length: u64) -> (u64, u64) {
    let head = (offset.next_multiple_of(SECTOR) - offset).min(length);
    (head, (length - head) / SECTOR * SECTOR)
}
