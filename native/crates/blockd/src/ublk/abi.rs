//! As much of the kernel's `ublk_cmd.h` as is used. `libublk` needs libclang to build, and keeps a buffer for every
//! possible request of every device.

use nix::{request_code_read, request_code_readwrite};

const fn asking(number: u8) -> u32 {
    request_code_read!(b'u', number, size_of::<ControlCommand>()) as u32
}

const fn changing(number: u8) -> u32 {
    request_code_readwrite!(b'u', number, size_of::<ControlCommand>()) as u32
}

pub const GET_DEV_INFO: u32 = asking(0x02);
pub const ADD_DEV: u32 = changing(0x04);
pub const DEL_DEV: u32 = changing(0x05);
pub const START_DEV: u32 = changing(0x06);
pub const STOP_DEV: u32 = changing(0x07);
pub const SET_PARAMS: u32 = changing(0x08);
pub const GET_PARAMS: u32 = asking(0x09);
pub const START_USER_RECOVERY: u32 = changing(0x10);
pub const END_USER_RECOVERY: u32 = changing(0x11);

pub const FETCH_REQ: u32 = request_code_readwrite!(b'u', 0x20, size_of::<IoCommand>()) as u32;
pub const COMMIT_AND_FETCH_REQ: u32 = request_code_readwrite!(b'u', 0x21, size_of::<IoCommand>()) as u32;

pub const F_USER_RECOVERY: u64 = 1 << 3;
pub const F_USER_RECOVERY_REISSUE: u64 = 1 << 4;
pub const F_CMD_IOCTL_ENCODE: u64 = 1 << 6;
pub const F_USER_COPY: u64 = 1 << 7;

pub const OP_READ: u8 = 0;
pub const OP_WRITE: u8 = 1;
pub const OP_FLUSH: u8 = 2;
pub const OP_DISCARD: u8 = 3;
pub const OP_WRITE_ZEROES: u8 = 5;

pub const ATTR_VOLATILE_CACHE: u32 = 1 << 2;
pub const PARAM_TYPE_BASIC: u32 = 1 << 0;
pub const PARAM_TYPE_DISCARD: u32 = 1 << 1;

pub const ANY_DEVICE: u32 = u32::MAX;
pub const NO_QUEUE: u16 = u16::MAX;

/// Where the data of a request in the first queue is read or written on the character device.
pub fn data_position(tag: u16) -> u64 {
    0x8000_0000 + (u64::from(tag) << 25)
}

/// `ublksrv_ctrl_cmd`
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct ControlCommand {
    pub dev_id: u32,
    pub queue_id: u16,
    pub len: u16,
    pub addr: u64,
    pub data: u64,
    pub unused: u64,
}

/// `ublksrv_ctrl_dev_info`
#[repr(C)]
#[derive(Default)]
pub struct DeviceInfo {
    pub nr_hw_queues: u16,
    pub queue_depth: u16,
    pub state: u16,
    pub pad0: u16,
    pub max_io_buf_bytes: u32,
    pub dev_id: u32,
    pub ublksrv_pid: i32,
    pub pad1: u32,
    pub flags: u64,
    /// The kernel keeps this for the server, and never looks at it.
    pub ublksrv_flags: u64,
    pub unused: [u64; 3],
}

/// `ublk_params`, up to the end of its `devt` part.
#[repr(C)]
#[derive(Default)]
pub struct Params {
    pub len: u32,
    pub types: u32,

    pub attrs: u32,
    pub logical_bs_shift: u8,
    pub physical_bs_shift: u8,
    pub io_opt_shift: u8,
    pub io_min_shift: u8,
    pub max_sectors: u32,
    pub chunk_sectors: u32,
    pub dev_sectors: u64,
    pub virt_boundary_mask: u64,

    pub discard_alignment: u32,
    pub discard_granularity: u32,
    pub max_discard_sectors: u32,
    pub max_write_zeroes_sectors: u32,
    pub max_discard_segments: u16,
    pub reserved0: u16,

    pub char_major: u32,
    pub char_minor: u32,
    pub disk_major: u32,
    pub disk_minor: u32,
    pub padding: u32,
}

/// `ublksrv_io_desc`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IoDescriptor {
    /// The operation is the lowest byte.
    pub op_flags: u32,
    pub nr_sectors: u32,
    pub start_sector: u64,
    pub addr: u64,
}

/// `ublksrv_io_cmd`
#[repr(C)]
#[derive(Default)]
pub struct IoCommand {
    pub q_id: u16,
    pub tag: u16,
    pub result: i32,
    /// Zero, with `F_USER_COPY`.
    pub addr: u64,
}

const _: () = assert!(size_of::<DeviceInfo>() == 64 && size_of::<Params>() == 80 && size_of::<IoDescriptor>() == 24);

impl ControlCommand {
    pub fn encode(self) -> [u8; 80] {
        // SAFETY: the struct is integers without padding.
        let bytes = unsafe { std::mem::transmute::<Self, [u8; 32]>(self) };
        let mut padded = [0; 80];
        padded[..bytes.len()].copy_from_slice(&bytes);
        padded
    }
}

impl IoCommand {
    pub fn encode(self) -> [u8; 16] {
        // SAFETY: the struct is integers without padding.
        unsafe { std::mem::transmute::<Self, [u8; 16]>(self) }
    }
}
