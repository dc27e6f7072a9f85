use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use crate::corrupt;
use crate::lsmt::format::FIRST_DATA_SECTOR;

/// Hands out the sectors of a data file. Released ones go first, so the file never outgrows its disk.
pub struct Space {
    /// The end of each unused range, by its start.
    unused: BTreeMap<u64, u64>,
    end: u64,
}

impl Space {
    pub fn around(mut used: Vec<Range<u64>>) -> io::Result<Self> {
        used.sort_unstable_by_key(|range| range.start);
        let mut space = Self { unused: BTreeMap::new(), end: FIRST_DATA_SECTOR };
        for range in used {
            if range.start < space.end {
                return Err(corrupt("the journal gives one sector to two ranges"));
            }
            if range.start > space.end {
                space.unused.insert(space.end, range.start);
            }
            space.end = range.end;
        }
        Ok(space)
    }

    /// The sector after the last one in use.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// The ranges before the end that are not in use.
    pub fn unused(&self) -> impl Iterator<Item = Range<u64>> {
        self.unused.iter().map(|(&start, &end)| start..end)
    }

    /// At least one sector, and at most `wanted`.
    pub fn take(&mut self, wanted: u64) -> Range<u64> {
        let Some((start, end)) = self.unused.pop_first() else {
            self.end += wanted;
            return self.end - wanted..self.end;
        };
        if start + wanted < end {
            self.unused.insert(start + wanted, end);
        }
        start..end.min(start + wanted)
    }

    pub fn release(&mut self, range: Range<u64>) {
        let before = self.unused.range(..range.start).next_back().filter(|&(_, &end)| end == range.start);
        let start = before.map_or(range.start, |(&start, _)| start);
        let end = self.unused.remove(&range.end).unwrap_or(range.end);
        if end == self.end {
            self.unused.remove(&start);
            self.end = start;
        } else {
            self.unused.insert(start, end);
        }
    }
}
