//! A file's attributes, as NFS states and sets them.

use nfs3_types::nfs3::{
    Nfs3Option, fattr3, ftype3, nfs_fh3, nfstime3, post_op_attr, sattr3, set_atime, set_mtime, specdata3, wcc_attr,
    wcc_data,
};
use nfs3_types::xdr_codec::Opaque;
use rustix::fs::{FileType, Statx, StatxTimestamp, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use rustix::io::Errno;

use super::xdr::option;
use crate::caller::Caller;
use crate::error::Result;
use crate::node::{self, Node, kind};
use crate::volume::{Volume, Written};

/// No file system gives it to anything below its own root.
const ROOT_ID: u64 = 1;

pub fn time(time: StatxTimestamp) -> nfstime3 {
    nfstime3 { seconds: time.tv_sec.clamp(0, u32::MAX.into()) as u32, nseconds: time.tv_nsec }
}

/// A guest takes a file whose number has changed for another, so the root's must be the same in a copy of the folder.
pub fn file_id(volume: &Volume, inode: u64) -> u64 {
    if inode == volume.root.stat.stx_ino { ROOT_ID } else { inode }
}

pub fn attributes(volume: &Volume, stat: &Statx) -> fattr3 {
    let (high, low) = volume.id.as_u64_pair();
    fattr3 {
        type_: match kind(stat) {
            FileType::RegularFile => ftype3::NF3REG,
            FileType::Directory => ftype3::NF3DIR,
            FileType::Symlink => ftype3::NF3LNK,
            FileType::Fifo => ftype3::NF3FIFO,
            // Also a device that an operator has put there.
            _ => ftype3::NF3SOCK,
        },
        mode: u32::from(stat.stx_mode) & 0o7777,
        nlink: stat.stx_nlink,
        uid: stat.stx_uid,
        gid: stat.stx_gid,
        size: stat.stx_size,
        used: stat.stx_blocks.saturating_mul(512),
        rdev: specdata3 { specdata1: 0, specdata2: 0 },
        fsid: high ^ low,
        fileid: file_id(volume, stat.stx_ino),
        atime: time(stat.stx_atime),
        mtime: time(stat.stx_mtime),
        ctime: time(stat.stx_ctime),
    }
}

/// As they were when the node was opened.
pub fn known(volume: &Volume, node: &Node) -> post_op_attr {
    Nfs3Option::Some(attributes(volume, &node.stat))
}

pub fn current(volume: &Volume, node: &Node) -> post_op_attr {
    node::stat(node).map_or(Nfs3Option::None, |stat| Nfs3Option::Some(attributes(volume, &stat)))
}

/// Without the attributes from before: another host may have made a change too, which the guest would then miss.
pub fn changed(volume: &Volume, node: &Node) -> wcc_data {
    wcc_data { before: Nfs3Option::None, after: current(volume, node) }
}

/// With these the guest knows that the change was its own, and keeps its cache.
pub fn written(volume: &Volume, Written { before, after }: &Written) -> wcc_data {
    let before = wcc_attr { size: before.stx_size, mtime: time(before.stx_mtime), ctime: time(before.stx_ctime) };
    wcc_data { before: Nfs3Option::Some(before), after: Nfs3Option::Some(attributes(volume, after)) }
}

pub fn handle(volume: &Volume, node: &Node) -> Result<nfs_fh3> {
    Ok(nfs_fh3 { data: Opaque::owned(volume.handles.issue(node)?) })
}

fn given(time: nfstime3) -> Result<Timespec> {
    // Larger numbers mean something else to the kernel.
    if time.nseconds >= 1_000_000_000 {
        return Err(Errno::INVAL.into());
    }
    Ok(Timespec { tv_sec: time.seconds.into(), tv_nsec: time.nseconds.into() })
}

/// The guest's kernel has checked that the caller may write, which is enough for a length and for the present time.
pub fn apply(volume: &Volume, node: &Node, wanted: sattr3, caller: &Caller) -> Result<()> {
    let special = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
    let times = Timestamps {
        last_access: match wanted.atime {
            set_atime::DONT_CHANGE => special(UTIME_OMIT),
            set_atime::SET_TO_SERVER_TIME => special(UTIME_NOW),
            set_atime::SET_TO_CLIENT_TIME(time) => given(time)?,
        },
        last_modification: match wanted.mtime {
            set_mtime::DONT_CHANGE => special(UTIME_OMIT),
            set_mtime::SET_TO_SERVER_TIME => special(UTIME_NOW),
            set_mtime::SET_TO_CLIENT_TIME(time) => given(time)?,
        },
    };
    node.set_owner(option(wanted.uid), option(wanted.gid), caller)?;
    if let Some(mode) = option(wanted.mode) {
        node.set_mode(mode, caller)?;
    }
    if let Some(length) = option(wanted.size) {
        volume.truncate(node, length)?;
    }
    match (times.last_access.tv_nsec, times.last_modification.tv_nsec) {
        (UTIME_OMIT, UTIME_OMIT) => Ok(()),
        (UTIME_NOW | UTIME_OMIT, UTIME_NOW | UTIME_OMIT) => node.set_times(&times, &Caller::ROOT),
        _ => node.set_times(&times, caller),
    }
}
