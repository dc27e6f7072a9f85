//! An inode as it lies on disk.

use super::BLOCK;

pub type Ino = u32;
pub const ROOT: Ino = 2;

const INDEX_FLAG: u32 = 0x1000;
const EXTENTS_FLAG: u32 = 0x8_0000;
const TYPE_MASK: u16 = 0o170_000;

/// The values are those of a directory entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileType {
    Regular = 1,
    Directory = 2,
    CharDevice = 3,
    BlockDevice = 4,
    Fifo = 5,
    Socket = 6,
    Symlink = 7,
}

impl FileType {
    pub fn from_code(code: u8) -> Option<Self> {
        use FileType::*;
        [Regular, Directory, CharDevice, BlockDevice, Fifo, Socket, Symlink].into_iter().find(|it| *it as u8 == code)
    }

    fn mode_bits(self) -> u16 {
        match self {
            Self::Fifo => 0o010_000,
            Self::CharDevice => 0o020_000,
            Self::Directory => 0o040_000,
            Self::BlockDevice => 0o060_000,
            Self::Regular => 0o100_000,
            Self::Symlink => 0o120_000,
            Self::Socket => 0o140_000,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Time {
    pub seconds: u64,
    pub nanoseconds: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attributes {
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub modified: Time,
}

#[repr(C)]
#[derive(Clone, Default, PartialEq)]
pub struct Inode {
    mode: u16,
    uid_low: u16,
    size_low: u32,
    /// Accessed, changed and modified.
    times: [u32; 3],
    deleted_time: u32,
    gid_low: u16,
    pub links: u16,
    sectors_low: u32,
    flags: u32,
    version_low: u32,
    /// The root of the extent tree, a short link's target or a device's number.
    pub map: [u32; 15],
    generation: u32,
    xattr_block_low: u32,
    size_high: u32,
    fragment: u32,
    sectors_high: u16,
    xattr_block_high: u16,
    uid_high: u16,
    gid_high: u16,
    checksum_low: u16,
    reserved: u16,
    extra_size: u16,
    checksum_high: u16,
    time_extras: [u32; 3],
    created_time: [u32; 2],
    version_high: u32,
    project: u32,
    inline_xattrs: [u32; 24],
}

pub const INODE_BYTES: usize = 256;
const EXTRA_BYTES: u16 = 32;
const MODIFIED_EXTRA_END: u16 = 12;
const _: () = assert!(size_of::<Inode>() == INODE_BYTES && cfg!(target_endian = "little"));

impl Inode {
    pub fn new(file_type: FileType, attributes: &Attributes) -> Self {
        let mut inode = Self { mode: file_type.mode_bits(), links: 1, extra_size: EXTRA_BYTES, ..Self::default() };
        inode.set_attributes(attributes);
        inode
    }

    pub fn set_attributes(&mut self, attributes: &Attributes) {
        let is_symlink = self.mode & TYPE_MASK == FileType::Symlink.mode_bits();
        self.mode = self.mode & TYPE_MASK | if is_symlink { 0o777 } else { attributes.permissions };
        (self.uid_low, self.uid_high) = (attributes.uid as u16, (attributes.uid >> 16) as u16);
        (self.gid_low, self.gid_high) = (attributes.gid as u16, (attributes.gid >> 16) as u16);

        // The low word is signed, and two extra bits count its overflows, which lasts until the year 2446.
        let seconds = attributes.modified.seconds.min((3 << 32) + i32::MAX as u64);
        let extra = attributes.modified.nanoseconds << 2 | ((seconds + (1 << 31)) >> 32) as u32;
        self.times = [seconds as u32; 3];
        if self.extra_size >= EXTRA_BYTES {
            self.time_extras = [extra; 3];
            self.created_time = [seconds as u32, extra];
        }
    }

    /// A time before 1970 becomes 1970, as it does under Docker.
    pub fn attributes(&self) -> Attributes {
        let extra = if self.extra_size >= MODIFIED_EXTRA_END { self.time_extras[1] } else { 0 };
        let seconds = i64::from(self.times[2] as i32) + (i64::from(extra & 3) << 32);
        let nanoseconds = (extra >> 2).min(999_999_999);
        Attributes {
            permissions: self.mode & !TYPE_MASK,
            uid: u32::from(self.uid_high) << 16 | u32::from(self.uid_low),
            gid: u32::from(self.gid_high) << 16 | u32::from(self.gid_low),
            modified: u64::try_from(seconds).map_or(Time::default(), |seconds| Time { seconds, nanoseconds }),
        }
    }

    /// None for an inode that has no name.
    pub fn file_type(&self) -> Option<FileType> {
        (1..8).filter_map(FileType::from_code).find(|it| self.links > 0 && it.mode_bits() == self.mode & TYPE_MASK)
    }

    /// Its type, permissions, user and group.
    pub fn access(&self) -> [u16; 5] {
        [self.mode, self.uid_low, self.uid_high, self.gid_low, self.gid_high]
    }

    /// Differs once the inode's number has gone to another file.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    pub fn size(&self) -> u64 {
        u64::from(self.size_high) << 32 | u64::from(self.size_low)
    }

    pub fn set_size(&mut self, bytes: u64) {
        (self.size_low, self.size_high) = (bytes as u32, (bytes >> 32) as u32);
    }

    /// Its major and minor number.
    pub fn device(&self) -> (u32, u32) {
        match self.map {
            [0, wide, ..] => (wide >> 8 & 0xfff, wide & 0xff | wide >> 12 & !0xff),
            [narrow, ..] => (narrow >> 8 & 0xff, narrow & 0xff),
        }
    }

    pub fn set_device(&mut self, major: u32, minor: u32) {
        if major < 256 && minor < 256 {
            self.map[0] = major << 8 | minor;
        } else {
            self.map[1] = minor & 0xff | (major & 0xfff) << 8 | (minor & !0xff) << 12;
        }
    }

    pub(super) fn set_extent_root(&mut self, root: [u32; 15], data_blocks: u64) {
        let has_xattr_block = self.xattr_block_low != 0 || self.xattr_block_high != 0;
        let sectors = (data_blocks + u64::from(has_xattr_block)) * (BLOCK as u64 / 512);
        (self.sectors_low, self.sectors_high) = (sectors as u32, (sectors >> 32) as u16);
        self.flags |= EXTENTS_FLAG;
        self.map = root;
    }

    pub(super) fn set_indexed(&mut self, indexed: bool) {
        self.flags = self.flags & !INDEX_FLAG | if indexed { INDEX_FLAG } else { 0 };
    }

    pub(super) fn clear_inline_xattrs(&mut self) {
        self.extra_size = EXTRA_BYTES;
        self.inline_xattrs.fill(0);
    }
}
