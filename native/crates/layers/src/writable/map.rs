use std::collections::BTreeMap;
use std::ops::Range;

use crate::extent::Extent;

/// The index of a writable layer: extents that do not overlap, by their start.
#[derive(Default)]
pub struct ExtentMap(BTreeMap<u64, Extent>);

impl ExtentMap {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The extents that end after `sector`, ascending.
    pub fn from(&self, sector: u64) -> impl Iterator<Item = &Extent> {
        let straddling = self.0.range(..sector).next_back().filter(|(_, extent)| extent.end() > sector);
        straddling.into_iter().chain(self.0.range(sector..)).map(|(_, extent)| extent)
    }

    /// Puts `extent` over whatever was there, and reports the stored sectors that this leaves unused.
    pub fn set(&mut self, extent: Extent, mut unused: impl FnMut(Range<u64>)) {
        let hidden: Vec<Extent> = self.from(extent.start).take_while(|old| old.start < extent.end()).copied().collect();
        for old in hidden {
            self.0.remove(&old.start);
            let remains = [old.clip(0..extent.start), old.clip(extent.end()..u64::MAX)];
            self.0.extend(remains.into_iter().flatten().map(|part| (part.start, part)));
            if let Some(stored) = old.clip(extent.start..extent.end()).and_then(|part| part.stored()) {
                unused(stored);
            }
        }
        let previous = self.0.range_mut(..extent.start).next_back();
        if let Some(rest) = previous.map_or(Some(extent), |(_, previous)| previous.absorb(extent)) {
            self.0.insert(rest.start, rest);
        }
    }
}
