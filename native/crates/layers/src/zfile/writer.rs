use std::io::{self, Write};

use super::format::{
    Algorithm, BLOCK, BLOCK_SEED, CHECKSUM, Compression, FLAG_DATA_FILE, FLAG_DIGESTS, FLAG_HEADER, FLAG_SEALED,
    MAX_BLOCKS, Summary, checksum,
};
use crate::invalid;

const ZSTD_LEVEL: i32 = 3;

/// Compresses what is written to it, in one pass. The output is whole only after `finish`.
pub struct ZFileWriter<W> {
    output: W,
    summary: Summary,
    block: Vec<u8>,
    compressed: Vec<u8>,
    table: Vec<u8>,
}

impl<W: Write> ZFileWriter<W> {
    pub fn new(mut output: W, compression: Compression) -> io::Result<Self> {
        if !compression.is_valid() {
            return Err(invalid("the block size must be a power of two from 512 to 65,536"));
        }
        let summary = Summary {
            flags: FLAG_HEADER | FLAG_DATA_FILE | FLAG_DIGESTS,
            table_offset: BLOCK as u64,
            blocks: 0,
            original_size: 0,
            table_checksum: 0,
            compression,
            has_block_checksums: true,
        };
        output.write_all(&summary.encode())?;
        let compressed = vec![0; 2 * compression.block_size as usize];
        Ok(Self { output, summary, block: Vec::new(), compressed, table: Vec::new() })
    }

    pub fn finish(mut self) -> io::Result<W> {
        if !self.block.is_empty() {
            self.write_block()?;
        }
        self.summary.flags = FLAG_DATA_FILE | FLAG_SEALED | FLAG_DIGESTS;
        self.summary.table_checksum = checksum(0, &self.table);
        self.output.write_all(&self.table)?;
        self.output.write_all(&self.summary.encode())?;
        self.output.flush()?;
        Ok(self.output)
    }

    fn write_block(&mut self) -> io::Result<()> {
        if self.summary.blocks == MAX_BLOCKS {
            return Err(invalid(format!("a compressed layer holds at most {MAX_BLOCKS} blocks")));
        }
        let room = &mut self.compressed[..];
        let length = match self.summary.compression.algorithm {
            Algorithm::Lz4 => lz4_flex::block::compress_into(&self.block, room).map_err(io::Error::other)?,
            Algorithm::Zstd => zstd::bulk::compress_to_buffer(&self.block, room, ZSTD_LEVEL)?,
        };
        self.output.write_all(&room[..length])?;
        self.output.write_all(&checksum(BLOCK_SEED, &room[..length]).to_le_bytes())?;
        let stored = (length + CHECKSUM) as u32;
        self.table.extend_from_slice(&stored.to_le_bytes());
        self.summary.table_offset += u64::from(stored);
        self.summary.original_size += self.block.len() as u64;
        self.summary.blocks += 1;
        self.block.clear();
        Ok(())
    }
}

impl<W: Write> Write for ZFileWriter<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let block_size = self.summary.compression.block_size as usize;
        if self.block.len() == block_size {
            self.write_block()?;
        }
        let taken = data.len().min(block_size - self.block.len());
        self.block.extend_from_slice(&data[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
