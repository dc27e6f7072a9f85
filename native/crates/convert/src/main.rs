//! Edits an ext4 file system in a file, so that the host's kernel never mounts one. src/host/images drives it.
//!
//! Each command prints one JSON object. A failure prints `{"failure": {"kind", "reason"}}`, exits with 1, and leaves a
//! disk that must be thrown away.

mod apply;
mod ext4;
mod failure;
mod input;
mod paths;
mod tar;
mod tree;

use ext4::{FileSystem, ROOT};
use failure::{Failure, Result};
use input::{BUFFER_BYTES, Input};
use serde_json::{Value, json};
use std::io::{self, BufReader};
use std::path::Path;
use std::process::ExitCode;
use tree::Tree;

const USAGE: &str = "usage:
  aenv-convert prepare <disk>                          empty and settle a new file system
  aenv-convert settle <disk>                           leave no inode tables to zero and no blocks kept for root
  aenv-convert inspect <disk>                          print the file system's size and use
  aenv-convert apply <disk> <max bytes> <max entries>  apply the layer on stdin: tar, plain, gzip or zstd";

fn apply(disk: &Path, max_bytes: u64, max_entries: u64) -> Result<Value> {
    let mut tree = Tree::new(FileSystem::open_for_editing(disk)?, max_entries)?;
    let mut archive = tar::Archive::new(BufReader::with_capacity(BUFFER_BYTES, Input::new(io::stdin(), max_bytes)?));
    apply::apply_layer(&mut tree, &mut archive, max_entries)?;
    let diff_id = archive.into_inner().into_inner().finish()?;
    tree.finish()?;
    Ok(json!({ "diffId": diff_id }))
}

/// Containers have no `/lost+found`, and e2fsck makes one when it needs it.
fn prepare(disk: &Path) -> Result<Value> {
    let mut tree = Tree::new(FileSystem::open_for_editing(disk)?, 0)?;
    tree.hide_contents(ROOT)?;
    tree.fs.mark_inode_tables_zeroed();
    tree.finish()?;
    Ok(json!({}))
}

fn settle(disk: &Path) -> Result<Value> {
    let mut fs = FileSystem::open(disk)?;
    fs.mark_inode_tables_zeroed();
    fs.drop_root_reserve();
    fs.finish()?;
    Ok(json!({}))
}

fn inspect(disk: &Path) -> Result<Value> {
    let summary = FileSystem::open(disk)?.summary();
    let bytes = |blocks: u64| blocks * u64::from(summary.block_size);
    Ok(json!({
        "bytes": bytes(summary.blocks),
        "freeBytes": bytes(summary.free_blocks),
        "usedInodes": summary.inodes.saturating_sub(summary.free_inodes),
        "groups": summary.groups,
        "groupsPerFlex": 1_u32 << summary.log_groups_per_flex.min(31),
        "groupBytes": bytes(summary.blocks_per_group.into()),
        "inodesPerGroup": summary.inodes_per_group,
        "inodeBytes": summary.inode_size,
        "clean": summary.clean,
    }))
}

fn run(arguments: &[&str]) -> Option<Result<Value>> {
    Some(match *arguments {
        ["prepare", disk] => prepare(Path::new(disk)),
        ["settle", disk] => settle(Path::new(disk)),
        ["inspect", disk] => inspect(Path::new(disk)),
        ["apply", disk, bytes, entries] => apply(Path::new(disk), bytes.parse().ok()?, entries.parse().ok()?),
        _ => return None,
    })
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Some(Ok(answer)) => {
            println!("{answer}");
            ExitCode::SUCCESS
        }
        Some(Err(Failure { kind, reason })) => {
            println!("{}", json!({ "failure": { "kind": kind, "reason": reason } }));
            ExitCode::FAILURE
        }
        None => {
            eprintln!("{USAGE}");
            ExitCode::from(2)
        }
    }
}
