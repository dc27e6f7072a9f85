//! The commands of `/dev/ublk-control`. Each has a ring of its own, since some wait for long.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::process;
use std::time::Duration;

use aenv_layers::SECTOR;
use io_uring::squeue::{Entry128, Flags};
use io_uring::types::{Fd, Timespec};
use io_uring::{IoUring, opcode};
use nix::libc::{self, dev_t};

use super::abi::{self, ControlCommand, DeviceInfo, Params};
use crate::errors::{Context, unless_missing};

const CONTROL_DEVICE: &str = "/dev/ublk-control";
const DEVICE_LIST: &str = "/sys/class/ublk-char";

pub const QUEUE_DEPTH: u16 = 64;
const MAX_REQUEST_BYTES: u32 = 512 << 10;
const MAX_ZEROED_SECTORS: u32 = 1 << 21;

/// Requests outlive the serving process, and their data is copied only once a thread has room for it.
const FEATURES: u64 = abi::F_USER_RECOVERY | abi::F_USER_RECOVERY_REISSUE | abi::F_USER_COPY | abi::F_CMD_IOCTL_ENCODE;

const DELETION_WAIT: Duration = Duration::from_millis(100);

const COMMAND: u64 = 1;

pub struct DeviceNumbers {
    pub character: dev_t,
    /// Zero until the device is started.
    pub block: dev_t,
}

/// Makes a device that has no disk yet, and returns its id. The kernel keeps `owner` with it.
pub fn add(owner: u64) -> io::Result<u32> {
    let mut info = DeviceInfo {
        nr_hw_queues: 1,
        queue_depth: QUEUE_DEPTH,
        max_io_buf_bytes: MAX_REQUEST_BYTES,
        dev_id: abi::ANY_DEVICE,
        flags: FEATURES,
        ublksrv_flags: owner,
        ..DeviceInfo::default()
    };
    match exchange(abi::ADD_DEV, abi::ANY_DEVICE, &mut info) {
        Err(error) if error.raw_os_error() == Some(libc::EACCES) => {
            let message = "the kernel allows no more ublk devices; raise /sys/module/ublk_drv/parameters/ublks_max";
            return Err(io::Error::new(ErrorKind::QuotaExceeded, message));
        }
        outcome => outcome.context("cannot add a ublk device")?,
    }
    // The kernel answers with the features that it knows.
    if info.flags & FEATURES != FEATURES {
        remove(info.dev_id)?;
        return Err(io::Error::other("this kernel's ublk driver is too old; it takes Linux 6.8"));
    }
    Ok(info.dev_id)
}

/// Gives a device its disk. Its queue must be waiting for requests.
pub fn start(id: u32, bytes: u64) -> io::Result<()> {
    let sector_shift = SECTOR.ilog2() as u8;
    let mut params = Params {
        len: size_of::<Params>() as u32,
        types: abi::PARAM_TYPE_BASIC | abi::PARAM_TYPE_DISCARD,
        attrs: abi::ATTR_VOLATILE_CACHE,
        logical_bs_shift: sector_shift,
        physical_bs_shift: sector_shift,
        io_min_shift: sector_shift,
        io_opt_shift: aenv_layers::PAGE.ilog2() as u8,
        max_sectors: MAX_REQUEST_BYTES >> sector_shift,
        dev_sectors: bytes / SECTOR,
        discard_granularity: SECTOR as u32,
        max_discard_sectors: MAX_ZEROED_SECTORS,
        max_write_zeroes_sectors: MAX_ZEROED_SECTORS,
        max_discard_segments: 1,
        ..Params::default()
    };
    exchange(abi::SET_PARAMS, id, &mut params).context("cannot describe a ublk device")?;
    send(abi::START_DEV, as_server(id), None).context("cannot start a ublk device")
}

pub fn numbers(id: u32) -> io::Result<DeviceNumbers> {
    let mut params = Params { len: size_of::<Params>() as u32, ..Params::default() };
    exchange(abi::GET_PARAMS, id, &mut params).context("cannot look up a ublk device")?;
    Ok(DeviceNumbers {
        character: libc::makedev(params.char_major, params.char_minor),
        block: libc::makedev(params.disk_major, params.disk_minor),
    })
}

/// Fails with `ResourceBusy` until the kernel has let go of the dead process.
pub fn begin_recovery(id: u32) -> io::Result<()> {
    match send(abi::START_USER_RECOVERY, about(id), None) {
        // Older kernels say so if a process has died between this and its first fetch.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        outcome => outcome.context("cannot begin to recover its ublk device"),
    }
}

pub fn end_recovery(id: u32) -> io::Result<()> {
    send(abi::END_USER_RECOVERY, as_server(id), None).context("cannot recover its ublk device")
}

/// Fails the device's requests and deletes it. Not safe to repeat, since another device may then have the id.
pub fn remove(id: u32) -> io::Result<()> {
    // Deleting would stop it too, but under a lock that adding any device needs.
    send(abi::STOP_DEV, about(id), None).context(format_args!("cannot stop ublk device {id}"))?;
    loop {
        let Err(error) = send(abi::DEL_DEV, about(id), Some(DELETION_WAIT)) else { return Ok(()) };
        match error.raw_os_error() {
            // It is deleted. The kernel was only waiting for the last user to close it, which frees the id.
            Some(libc::EINTR) => return Ok(()),
            // The time ran out before the command began.
            Some(libc::ECANCELED) => {}
            _ => return Err(error).context(format_args!("cannot delete ublk device {id}")),
        }
    }
}

/// The ids of the devices that were added for `owner`.
pub fn owned_by(owner: u64) -> io::Result<Vec<u32>> {
    let mut ids = Vec::new();
    for entry in unless_missing(fs::read_dir(DEVICE_LIST))?.into_iter().flatten() {
        let name = entry?.file_name();
        let Some(id) = name.to_str().and_then(|name| name.strip_prefix("ublkc")?.parse().ok()) else { continue };
        let mut info = DeviceInfo::default();
        // A device that has just gone, or that we may not ask about, is another's.
        if exchange(abi::GET_DEV_INFO, id, &mut info).is_ok() && info.ublksrv_flags == owner {
            ids.push(id);
        }
    }
    Ok(ids)
}

fn about(dev_id: u32) -> ControlCommand {
    ControlCommand { dev_id, queue_id: abi::NO_QUEUE, ..ControlCommand::default() }
}

fn as_server(id: u32) -> ControlCommand {
    ControlCommand { data: process::id().into(), ..about(id) }
}

/// A command for which the kernel reads or fills `payload`.
fn exchange<T>(operation: u32, id: u32, payload: &mut T) -> io::Result<()> {
    let (addr, len) = (std::ptr::from_mut(payload).expose_provenance() as u64, size_of::<T>() as u16);
    send(operation, ControlCommand { addr, len, ..about(id) }, None)
}

fn send(operation: u32, command: ControlCommand, limit: Option<Duration>) -> io::Result<()> {
    let control = File::options().read(true).write(true).open(CONTROL_DEVICE).context(CONTROL_DEVICE)?;
    let mut ring = IoUring::<Entry128>::builder().build(2).context("cannot use io_uring")?;
    let entry = opcode::UringCmd80::new(Fd(control.as_raw_fd()), operation).cmd(command.encode()).build();
    let limit = limit.map(Timespec::from);
    let entries = match &limit {
        Some(limit) => {
            vec![entry.user_data(COMMAND).flags(Flags::IO_LINK), opcode::LinkTimeout::new(limit).build().into()]
        }
        None => vec![entry.user_data(COMMAND)],
    };
    // SAFETY: the limit and the command's payload outlive this function, which returns only once the kernel has
    // finished the command, or has refused to take it.
    unsafe { ring.submission().push_multiple(&entries) }.map_err(io::Error::other)?;
    ring.submit()?;
    loop {
        if let Some(done) = ring.completion().find(|done| done.user_data() == COMMAND) {
            return if done.result() < 0 { Err(io::Error::from_raw_os_error(-done.result())) } else { Ok(()) };
        }
        // Nothing is left to submit, so this can only be interrupted.
        let _ = ring.submit_and_wait(1);
    }
}
