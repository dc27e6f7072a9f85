use std::io;

use crate::{corrupt, put, u32_at, u64_at};

/// The size of the header, and of the trailer.
pub const BLOCK: usize = 512;
pub const CHECKSUM: usize = 4;
pub const BLOCK_SEED: u32 = 100_007;
pub const MAGIC: &[u8; 24] = b"ZFile\x00\x01\x00tuji.yyf@Alibaba";

/// Bounds the memory that one jump table can take.
pub const MAX_BLOCKS: u64 = 1 << 26;

pub const FLAG_HEADER: u64 = 1;
pub const FLAG_DATA_FILE: u64 = 2;
pub const FLAG_SEALED: u64 = 4;
pub const FLAG_HEADER_IS_FINAL: u64 = 8;
pub const FLAG_DIGESTS: u64 = 16;

const USED_BYTES: u32 = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Lz4 = 1,
    Zstd = 2,
}

#[derive(Clone, Copy, Debug)]
pub struct Compression {
    pub algorithm: Algorithm,
    /// Bytes before compression: a power of two from 512 to 65,536.
    pub block_size: u32,
}

impl Default for Compression {
    /// The largest blocks that other readers can always take, which make the smallest jump table.
    fn default() -> Self {
        Self { algorithm: Algorithm::Lz4, block_size: 32 * 1024 }
    }
}

impl Compression {
    pub(super) fn is_valid(&self) -> bool {
        self.block_size.is_power_of_two() && (512..=65_536).contains(&self.block_size)
    }
}

/// CRC-32C whose register starts at `seed`, with no final inversion.
pub fn checksum(seed: u32, bytes: &[u8]) -> u32 {
    !crc32c::crc32c_append(!seed, bytes)
}

/// A header or a trailer.
pub struct Summary {
    pub flags: u64,
    pub table_offset: u64,
    pub blocks: u64,
    pub original_size: u64,
    pub table_checksum: u32,
    pub compression: Compression,
    pub has_block_checksums: bool,
}

impl Summary {
    pub fn decode(mut bytes: [u8; BLOCK]) -> io::Result<Self> {
        let (digest, flags) = (u32_at(&bytes, 28), u64_at(&bytes, 32));
        put(&mut bytes, 28, &[0; 4]);
        // Old files have stray memory where the digest is, and do not set its flag.
        if !bytes.starts_with(MAGIC) || (flags & FLAG_DIGESTS != 0 && digest != checksum(0, &bytes)) {
            return Err(corrupt("its compression header or trailer is damaged"));
        }
        let algorithm = match bytes[76] {
            1 => Algorithm::Lz4,
            2 => Algorithm::Zstd,
            other => return Err(corrupt(format!("it uses the unknown compression algorithm {other}"))),
        };
        let compression = Compression { algorithm, block_size: u32_at(&bytes, 72) };
        if !compression.is_valid() || u32_at(&bytes, 84) != 0 {
            return Err(corrupt("it is compressed with a dictionary or an unsupported block size"));
        }
        Ok(Self {
            flags,
            table_offset: u64_at(&bytes, 40),
            blocks: u64_at(&bytes, 48),
            original_size: u64_at(&bytes, 56),
            table_checksum: u32_at(&bytes, 64),
            compression,
            has_block_checksums: bytes[88] != 0,
        })
    }

    pub fn encode(&self) -> [u8; BLOCK] {
        let mut bytes = [0; BLOCK];
        put(&mut bytes, 0, MAGIC);
        put(&mut bytes, 24, &USED_BYTES.to_le_bytes());
        put(&mut bytes, 32, &self.flags.to_le_bytes());
        put(&mut bytes, 40, &self.table_offset.to_le_bytes());
        put(&mut bytes, 48, &self.blocks.to_le_bytes());
        put(&mut bytes, 56, &self.original_size.to_le_bytes());
        put(&mut bytes, 64, &self.table_checksum.to_le_bytes());
        put(&mut bytes, 72, &self.compression.block_size.to_le_bytes());
        bytes[76] = self.compression.algorithm as u8;
        bytes[88] = self.has_block_checksums.into();
        let digest = checksum(0, &bytes);
        put(&mut bytes, 28, &digest.to_le_bytes());
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checksums_are_seeded_and_not_inverted() {
        assert_eq!(checksum(BLOCK_SEED, b"123456789"), 0x3C9B_D4E0);
        assert_eq!(checksum(0, b"123456789"), 0x58E3_FA20);
    }
}
