//! Turns a layer's blob into its tar stream, which it hashes and bounds. Node's zstd would stop at the first of several
//! frames, so this is not left to the caller.

use crate::failure::{Failure, Result};
use sha2::{Digest, Sha256};
use std::io::{self, BufReader, Cursor, Read};

pub const BUFFER_BYTES: usize = 256 << 10;
/// 512 MiB, the most that Docker decodes with.
const MAX_ZSTD_WINDOW_LOG: u32 = 29;

pub struct Input {
    decoded: Box<dyn Read>,
    hash: Sha256,
    bytes: u64,
    max_bytes: u64,
}

impl Input {
    /// The first bytes decide the compression, since media types are often wrong.
    pub fn new(mut blob: impl Read + 'static, max_bytes: u64) -> Result<Self> {
        let mut magic = Vec::new();
        blob.by_ref().take(10).read_to_end(&mut magic).map_err(Failure::from_input)?;
        let blob = BufReader::with_capacity(BUFFER_BYTES, Cursor::new(magic.clone()).chain(blob));
        let decoded: Box<dyn Read> = match magic[..] {
            [0x1f, 0x8b, 0x08, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(blob)),
            // The second form is a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                let mut decoder = zstd::Decoder::with_buffer(blob)?;
                decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
                Box::new(decoder)
            }
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => {
                return Err(Failure::unsupported("it is compressed with xz or bzip2 instead of gzip or zstd"));
            }
            _ => Box::new(blob),
        };
        Ok(Self { decoded, hash: Sha256::new(), bytes: 0, max_bytes })
    }

    /// Reads what follows the last entry, and returns the diff id of the whole stream.
    pub fn finish(mut self) -> Result<String> {
        io::copy(&mut self, &mut io::sink()).map_err(Failure::from_input)?;
        Ok(format!("sha256:{:x}", self.hash.finalize()))
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoded.read(buffer)?;
        self.bytes += count as u64;
        if self.bytes > self.max_bytes {
            let reason = format!("it expands past the limit of {} MiB", self.max_bytes >> 20);
            return Err(io::Error::other(Failure::invalid(reason)));
        }
        self.hash.update(&buffer[..count]);
        Ok(count)
    }
}
