//! Writes ustar headers, with PAX records for what they cannot hold. The same entries always give the same bytes.

use super::header::{CHECKSUM, GID, MAJOR, MINOR, MODE, MODIFIED, RECORD, SIZE, UID};
use super::{Entry, Kind};
use std::io::{self, Write};
use std::ops::Range;

const NAME: Range<usize> = 0..100;
const TYPE_FLAG: usize = 156;
const LINK_TARGET: Range<usize> = 157..257;
const MAGIC: Range<usize> = 257..265;

struct Draft {
    header: [u8; RECORD],
    records: Vec<u8>,
}

impl Draft {
    fn new(type_flag: u8) -> Self {
        let mut draft = Self { header: [0; RECORD], records: Vec::new() };
        draft.header[TYPE_FLAG] = type_flag;
        draft.header[MAGIC].copy_from_slice(b"ustar\x0000");
        for field in [MODE, UID, GID, SIZE, MODIFIED, MAJOR, MINOR] {
            draft.octal(field, 0);
        }
        draft
    }

    /// A record's length counts its own digits.
    fn record(&mut self, key: &[u8], value: &[u8]) {
        let rest = key.len() + value.len() + " =\n".len();
        let length = rest + (rest + rest.to_string().len()).to_string().len();
        self.records.extend([length.to_string().as_bytes(), b" ", key, b"=", value, b"\n"].concat());
    }

    /// Returns whether it fits.
    fn octal(&mut self, field: Range<usize>, value: u64) -> bool {
        let digits = format!("{value:0width$o}\0", width = field.len() - 1);
        let fits = digits.len() == field.len();
        if fits {
            self.header[field].copy_from_slice(digits.as_bytes());
        }
        fits
    }

    fn number(&mut self, key: &[u8], field: Range<usize>, value: u64) {
        if !self.octal(field, value) {
            self.record(key, value.to_string().as_bytes());
        }
    }

    fn text(&mut self, key: &[u8], field: Range<usize>, value: &[u8]) {
        let length = value.len().min(field.len());
        self.header[field][..length].copy_from_slice(&value[..length]);
        if length < value.len() {
            self.record(key, value);
        }
    }

    fn finish(&mut self) -> &[u8] {
        self.header[CHECKSUM].fill(b' ');
        let sum = self.header.iter().copied().map(u64::from).sum();
        self.octal(CHECKSUM.start..CHECKSUM.end - 1, sum);
        &self.header
    }
}

/// After the header of a file, write all of its bytes to this. Holes are written as zeros, since OCI advises against
/// sparse entries.
pub struct Writer<W> {
    output: W,
    bytes: u64,
}

impl<W: Write> Writer<W> {
    pub fn new(output: W) -> Self {
        Self { output, bytes: 0 }
    }

    pub fn begin(&mut self, Entry { path, kind, attributes, xattrs }: &Entry) -> io::Result<()> {
        let mut draft = Draft::new(match kind {
            Kind::File(_) => b'0',
            Kind::HardLink(_) => b'1',
            Kind::Symlink(_) => b'2',
            Kind::CharDevice(..) => b'3',
            Kind::BlockDevice(..) => b'4',
            Kind::Directory => b'5',
            Kind::Fifo => b'6',
        });
        draft.text(b"path", NAME, path);
        match kind {
            Kind::File(content) => draft.number(b"size", SIZE, content.size),
            Kind::HardLink(target) | Kind::Symlink(target) => draft.text(b"linkpath", LINK_TARGET, target),
            Kind::CharDevice(major, minor) | Kind::BlockDevice(major, minor) => {
                draft.octal(MAJOR, (*major).into());
                draft.octal(MINOR, (*minor).into());
            }
            Kind::Directory | Kind::Fifo => {}
        }
        draft.octal(MODE, attributes.permissions.into());
        draft.number(b"uid", UID, attributes.uid.into());
        draft.number(b"gid", GID, attributes.gid.into());
        let time = attributes.modified;
        if !draft.octal(MODIFIED, time.seconds) || time.nanoseconds > 0 {
            draft.record(b"mtime", format!("{}.{:09}", time.seconds, time.nanoseconds).as_bytes());
        }
        // A key ends at its first `=`.
        for (name, value) in xattrs.iter().filter(|(name, _)| !name.contains(&b'=')) {
            draft.record(&[b"SCHILY.xattr.", &name[..]].concat(), value);
        }

        if !draft.records.is_empty() {
            let mut extension = Draft::new(b'x');
            extension.text(b"path", NAME, b"PaxHeader");
            extension.octal(SIZE, draft.records.len() as u64);
            self.write_record(extension.finish())?;
            self.write_all(&draft.records)?;
        }
        self.write_record(draft.finish())
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.write_record(&[0; 2 * RECORD])?;
        Ok(self.output)
    }

    fn write_record(&mut self, record: &[u8]) -> io::Result<()> {
        let padding = self.bytes.wrapping_neg() as usize % RECORD;
        self.write_all(&[0; RECORD][..padding])?;
        self.write_all(record)
    }
}

impl<W: Write> Write for Writer<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.output.write(bytes)?;
        self.bytes += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ext4::{Attributes, Time};
    use crate::tar::{Archive, Content};

    #[test]
    fn what_a_header_cannot_hold_comes_back_from_records_of_any_length() {
        let modified = Time { seconds: 1 << 33, nanoseconds: 5 };
        let attributes = Attributes { permissions: 0o4755, uid: u32::MAX - 1, gid: 7, modified };
        for length in 1..1100 {
            let (path, xattrs) = (vec![0xff; length], vec![(b"user.a".to_vec(), vec![b'\n'; length])]);
            let kind = Kind::File(Content { size: 9 << 30, regions: Vec::new() });
            let entry = Entry { path, kind, attributes, xattrs };
            let mut writer = Writer::new(Vec::new());
            writer.begin(&entry).unwrap();
            let read = Archive::new(&writer.output[..]).next_entry().unwrap().unwrap();
            assert_eq!((read.path, read.attributes, read.xattrs), (entry.path, attributes, entry.xattrs));
            assert!(matches!(read.kind, Kind::File(Content { size, .. }) if size == 9 << 30));
        }
    }
}
