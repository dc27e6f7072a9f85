use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::buffer::spare_capacity;
use serde::Serialize;

use super::found;
use crate::error::Result;
use crate::users::Names;

/// The kernel's limit, both for a list of names and for a value.
const MAX_ATTRIBUTE_BYTES: usize = 64 << 10;

/// What is at a path, without following a link. Bytes that are not UTF-8 become U+FFFD.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    path: String,
    /// The type and the permissions, as `stat` gives them.
    mode: u32,
    size: u64,
    uid: u32,
    gid: u32,
    owner: String,
    group: String,
    modified_ms: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    link: Option<Link>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    attributes: BTreeMap<String, String>,
}

#[derive(Serialize)]
struct Link {
    /// As it is stored.
    text: String,
    /// Absolute, with every link on the way resolved. This and the mode are null for a link that leads nowhere.
    resolved: Option<String>,
    mode: Option<u32>,
}

impl Entry {
    pub fn is_directory(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFDIR
    }
}

pub struct Describer {
    names: Names,
    attribute_prefix: Option<String>,
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

impl Describer {
    pub fn new(names: Names, attribute_prefix: Option<String>) -> Self {
        Self { names, attribute_prefix }
    }

    pub fn describe(&self, path: &Path) -> Result<Entry> {
        let metadata = found(fs::symlink_metadata(path), path)?;
        let link = metadata.is_symlink().then(|| Link {
            text: text(&fs::read_link(path).unwrap_or_default()),
            resolved: fs::canonicalize(path).ok().map(|resolved| text(&resolved)),
            mode: fs::metadata(path).ok().map(|target| target.mode()),
        });
        Ok(Entry {
            path: text(path),
            mode: metadata.mode(),
            size: metadata.len(),
            uid: metadata.uid(),
            gid: metadata.gid(),
            owner: self.names.user(metadata.uid()),
            group: self.names.group(metadata.gid()),
            modified_ms: metadata.mtime().saturating_mul(1000).saturating_add(metadata.mtime_nsec() / 1_000_000),
            link,
            attributes: self.attributes(path),
        })
    }

    fn attributes(&self, path: &Path) -> BTreeMap<String, String> {
        let Some(prefix) = &self.attribute_prefix else { return BTreeMap::new() };
        let as_text =
            |(name, value): (String, Vec<u8>)| (name[prefix.len()..].into(), String::from_utf8_lossy(&value).into());
        attributes(path, prefix).into_iter().map(as_text).collect()
    }
}

/// The extended attributes whose names start with `prefix`, following a link.
pub fn attributes(path: &Path, prefix: &str) -> Vec<(String, Vec<u8>)> {
    // Asking for the size first spares the kernel a large buffer for the many files that have none.
    let Ok(size @ 1..) = rustix::fs::listxattr_query(path) else { return Vec::new() };
    let mut names = Vec::with_capacity(size + 1024);
    let _ = rustix::fs::listxattr(path, spare_capacity(&mut names));
    let names = names.split(|byte| *byte == 0).filter_map(|name| str::from_utf8(name).ok());
    let read = |name: &str| {
        let mut value = Vec::with_capacity(MAX_ATTRIBUTE_BYTES);
        rustix::fs::getxattr(path, name, spare_capacity(&mut value)).ok()?;
        value.shrink_to_fit();
        Some((name.to_owned(), value))
    };
    names.filter(|name| !name.is_empty() && name.starts_with(prefix)).filter_map(read).collect()
}
