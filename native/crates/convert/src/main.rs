//! Edits and reads ext4 file systems in files, so that the host's kernel never mounts one.
//!
//! Each command prints one JSON object. A failure prints `{"failure": {"kind", "reason"}}`, exits with 1, and leaves a
//! disk that must be thrown away.

mod apply;
mod confine;
mod diff;
mod export;
mod ext4;
mod failure;
mod input;
mod list;
mod paths;
mod tar;
mod tree;

use ext4::{FileSystem, FileType, ROOT};
use failure::{Failure, Result};
use input::{BUFFER_BYTES, Input};
use serde_json::{Value, json};
use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::FromRawFd;
use std::path::Path;
use std::process::ExitCode;
use tree::Tree;

const USAGE: &str = "usage:
  aenv-convert prepare <disk>                          empty and settle a new file system
  aenv-convert settle <disk>                           leave no inode tables to zero and no blocks kept for root
  aenv-convert inspect <disk>                          print the file system's size and use
  aenv-convert apply <disk> <max bytes> <max entries>  apply the layer on stdin: tar, plain, gzip or zstd
  aenv-convert diff <before> <after> paths|text        compare two disks; stdin has [path, written ranges] as JSON
  aenv-convert list <disk> <offset> <limit>            print a part of the directory whose path is on stdin
  aenv-convert read <disk> <offset> <length>           print a part of the file whose path is on stdin, in hex
  aenv-convert link <disk>                             print the first symbolic link on the path that is on stdin
  aenv-convert export <disk> [<image's disk>]          write a layer to descriptor 3; stdin has the request as JSON";

const READING_CPU_SECONDS: u64 = 120;
/// Enough to compress the largest layer.
const EXPORT_CPU_SECONDS: u64 = 3600;
const LAYER_DESCRIPTOR: i32 = 3;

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

/// The disks are a guest's, so nothing of them is read before this process is confined.
fn open_confined_for(cpu_seconds: u64, disks: &[&str]) -> Result<Vec<FileSystem>> {
    let files = disks.iter().map(File::open).collect::<io::Result<Vec<_>>>()?;
    confine::confine(cpu_seconds)?;
    files.into_iter().map(|file| FileSystem::on(file, false)).collect()
}

fn open_confined<const N: usize>(disks: [&str; N]) -> Result<Vec<FileSystem>> {
    open_confined_for(READING_CPU_SECONDS, &disks)
}

fn compare(before: &str, after: &str, with_text: bool) -> Result<Value> {
    let (under, written): (String, _) =
        serde_json::from_reader(BufReader::new(io::stdin())).map_err(io::Error::from)?;
    let disks = open_confined([before, after])?;
    diff::diff(&disks[0], &disks[1], &diff::Written(written), &under, with_text)
}

fn list(disk: &str, offset: usize, limit: usize) -> Result<Value> {
    let path = io::read_to_string(io::stdin())?;
    list::list(&open_confined([disk])?[0], &path, offset, limit)
}

fn read(disk: &str, offset: u64, length: u32) -> Result<Value> {
    let path = io::read_to_string(io::stdin())?;
    let fs = &open_confined([disk])?[0];
    let ino = fs.look_up(&path)?.ok_or(Failure { kind: "not-found", reason: "it does not exist".into() })?;
    let inode = fs.read_inode(ino)?;
    if inode.file_type() != Some(FileType::Regular) {
        return Err(Failure::invalid("it is not a regular file"));
    }
    let digits = fs.read_file(ino, offset, length)?.into_iter().flat_map(|byte| [byte >> 4, byte & 15]);
    let hex: String = digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect();
    Ok(json!({ "size": inode.size(), "hex": hex }))
}

/// `left` is how many of the path's names come after the link.
fn first_link(disk: &str) -> Result<Value> {
    let path = io::read_to_string(io::stdin())?;
    let fs = &open_confined([disk])?[0];
    let names = paths::split(path.as_bytes())?;
    let mut directory = ROOT;
    for (left, name) in (0..names.len()).rev().zip(names) {
        match fs.read_directory(directory)?.into_iter().find(|entry| *entry.0 == *name) {
            Some((_, ino, FileType::Directory)) => directory = ino,
            Some((_, ino, FileType::Symlink)) => {
                let target = fs.read_symlink(ino)?;
                return Ok(json!({ "link": { "left": left, "target": String::from_utf8_lossy(&target) } }));
            }
            _ => break,
        }
    }
    Ok(json!({}))
}

/// Lines of progress come before its answer.
fn export(disks: &[&str]) -> Result<Value> {
    // SAFETY: the call only reads the descriptor's flags.
    if unsafe { libc::fcntl(LAYER_DESCRIPTOR, libc::F_GETFD) } < 0 {
        return Err(Failure::failed(format!("descriptor {LAYER_DESCRIPTOR} is not open")));
    }
    // SAFETY: it is open, and this process has opened nothing yet, so it was inherited.
    let layer = unsafe { File::from_raw_fd(LAYER_DESCRIPTOR) };
    let request = export::Request::read(BufReader::new(io::stdin())).map_err(io::Error::from)?;
    let disks = open_confined_for(EXPORT_CPU_SECONDS, disks)?;
    export::export(&disks[0], disks.get(1), &request, layer)
}

fn run(arguments: &[&str]) -> Option<Result<Value>> {
    Some(match *arguments {
        ["prepare", disk] => prepare(Path::new(disk)),
        ["settle", disk] => settle(Path::new(disk)),
        ["inspect", disk] => inspect(Path::new(disk)),
        ["apply", disk, bytes, entries] => apply(Path::new(disk), bytes.parse().ok()?, entries.parse().ok()?),
        ["diff", before, after, shown @ ("paths" | "text")] => compare(before, after, shown == "text"),
        ["list", disk, offset, limit] => list(disk, offset.parse().ok()?, limit.parse().ok()?),
        ["read", disk, offset, length] => read(disk, offset.parse().ok()?, length.parse().ok()?),
        ["link", disk] => first_link(disk),
        ["export", ref disks @ ..] if matches!(disks.len(), 1 | 2) => export(disks),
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
