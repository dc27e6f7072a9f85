use std::io::{self, Write};
use std::sync::Arc;

use crate::extent::{Extent, Piece, for_each_piece, gaps};
use crate::{COPY_BYTES, Layer, LayerWriter, SECTOR};

/// Sealed layers behind one merged index, so that a read costs the same at any depth. It has no size of its own:
/// whatever no layer maps reads as zeros.
#[derive(Default)]
pub struct Stack {
    layers: Vec<Arc<Layer>>,
    extents: Vec<Extent>,
}

impl Stack {
    /// `layers` are bottom first.
    pub fn new(layers: impl IntoIterator<Item = Arc<Layer>>) -> Self {
        layers.into_iter().fold(Self::default(), |stack, layer| stack.under(layer))
    }

    /// This stack with one more layer on top.
    pub fn under(&self, top: Arc<Layer>) -> Self {
        let mut extents = Vec::with_capacity(self.extents.len() + top.extents.len());
        let mut below = &self.extents[..];
        let mut show_through = |extents: &mut Vec<Extent>, from: u64, to: u64| {
            while let Some((first, rest)) = below.split_first() {
                extents.extend(first.clip(from..to));
                if first.end() > to {
                    break;
                }
                below = rest;
            }
        };
        let mut covered = 0;
        for extent in &top.extents {
            show_through(&mut extents, covered, extent.start);
            extents.push(Extent { layer: self.layers.len() as u32, ..*extent });
            covered = extent.end();
        }
        show_through(&mut extents, covered, u64::MAX);
        extents.shrink_to_fit();
        Self { layers: self.layers.iter().cloned().chain([top]).collect(), extents }
    }

    /// Bottom first.
    pub fn layers(&self) -> &[Arc<Layer>] {
        &self.layers
    }

    pub fn extent_count(&self) -> usize {
        self.extents.len()
    }

    /// The extents that end after `sector`, ascending.
    pub(crate) fn from(&self, sector: u64) -> impl Iterator<Item = &Extent> {
        self.extents[self.extents.partition_point(|extent| extent.end() <= sector)..].iter()
    }

    /// At most `limit` ascending ranges of bytes, which cover all that these layers decide.
    pub fn ranges(&self, limit: usize) -> Vec<(u64, u64)> {
        let mut ranges: Vec<_> = self.extents.iter().map(|it| (it.start * SECTOR, it.end() * SECTOR)).collect();
        let mut gap = 0;
        loop {
            ranges.dedup_by(|next, last| (next.0 - last.1 <= gap).then(|| last.1 = next.1).is_some());
            if ranges.len() <= limit.max(1) {
                return ranges;
            }
            gap = 2 * gap + SECTOR;
        }
    }

    /// Whether these layers decide all of those bytes, and leave none to any below them.
    pub fn covers(&self, offset: u64, length: u64) -> bool {
        gaps(self.from(offset / SECTOR), offset / SECTOR..(offset + length).div_ceil(SECTOR)).is_empty()
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        for_each_piece(self.from(offset / SECTOR), offset, buffer.len(), |range, piece| match piece {
            Piece::Data { layer, position } => {
                self.read_layer(layer, &mut buffer[range.clone()], position, offset + range.start as u64)
            }
            Piece::Gap | Piece::Zeros => {
                buffer[range].fill(0);
                Ok(())
            }
        })
    }

    /// Writes one layer that equals this stack: in disk order, and without data that is hidden or was discarded.
    /// Zeroed ranges are left out of a `bottom` layer, where they have nothing to hide.
    pub fn merge_into(&self, writer: &mut LayerWriter<impl Write>, bottom: bool) -> io::Result<()> {
        let mut buffer = vec![0; COPY_BYTES];
        for extent in &self.extents {
            if extent.data.is_some() {
                self.copy_extent(extent, &mut buffer, |offset, data| writer.data(offset, data))?;
            } else if !bottom {
                writer.zeros(extent.start * SECTOR, u64::from(extent.length) * SECTOR)?;
            }
        }
        Ok(())
    }

    /// Visits the stored data in disk order, with its offset on the disk.
    pub(crate) fn for_each_data(&self, mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<()> {
        let mut buffer = vec![0; COPY_BYTES];
        self.extents.iter().try_for_each(|extent| self.copy_extent(extent, &mut buffer, &mut visit))
    }

    fn copy_extent(
        &self,
        extent: &Extent,
        buffer: &mut [u8],
        mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let Some(data) = extent.data else { return Ok(()) };
        let bytes = u64::from(extent.length) * SECTOR;
        for done in (0..bytes).step_by(buffer.len()) {
            let length = buffer.len().min((bytes - done) as usize);
            let offset = extent.start * SECTOR + done;
            self.read_layer(extent.layer as usize, &mut buffer[..length], data.get() * SECTOR + done, offset)?;
            visit(offset, &buffer[..length])?;
        }
        Ok(())
    }

    /// The data is at `position` in the layer, and at `offset` on the disk.
    fn read_layer(&self, layer: usize, buffer: &mut [u8], position: u64, offset: u64) -> io::Result<()> {
        let Layer { source, identity, fallback, .. } = &*self.layers[layer];
        source
            .read_at(buffer, position)
            .or_else(|error| match fallback {
                Some(fallback) => fallback(buffer, offset, error),
                None => Err(error),
            })
            .map_err(|error| io::Error::new(error.kind(), format!("layer {}: {error}", identity.uuid)))
    }
}
