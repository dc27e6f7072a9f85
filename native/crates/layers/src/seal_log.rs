//! Which layers a disk has sealed.
//!
//! A disk's writable layers are numbered from 0. A line `<number> <uuid>` is logged before a seal, and the seal takes
//! effect when the data file leaves the disk's folder. So a line whose data file is still there counts for nothing.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use uuid::Uuid;

use crate::writable::Paths;

fn log_path(folder: &Path) -> PathBuf {
    folder.join("seals")
}

pub fn writable_paths(folder: &Path, number: usize) -> Paths {
    Paths { data: folder.join(format!("{number}.data")), journal: folder.join(format!("{number}.journal")) }
}

pub fn announce(folder: &Path, number: usize, uuid: Uuid) -> io::Result<()> {
    let mut log = File::options().append(true).create(true).open(log_path(folder))?;
    // The line break comes first, to end a line that was torn.
    log.write_all(format!("\n{number} {uuid}").as_bytes())
}

/// Oldest first. Their count is the number of the current writable layer.
pub fn sealed(folder: &Path) -> io::Result<Vec<Uuid>> {
    let log = match fs::read_to_string(log_path(folder)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        log => log?,
    };
    let mut sealed = Vec::new();
    for (number, uuid) in log.lines().filter_map(parse_line) {
        sealed.truncate(number);
        sealed.push(uuid);
    }
    if !sealed.is_empty() && writable_paths(folder, sealed.len() - 1).data.try_exists()? {
        sealed.pop();
    }
    Ok(sealed)
}

fn parse_line(line: &str) -> Option<(usize, Uuid)> {
    let (number, uuid) = line.split_once(' ')?;
    Some((number.parse().ok()?, uuid.parse().ok()?))
}
