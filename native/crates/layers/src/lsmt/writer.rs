use std::io::{self, Write};
use std::ops::Range;

use super::format::{
    Block, FIRST_DATA_SECTOR, FLAG_DATA_FILE, FLAG_HEADER, FLAG_SEALED, Identity, MAX_ENTRIES, PADDING_OFFSET,
    encode_ending, too_fragmented,
};
use crate::extent::Extent;
use crate::{PAGE, SECTOR, invalid};

/// Writes a layer in one pass. Ranges are given in disk order, as bytes that make whole sectors.
pub struct LayerWriter<W> {
    output: W,
    identity: Identity,
    extents: Vec<Extent>,
    data_end: u64,
}

impl<W: Write> LayerWriter<W> {
    pub fn new(mut output: W, identity: Identity) -> io::Result<Self> {
        let header = Block { flags: FLAG_HEADER | FLAG_DATA_FILE | FLAG_SEALED, identity, ..Block::default() };
        output.write_all(&header.encode())?;
        Ok(Self { output, identity, extents: Vec::new(), data_end: FIRST_DATA_SECTOR })
    }

    pub fn data(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.record(offset, data.len() as u64, Some(self.data_end))?;
        self.data_end += data.len() as u64 / SECTOR;
        self.output.write_all(data)
    }

    /// Hides the layers below, and stores nothing.
    pub fn zeros(&mut self, offset: u64, length: u64) -> io::Result<()> {
        self.record(offset, length, None)
    }

    /// Like `data`, except that pages of zeros are not stored.
    pub fn pages(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        page_runs(data).try_for_each(|(run, is_zero)| {
            let start = offset + run.start as u64;
            if is_zero { self.zeros(start, run.len() as u64) } else { self.data(start, &data[run]) }
        })
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.output.write_all(&encode_ending(&self.extents, self.data_end, self.identity))?;
        self.output.flush()?;
        Ok(self.output)
    }

    fn record(&mut self, offset: u64, length: u64, data: Option<u64>) -> io::Result<()> {
        let sectors = offset / SECTOR..offset / SECTOR + length / SECTOR;
        if !(offset | length).is_multiple_of(SECTOR)
            || sectors.end > PADDING_OFFSET
            || self.extents.last().is_some_and(|last| last.end() > sectors.start)
        {
            return Err(invalid("a layer's ranges must be whole sectors in ascending order"));
        }
        for extent in Extent::covering(sectors, data) {
            let rest = self.extents.last_mut().map_or(Some(extent), |last| last.absorb(extent));
            self.extents.extend(rest);
            if self.extents.len() > MAX_ENTRIES {
                return Err(too_fragmented());
            }
        }
        Ok(())
    }
}

/// Cuts `data` into runs of pages, and says of each whether it is all zeros.
pub(crate) fn page_runs(data: &[u8]) -> impl Iterator<Item = (Range<usize>, bool)> {
    static ZEROS: [u8; PAGE] = [0; PAGE];
    let mut pages = data.chunks(PAGE).map(|page| page == &ZEROS[..page.len()]).peekable();
    let mut end = 0;
    std::iter::from_fn(move || {
        let (start, is_zero) = (end, pages.next()?);
        end += PAGE;
        while pages.next_if_eq(&is_zero).is_some() {
            end += PAGE;
        }
        Some((start..end.min(data.len()), is_zero))
    })
}
