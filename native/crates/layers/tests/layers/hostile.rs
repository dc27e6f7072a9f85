//! Damaged and lying files give errors: no panic, no wrong data where there are checksums, no large allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use aenv_layers::{Algorithm, Compression, Layer, Source, Stack};
use fastrand::Rng;

use crate::support::*;

const DISK_BYTES: usize = 40_960;
const MAX_ALLOCATION: usize = 4 << 20;

thread_local! {
    static LARGEST_ALLOCATION: Cell<usize> = const { Cell::new(0) };
}

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

// SAFETY: every call goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST_ALLOCATION.set(LARGEST_ALLOCATION.get().max(layout.size()));
        // SAFETY: the caller's promises are the ones that this needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` took the pointer from the same allocator.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn sample() -> Vec<u8> {
    write_layer(|writer| {
        writer.data(0, &noise(&mut Rng::with_seed(0), 1024))?;
        writer.zeros(4096, 8192)?;
        writer.data(20_480, &b"compressible".repeat(1024))
    })
}

fn compressed_sample(algorithm: Algorithm) -> Vec<u8> {
    compress(&sample(), Compression { algorithm, block_size: 4096 })
}

fn read_all(blob: impl Source + 'static) -> io::Result<Vec<u8>> {
    LARGEST_ALLOCATION.set(0);
    let mut bytes = vec![0; DISK_BYTES];
    let outcome = Layer::open(Arc::new(blob)).and_then(|layer| Stack::new([Arc::new(layer)]).read_at(&mut bytes, 0));
    assert!(LARGEST_ALLOCATION.get() <= MAX_ALLOCATION);
    outcome.map(|()| bytes).inspect_err(|error| assert_eq!(error.kind(), ErrorKind::InvalidData, "{error}"))
}

fn with_u64(mut bytes: Vec<u8>, at: usize, value: u64) -> Vec<u8> {
    bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
    bytes
}

/// As in old files, nothing then protects the header, the trailer and the jump table.
fn without_digests(mut zfile: Vec<u8>) -> Vec<u8> {
    for start in [0, zfile.len() - 512] {
        zfile[start + 32] &= !16;
    }
    zfile
}

#[test]
fn a_flipped_bit_in_a_compressed_layer_is_never_served() {
    let expected = read_all(sample()).unwrap();
    for algorithm in [Algorithm::Lz4, Algorithm::Zstd] {
        let intact = compressed_sample(algorithm);
        let mut refused = 0;
        for at in 0..intact.len() {
            let mut damaged = intact.clone();
            damaged[at] ^= 1 << (at % 8);
            match read_all(damaged) {
                Ok(bytes) => assert!(bytes == expected, "byte {at}"),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > intact.len() * 9 / 10);
    }
}

#[test]
fn a_layer_that_is_cut_short_is_refused() {
    for intact in [sample(), compressed_sample(Algorithm::Lz4)] {
        for length in (0..intact.len()).step_by(61).chain([512, 1024]) {
            assert!(read_all(intact[..length].to_vec()).is_err(), "{length} bytes");
        }
    }
    for format in ["ustar", "pax"] {
        assert!(read_all(wrap(&sample(), format)[..20_000].to_vec()).is_err());
    }
}

#[test]
fn an_index_that_breaks_the_rules_is_refused() {
    let (trailer, index) = (sample().len() - 4096, sample().len() - 8192);
    for (at, value, complaint) in [
        (trailer + 24, 2 << 32, "not a sealed layer"),
        (trailer + 32, u64::MAX, "lies outside"),
        (trailer + 32, 0, "lies outside"),
        (trailer + 40, 257, "lies outside"),
        (trailer + 40, u64::MAX, "more than"),
        (index + 8, 7, "into its header"),
        (index + 8, (1 << 55) - 1, "past its data"),
        (index + 16, 1 | 1 << 50, "out of order"),
    ] {
        let error = read_all(with_u64(sample(), at, value)).unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
}

/// A vast file that is all zeros between its two ends.
struct Hollow {
    ends: Vec<u8>,
    size: u64,
}

impl Source for Hollow {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.check_range(offset, buffer.len())?;
        match offset {
            0 => self.ends.read_at(buffer, 0),
            _ if self.size - offset == 512 => self.ends.read_at(buffer, self.ends.size() - 512),
            _ => {
                buffer.fill(0);
                Ok(())
            }
        }
    }
}

#[test]
fn a_jump_table_that_claims_to_be_vast_allocates_nothing() {
    for blocks in [1 << 26, 1 << 40] {
        let zfile = without_digests(compressed_sample(Algorithm::Lz4));
        let trailer = zfile.len() - 512;
        let ends = with_u64(with_u64(zfile, trailer + 48, blocks), trailer + 56, blocks * 4096);
        assert!(read_all(Hollow { ends, size: 1 << 50 }).unwrap_err().to_string().contains("jump table"));
    }
}

#[test]
fn random_damage_gives_an_error_or_some_bytes() {
    let mut rng = Rng::with_seed(7);
    let old = |algorithm| without_digests(compressed_sample(algorithm));
    let forms = [sample(), old(Algorithm::Lz4), old(Algorithm::Zstd), wrap(&old(Algorithm::Lz4), "pax")];
    let mut refused = 0;
    for _ in 0..10_000 {
        let mut bytes = rng.choice(&forms).unwrap().clone();
        for _ in 0..rng.usize(1..4) {
            // Mostly the places that hold sizes and offsets.
            let starts =
                [0, 512, bytes.len() - 512, bytes.len().saturating_sub(4096), bytes.len().saturating_sub(8192)];
            let at = if rng.u8(..4) == 0 {
                rng.usize(..bytes.len() - 8)
            } else {
                rng.choice(starts).unwrap() + 4 * rng.usize(..24)
            };
            let values = [0, 1, u64::MAX, 1 << rng.u32(..64), rng.u64(..), rng.u64(..10_000)];
            bytes = with_u64(bytes, at, rng.choice(values).unwrap());
        }
        refused += usize::from(read_all(bytes).is_err());
    }
    assert!((2000..9000).contains(&refused), "the damage should be neither all fatal nor all harmless: {refused}");
}
