//! Files, worked on as root. The user of a request decides only the home and the owner of what is created.

mod entry;
mod list;
mod pack;
mod stage;
mod transfer;
mod unpack;

use std::fs::{self, OpenOptions};
use std::io::{self, Read as _};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::{OpenOptionsExt, chown};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

pub use entry::{Describer, Entry};
pub use list::{List, Walk};
pub use pack::Pack;
pub use transfer::{Read, Write};
pub use unpack::Unpack;

use crate::call::{Reply, empty_reply, reply};
use crate::error::{Code, Context, Result, check};
use crate::tasks::blocking;
use crate::users::{Accounts, User};

const MAX_SETTINGS_BYTES: u64 = 16 << 20;

/// A path as some user means it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Place {
    path: String,
    user: String,
    /// The extended attributes that entries show and a write replaces. Without it, none.
    attribute_prefix: Option<String>,
}

pub struct Located {
    pub path: PathBuf,
    user: User,
    accounts: Accounts,
    attribute_prefix: Option<String>,
}

impl Place {
    pub fn locate(self) -> Result<Located> {
        let accounts = Accounts::load();
        let user = accounts.resolve(&self.user)?;
        Ok(Located {
            path: resolve_path(&self.path, &user.home),
            user,
            accounts,
            attribute_prefix: self.attribute_prefix,
        })
    }
}

impl Located {
    pub fn describer(&self) -> Describer {
        Describer::new(self.accounts.names(), self.attribute_prefix.clone())
    }

    pub fn expect_directory(&self) -> Result<()> {
        match found(fs::metadata(&self.path), &self.path)?.is_dir() {
            true => Ok(()),
            false => Err(Code::Invalid.error(format!("path '{}' is not a directory", self.path.display()))),
        }
    }

    fn owner(&self) -> Owner {
        (self.user.uid, self.user.gid)
    }
}

/// A uid and a gid.
type Owner = (u32, u32);

/// Relative paths and `~` start at `home`. `..` is resolved by name, without looking at links.
pub fn resolve_path(path: &str, home: &str) -> PathBuf {
    let path = if path == "~" { "" } else { path.strip_prefix("~/").map_or(path, |rest| rest.trim_start_matches('/')) };
    let mut resolved = PathBuf::from("/");
    for component in Path::new(home).join(path).components() {
        match component {
            Component::Normal(name) => resolved.push(name),
            Component::ParentDir => drop(resolved.pop()),
            _ => {}
        }
    }
    resolved
}

/// A small text file under /etc, or nothing. A user may have put anything there, even a pipe.
pub fn read_settings(path: &str) -> String {
    let mut bytes = Vec::with_capacity(4096);
    if let Ok(file) = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path) {
        let _ = file.take(MAX_SETTINGS_BYTES).read_to_end(&mut bytes);
    }
    String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}

/// A volume reports a failed write only when a descriptor is closed, and dropping a `File` would ignore that.
fn confirm_written(file: &fs::File) -> io::Result<()> {
    // SAFETY: the descriptor is a new one, which nothing else owns.
    check(unsafe { libc::close(file.try_clone()?.into_raw_fd()) }).map(drop)
}

fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// The result of looking at a path that should exist. What is below a file does not.
fn found<T>(result: io::Result<T>, path: &Path) -> Result<T> {
    match result {
        Err(error) if is_missing(&error) => {
            Err(Code::NotFound.error(format!("path '{}' does not exist", path.display())))
        }
        result => result.doing("read", path),
    }
}

/// Creates `path` and what is missing above it.
fn create_directories(path: &Path, (uid, gid): Owner) -> Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|ancestor| !ancestor.is_dir()).collect();
    for directory in missing.into_iter().rev() {
        match fs::create_dir(directory) {
            Ok(()) => chown(directory, Some(uid), Some(gid)).doing("set the owner of", directory)?,
            // Another call got there first.
            Err(_) if directory.is_dir() => {}
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                return Err(Code::Invalid.error(format!("path '{}' is not a directory", directory.display())));
            }
            failure => failure.doing("create", directory)?,
        }
    }
    Ok(())
}

fn create_parents(path: &Path, owner: Owner) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| create_directories(parent, owner))
}

pub async fn stat(place: Place) -> Result<Reply> {
    blocking(move || {
        let place = place.locate()?;
        reply(&place.describer().describe(&place.path)?)
    })
    .await
}

pub async fn make_directory(place: Place) -> Result<Reply> {
    blocking(move || {
        let place = place.locate()?;
        if place.path.is_dir() {
            return Err(Code::Exists.error(format!("directory '{}' already exists", place.path.display())));
        }
        create_directories(&place.path, place.owner())?;
        reply(&place.describer().describe(&place.path)?)
    })
    .await
}

pub async fn remove(place: Place) -> Result<Reply> {
    blocking(move || {
        let path = place.locate()?.path;
        if path.parent().is_none() {
            return Err(Code::Invalid.error("the root directory cannot be removed"));
        }
        let is_directory = fs::symlink_metadata(&path).is_ok_and(|found| found.is_dir());
        match if is_directory { fs::remove_dir_all(&path) } else { fs::remove_file(&path) } {
            Err(error) if is_missing(&error) => {}
            result => result.doing("remove", &path)?,
        }
        empty_reply()
    })
    .await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Move {
    at: Place,
    to: String,
}

impl Move {
    pub async fn run(self) -> Result<Reply> {
        blocking(move || {
            let source = self.at.locate()?;
            let destination = resolve_path(&self.to, &source.user.home);
            found(fs::symlink_metadata(&source.path), &source.path)?;
            create_parents(&destination, source.owner())?;
            fs::rename(&source.path, &destination)
                .doing(&format!("move '{}' to", source.path.display()), &destination)?;
            reply(&source.describer().describe(&destination)?)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_start_at_the_home_and_never_climb_above_the_root() {
        for (path, expected) in [
            ("", "/home/ann"),
            ("~", "/home/ann"),
            ("~//a/", "/home/ann/a"),
            ("~bob", "/home/ann/~bob"),
            ("./a/../b", "/home/ann/b"),
            ("../../../../etc", "/etc"),
            ("//tmp/./x", "/tmp/x"),
        ] {
            assert_eq!(resolve_path(path, "/home/ann").as_os_str(), expected);
        }
    }
}
