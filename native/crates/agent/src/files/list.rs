use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Describer, Entry, Place};
use crate::call::{Call, Reply, empty_reply};
use crate::error::{Context, Result};
use crate::tasks::blocking;

const BATCH_ENTRIES: usize = 128;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct List {
    at: Place,
    depth: usize,
}

/// Depth first and by name, without recursion: a tree may be deeper than a stack.
#[derive(Default)]
pub struct Walk {
    /// The open directories, each with its remaining names in reverse.
    levels: Vec<(PathBuf, Vec<OsString>)>,
}

impl Walk {
    /// Makes the contents of `directory` come next.
    pub fn enter(&mut self, directory: &Path) -> io::Result<()> {
        let mut names = fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
        names.sort_unstable_by(|a, b| b.cmp(a));
        self.levels.push((directory.into(), names));
        Ok(())
    }

    pub fn next_path(&mut self) -> Option<PathBuf> {
        loop {
            let (directory, names) = self.levels.last_mut()?;
            match names.pop() {
                Some(name) => return Some(directory.join(name)),
                None => self.levels.pop(),
            };
        }
    }
}

struct Listing {
    walk: Walk,
    describer: Describer,
    depth: usize,
}

impl Listing {
    /// What vanishes meanwhile is left out.
    fn next_batch(mut self) -> (Self, Vec<Entry>) {
        let mut batch = Vec::new();
        while batch.len() < BATCH_ENTRIES
            && let Some(path) = self.walk.next_path()
        {
            let Ok(entry) = self.describer.describe(&path) else { continue };
            if entry.is_directory() && self.walk.levels.len() < self.depth {
                let _ = self.walk.enter(&path);
            }
            batch.push(entry);
        }
        (self, batch)
    }
}

impl List {
    pub async fn run(self, call: &Call) -> Result<Reply> {
        let (mut listing, mut batch) = blocking(move || {
            let place = self.at.locate()?;
            place.expect_directory()?;
            let mut walk = Walk::default();
            walk.enter(&place.path).doing("list", &place.path)?;
            Ok(Listing { walk, describer: place.describer(), depth: self.depth }.next_batch())
        })
        .await?;
        loop {
            call.send_message(&batch).await?;
            if batch.len() < BATCH_ENTRIES {
                return empty_reply();
            }
            (listing, batch) = blocking(move || Ok(listing.next_batch())).await?;
        }
    }
}
