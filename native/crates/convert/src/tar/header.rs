//! The fields of one 512-byte header, in the V7, ustar, GNU and star dialects.

use super::damaged;
use crate::failure::Result;
use std::ops::Range;

pub const RECORD: usize = 512;

pub const MODE: Range<usize> = 100..108;
pub const UID: Range<usize> = 108..116;
pub const GID: Range<usize> = 116..124;
pub const SIZE: Range<usize> = 124..136;
pub const MODIFIED: Range<usize> = 136..148;
pub const MAJOR: Range<usize> = 329..337;
pub const MINOR: Range<usize> = 337..345;
pub const CHECKSUM: Range<usize> = 148..156;

pub struct Header(pub [u8; RECORD]);

pub fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|byte| *byte == 0).next().unwrap_or_default()
}

/// Octal text, or two's complement binary if the first bit is set.
pub fn parse_number(field: &[u8]) -> Result<i64> {
    if let [first @ 0x80..=0xff, rest @ ..] = field {
        let top = i128::from((first << 1) as i8 >> 1);
        let value = rest.iter().fold(top, |value, byte| value << 8 | i128::from(*byte));
        return i64::try_from(value).map_err(|_| damaged());
    }
    let padding = field.iter().take_while(|byte| matches!(byte, 0 | b' ')).count();
    until_nul(&field[padding..]).trim_ascii_end().iter().try_fold(0, |value, digit| match digit {
        b'0'..=b'7' => Ok(value * 8 + i64::from(digit - b'0')),
        _ => Err(damaged()),
    })
}

pub fn parse_unsigned<T: TryFrom<i64>>(field: &[u8]) -> Result<T> {
    T::try_from(parse_number(field)?).map_err(|_| damaged())
}

impl Header {
    pub fn is_end(&self) -> bool {
        self.0 == [0; RECORD]
    }

    /// Some old writers summed signed bytes.
    pub fn has_valid_checksum(&self) -> bool {
        let bytes = || self.0.iter().enumerate().map(|(at, byte)| if CHECKSUM.contains(&at) { b' ' } else { *byte });
        parse_number(&self.0[CHECKSUM]).is_ok_and(|stored| {
            [bytes().map(i64::from).sum(), bytes().map(|byte| i64::from(byte as i8)).sum()].contains(&stored)
        })
    }

    pub fn type_flag(&self) -> u8 {
        self.0[156]
    }

    pub fn number<T: TryFrom<i64>>(&self, field: Range<usize>) -> Result<T> {
        parse_unsigned(&self.0[field])
    }

    pub fn path(&self) -> Vec<u8> {
        let name = until_nul(&self.0[..100]);
        let prefix = match (&self.0[257..263], &self.0[508..]) {
            (b"ustar\0", b"tar\0") => until_nul(&self.0[345..476]),
            (b"ustar\0", _) => until_nul(&self.0[345..500]),
            _ => b"",
        };
        if prefix.is_empty() { name.to_vec() } else { [prefix, b"/", name].concat() }
    }

    pub fn link_target(&self) -> Vec<u8> {
        until_nul(&self.0[157..257]).to_vec()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_octal_or_binary() {
        assert_eq!(parse_number(b"  0755 \0").unwrap(), 0o755);
        assert_eq!(parse_number(&[0; 8]).unwrap(), 0);
        assert_eq!(parse_number(&[0x80, 0, 0, 0, 0xff, 0xff, 0xff, 0xfe]).unwrap(), 4_294_967_294);
        assert_eq!(parse_number(&[0xff; 12]).unwrap(), -1);
        assert!(parse_number(b"0000008\0").is_err());
        assert!(parse_number(&[0x81; 12]).is_err());
    }
}
