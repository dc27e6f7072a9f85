//! The four ways in which GNU tar says which parts of a file the archive holds.

use super::header::{Header, RECORD, parse_unsigned};
use super::pax::{Records, parse_decimal};
use super::{Content, damaged};
use crate::failure::{Failure, Result};
use std::io::Read;

const MAX_REGIONS: usize = 1 << 20;
const MAX_DIGITS: usize = 20;

fn read_record(source: &mut impl Read) -> Result<[u8; RECORD]> {
    let mut record = [0; RECORD];
    source.read_exact(&mut record).map_err(Failure::from_input)?;
    Ok(record)
}

fn too_many_regions() -> Failure {
    Failure::invalid(format!("a sparse file has more than {MAX_REGIONS} parts"))
}

/// `numbers` alternate between offsets and lengths.
fn content_of(size: u64, numbers: &[u64]) -> Result<Content> {
    let (mut regions, mut end) = (Vec::new(), 0);
    for pair in numbers.chunks(2) {
        let &[offset, length] = pair else { return Err(damaged()) };
        end = offset.checked_add(length).filter(|next| end <= offset && *next <= size).ok_or_else(damaged)?;
        regions.push(offset..end);
    }
    Ok(Content { size, regions })
}

/// Type `S`: the map is in the header, and goes on in records before the data.
pub fn read_gnu(header: &Header, source: &mut impl Read) -> Result<Content> {
    let mut numbers = Vec::new();
    let mut table = header.0[386..483].to_vec();
    loop {
        for slot in table.chunks_exact(24).take_while(|slot| slot[0] != 0) {
            numbers.extend([parse_unsigned::<u64>(&slot[..12])?, parse_unsigned(&slot[12..])?]);
        }
        if table.last() == Some(&0) {
            return content_of(header.number(483..495)?, &numbers);
        }
        if numbers.len() > 2 * MAX_REGIONS {
            return Err(too_many_regions());
        }
        table = read_record(source)?[..505].to_vec();
    }
}

/// Version 1.0: the data begins with a count and the map, one number a line, padded to a record.
fn read_map_in_data(data: &mut impl Read) -> Result<Vec<u64>> {
    let (mut numbers, mut digits): (Vec<u64>, Vec<u8>) = Default::default();
    loop {
        for byte in read_record(data)? {
            if byte != b'\n' {
                digits.push(byte);
                if digits.len() > MAX_DIGITS {
                    return Err(damaged());
                }
                continue;
            }
            numbers.push(parse_decimal(&std::mem::take(&mut digits))?);
            if numbers[0] > MAX_REGIONS as u64 {
                return Err(too_many_regions());
            }
            if numbers.len() as u64 == 1 + 2 * numbers[0] {
                return Ok(numbers.split_off(1));
            }
        }
    }
}

/// Nothing if the records do not describe a sparse file.
pub fn read_pax(records: &Records, data: &mut impl Read) -> Result<Option<Content>> {
    let Some(size) = records.get("GNU.sparse.realsize").or(records.get("GNU.sparse.size")) else { return Ok(None) };
    let numbers = if records.get("GNU.sparse.major") == Some(b"1") {
        read_map_in_data(data)?
    } else if let Some(map) = records.get("GNU.sparse.map") {
        map.split(|byte| *byte == b',').map(parse_decimal).collect::<Result<_>>()?
    } else {
        let pairs = records.all("GNU.sparse.offset").zip(records.all("GNU.sparse.numbytes"));
        pairs.flat_map(<[_; 2]>::from).map(parse_decimal).collect::<Result<_>>()?
    };
    content_of(parse_decimal(size)?, &numbers).map(Some)
}
