//! Lists one page of a directory.

use crate::ext4::{FileSystem, FileType};
use crate::failure::{Failure, Result};
use serde_json::{Value, json};

/// Directories come first, and then the names' bytes decide.
pub fn list(fs: &FileSystem, path: &str, offset: usize, limit: usize) -> Result<Value> {
    let ino = fs.look_up(path)?.ok_or(Failure { kind: "not-found", reason: "it does not exist".into() })?;
    if fs.read_inode(ino)?.file_type() != Some(FileType::Directory) {
        return Err(Failure::invalid("it is not a directory"));
    }
    let mut all = fs.read_directory(ino)?;
    all.sort_by(|a, b| (a.2 != FileType::Directory, &a.0).cmp(&(b.2 != FileType::Directory, &b.0)));
    let mut entries = Vec::new();
    for (name, ino, file_type) in all.iter().skip(offset).take(limit) {
        let (kind, size) = match file_type {
            FileType::Directory => ("directory", 0),
            FileType::Regular => ("file", fs.read_inode(*ino)?.size()),
            FileType::Symlink => ("link", 0),
            _ => ("other", 0),
        };
        entries.push(json!({ "name": String::from_utf8_lossy(name), "type": kind, "size": size }));
    }
    Ok(json!({ "entries": entries, "total": all.len() }))
}
