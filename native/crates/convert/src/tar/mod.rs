//! A streaming tar reader that accepts what Docker accepts. The `tar` crate does not: it cuts PAX values at newline
//! bytes, which capabilities contain, knows no PAX sparse files, and reads long names without a bound.

mod header;
mod pax;
mod sparse;
mod writer;

pub use writer::Writer;

use crate::ext4::{Attributes, Time};
use crate::failure::{Failure, Result};
use header::{Header, RECORD, until_nul};
use pax::{Records, parse_decimal, parse_time};
use std::io::{self, Read, Take};
use std::ops::Range;

const MAX_METADATA_BYTES: u64 = 1 << 20;

pub struct Content {
    pub size: u64,
    /// The parts of the file whose bytes are in the archive, in order.
    pub regions: Vec<Range<u64>>,
}

pub enum Kind {
    File(Content),
    Directory,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    CharDevice(u32, u32),
    BlockDevice(u32, u32),
    Fifo,
}

pub struct Entry {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub attributes: Attributes,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// What the headers before an entry's own have said about it.
#[derive(Default)]
struct Preamble {
    records: Records,
    path: Option<Vec<u8>>,
    link_target: Option<Vec<u8>>,
}

pub struct Archive<R> {
    /// Limited to what is left of the current entry's data.
    source: Take<R>,
    padding: u64,
}

fn damaged() -> Failure {
    Failure::invalid("it is not a valid tar archive")
}

fn cut_short() -> Failure {
    Failure::from_input(io::ErrorKind::UnexpectedEof.into())
}

fn attributes_of(header: &Header, records: &Records) -> Result<Attributes> {
    let owner = |key, field| records.get(key).map_or_else(|| header.number::<u32>(field), parse_decimal);
    let modified = match records.get("mtime") {
        Some(text) => parse_time(text)?,
        None => Time { seconds: header.number::<i64>(header::MODIFIED)?.max(0) as u64, nanoseconds: 0 },
    };
    Ok(Attributes {
        permissions: (header.number::<i64>(header::MODE)? & 0o7777) as u16,
        uid: owner("uid", header::UID)?,
        gid: owner("gid", header::GID)?,
        modified,
    })
}

impl<R: Read> Archive<R> {
    pub fn new(source: R) -> Self {
        Self { source: source.take(0), padding: 0 }
    }

    pub fn into_inner(self) -> R {
        self.source.into_inner()
    }

    /// The bytes of the current file's regions.
    pub fn data(&mut self) -> &mut impl Read {
        &mut self.source
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        let mut preamble = Preamble::default();
        while let Some(header) = self.next_header()? {
            match header.type_flag() {
                b'x' => preamble.records = Records::parse(&self.read_metadata(&header)?)?,
                b'L' => preamble.path = Some(until_nul(&self.read_metadata(&header)?).to_vec()),
                b'K' => preamble.link_target = Some(until_nul(&self.read_metadata(&header)?).to_vec()),
                b'g' => self.begin_data(header.number(header::SIZE)?),
                _ => return self.entry_of(&header, preamble).map(Some),
            }
        }
        Ok(None)
    }

    fn skip_data(&mut self) -> Result<u64> {
        io::copy(&mut self.source, &mut io::sink()).map_err(Failure::from_input)
    }

    fn next_header(&mut self) -> Result<Option<Header>> {
        self.skip_data()?;
        if self.source.limit() > 0 {
            return Err(cut_short());
        }
        // Some builders stop straight after the last file's data, with neither padding nor closing records.
        self.source.set_limit(std::mem::take(&mut self.padding));
        self.skip_data()?;
        self.source.set_limit(RECORD as u64);
        let bytes = self.read_data()?;
        if bytes.is_empty() {
            return Ok(None);
        }
        let header = Header(bytes.try_into().map_err(|_| damaged())?);
        if header.is_end() {
            return Ok(None);
        }
        if header.has_valid_checksum() { Ok(Some(header)) } else { Err(damaged()) }
    }

    fn begin_data(&mut self, size: u64) {
        self.source.set_limit(size);
        self.padding = size.wrapping_neg() % RECORD as u64;
    }

    fn read_data(&mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.source.limit() as usize);
        self.source.read_to_end(&mut bytes).map_err(Failure::from_input)?;
        Ok(bytes)
    }

    fn read_metadata(&mut self, header: &Header) -> Result<Vec<u8>> {
        let size = header.number(header::SIZE)?;
        if size > MAX_METADATA_BYTES {
            return Err(Failure::invalid("an entry has more than 1 MiB of names and attributes"));
        }
        self.begin_data(size);
        self.read_data()
    }

    fn entry_of(&mut self, header: &Header, preamble: Preamble) -> Result<Entry> {
        let Preamble { records, path, link_target } = preamble;
        let text = |key| records.get(key).map(<[u8]>::to_vec);
        let path = text("GNU.sparse.name").or(path).or_else(|| text("path")).unwrap_or_else(|| header.path());
        let link_target = link_target.or_else(|| text("linkpath")).unwrap_or_else(|| header.link_target());
        if path.contains(&0) || link_target.contains(&0) {
            return Err(damaged());
        }
        let device = || Ok::<_, Failure>((header.number(header::MAJOR)?, header.number(header::MINOR)?));
        // Only files have data, whatever the size field of the others says.
        let kind = match header.type_flag() {
            0 if path.ends_with(b"/") => Kind::Directory,
            0 | b'0' | b'7' | b'S' => Kind::File(self.begin_file(header, &records)?),
            b'1' => Kind::HardLink(link_target),
            b'2' => Kind::Symlink(link_target),
            b'3' => device().map(|(major, minor)| Kind::CharDevice(major, minor))?,
            b'4' => device().map(|(major, minor)| Kind::BlockDevice(major, minor))?,
            b'5' => Kind::Directory,
            b'6' => Kind::Fifo,
            other => return Err(Failure::invalid(format!("an entry has the unknown type {other}")).at(&path)),
        };
        Ok(Entry { path, kind, attributes: attributes_of(header, &records)?, xattrs: records.into_xattrs() })
    }

    fn begin_file(&mut self, header: &Header, records: &Records) -> Result<Content> {
        let size = records.get("size").map_or_else(|| header.number(header::SIZE), parse_decimal)?;
        self.begin_data(size);
        let sparse = match header.type_flag() {
            b'S' => Some(sparse::read_gnu(header, self.source.get_mut())?),
            _ => sparse::read_pax(records, &mut self.source)?,
        };
        let content = sparse.unwrap_or_else(|| Content { size, regions: std::iter::once(0..size).collect() });
        let stored: u64 = content.regions.iter().map(|region| region.end - region.start).sum();
        if stored == self.source.limit() { Ok(content) } else { Err(damaged()) }
    }
}
