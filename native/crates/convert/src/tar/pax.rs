//! PAX records: `<length> <key>=<value>\n`, where a value is any bytes.

use super::damaged;
use crate::ext4::Time;
use crate::failure::Result;

#[derive(Default)]
pub struct Records(Vec<(Vec<u8>, Vec<u8>)>);

fn split_at_byte(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|byte| *byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

pub fn parse_decimal<T: std::str::FromStr>(text: &[u8]) -> Result<T> {
    std::str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or_else(damaged)
}

/// A time before 1970 becomes 1970, as it does under Docker.
pub fn parse_time(text: &[u8]) -> Result<Time> {
    if text.starts_with(b"-") {
        return Ok(Time::default());
    }
    let (seconds, fraction) = split_at_byte(text, b'.').unwrap_or((text, b""));
    let nanoseconds: Vec<u8> = fraction.iter().chain(b"000000000").take(9).copied().collect();
    Ok(Time { seconds: parse_decimal(seconds)?, nanoseconds: parse_decimal(&nanoseconds)? })
}

impl Records {
    pub fn parse(mut bytes: &[u8]) -> Result<Self> {
        let mut records = Vec::new();
        while !bytes.is_empty() {
            let (digits, _) = split_at_byte(bytes, b' ').ok_or_else(damaged)?;
            let (record, rest) = bytes.split_at_checked(parse_decimal(digits)?).ok_or_else(damaged)?;
            let pair = record.get(digits.len() + 1..).and_then(|pair| pair.strip_suffix(b"\n"));
            let (key, value) = pair.and_then(|pair| split_at_byte(pair, b'=')).ok_or_else(damaged)?;
            records.push((key.to_vec(), value.to_vec()));
            bytes = rest;
        }
        Ok(Self(records))
    }

    /// An empty value leaves the header's own field in force.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.all(key).last().filter(|value| !value.is_empty())
    }

    pub fn all(&self, key: &str) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter(move |record| record.0 == key.as_bytes()).map(|record| &record.1[..])
    }

    pub fn into_xattrs(self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let xattr = |(key, value): (Vec<u8>, _)| Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value));
        self.0.into_iter().filter_map(xattr).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_may_hold_newlines_and_equals_signs() {
        let records = Records::parse(b"10 a=\n=\n\0\n6 b=c\n").unwrap();
        assert_eq!(records.get("a").unwrap(), b"\n=\n\0");
        assert_eq!(records.get("b").unwrap(), b"c");
    }

    #[test]
    fn a_wrong_length_is_refused() {
        for bytes in ["0 a=b\n", "1 a=b\n", "5 a=b\n", "7 a=b\n", "x a=b\n", "6"] {
            assert!(Records::parse(bytes.as_bytes()).is_err(), "{bytes:?}");
        }
    }

    #[test]
    fn times_keep_nine_digits() {
        assert_eq!(parse_time(b"12.5").unwrap(), Time { seconds: 12, nanoseconds: 500_000_000 });
        assert_eq!(parse_time(b"1.0000000019").unwrap(), Time { seconds: 1, nanoseconds: 1 });
        assert_eq!(parse_time(b"-3.5").unwrap(), Time::default());
    }
}
