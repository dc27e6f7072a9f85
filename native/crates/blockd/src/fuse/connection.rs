use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use fuse_backend_rs::api::filesystem::{FileSystem, FsOptions};
use fuse_backend_rs::api::server::Server;
use fuse_backend_rs::transport::{FuseBuf, FuseDevWriter, Reader};
use nix::mount::MsFlags;
use nix::unistd::{getegid, geteuid};

use crate::errors::Context;

const DEVICE: &str = "/dev/fuse";

/// Room for the largest request or reply: 1 MiB of data, and headers.
pub const MESSAGE_BYTES: usize = (1 << 20) + 4096;

nix::ioctl_read!(clone_connection, 229, 0, u32);

/// The file system as far as the first request, which settles what both sides can do.
#[derive(Default)]
struct Handshake {
    kernel_resends: AtomicBool,
}

impl FileSystem for &Handshake {
    type Inode = u64;
    type Handle = u64;

    fn init(&self, offered: FsOptions) -> io::Result<FsOptions> {
        self.kernel_resends.store(offered.contains(FsOptions::HAS_RESEND), Ordering::Relaxed);
        Ok(FsOptions::ASYNC_READ
            | FsOptions::ASYNC_DIO
            | FsOptions::BIG_WRITES
            | FsOptions::MAX_PAGES
            | FsOptions::PARALLEL_DIROPS
            | FsOptions::EXPLICIT_INVAL_DATA)
    }
}

/// Mounts and shakes hands. Returns the connection's descriptor, and whether the kernel can resend requests.
pub fn mount(mount_point: &Path) -> io::Result<(File, bool)> {
    let device = open_device().context("cannot open /dev/fuse; load the fuse module")?;
    let (fd, user, group) = (device.as_raw_fd(), geteuid(), getegid());
    let options = format!("fd={fd},rootmode=40000,user_id={user},group_id={group},allow_other");
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOATIME;
    nix::mount::mount(Some("aenv"), mount_point, Some("fuse.aenv"), flags, Some(options.as_str()))
        .context("cannot mount a FUSE file system")?;

    let (connection, handshake) = (Connection { device }, Handshake::default());
    let mut request = vec![0; MESSAGE_BYTES];
    let length = connection.receive(&mut request)?;
    connection.answer(&Server::new(&handshake), &mut request[..length], &mut [0; 4096])?;
    Ok((connection.device, handshake.kernel_resends.into_inner()))
}

fn open_device() -> io::Result<File> {
    File::options().read(true).write(true).open(DEVICE)
}

pub struct Connection {
    device: File,
}

impl Connection {
    /// Takes up the keeper's connection, whose last serving process may have died with requests unanswered.
    pub fn resume(keepers: File, resend: bool) -> io::Result<Self> {
        if resend {
            let connection = Self { device: keepers };
            connection.notify(|server, writer| server.notify_resend(writer))?;
            return Ok(connection);
        }
        // Requests read from a clone fail when it is closed. On the keeper's descriptor they would hang for ever.
        let device = open_device()?;
        let mut original = keepers.as_raw_fd() as u32;
        // SAFETY: the call only reads the number in `original`, which outlives it.
        unsafe { clone_connection(device.as_raw_fd(), &mut original) }.context("cannot clone the FUSE connection")?;
        Ok(Self { device })
    }

    pub fn receive(&self, request: &mut [u8]) -> io::Result<usize> {
        (&self.device).read(request)
    }

    pub fn answer<F: FileSystem + Sync>(
        &self,
        server: &Server<F>,
        request: &mut [u8],
        reply: &mut [u8],
    ) -> io::Result<()> {
        let reader = Reader::<()>::from_fuse_buffer(FuseBuf::new(request)).map_err(failure)?;
        let writer = FuseDevWriter::new(self.device.as_raw_fd(), reply).map_err(failure)?;
        server.handle_message(reader, writer.into(), None, None).map(drop).map_err(failure)
    }

    /// Drops a name from the kernel's cache, and with it the file's pages once nobody has it open.
    pub fn forget_entry(&self, folder: u64, name: &str) {
        let Ok(name) = CString::new(name) else { return };
        // The kernel refuses if it never knew the name.
        let _ = self.notify(|server, writer| server.notify_inval_entry(writer, folder, &name));
    }

    /// Drops a range of a file from the page cache, and from the mappings that share it.
    pub fn forget_pages(&self, inode: u64, offset: u64, length: u64) {
        let _ = self.notify(|server, writer| server.notify_inval_inode(writer, inode, offset, length));
    }

    fn notify<T>(
        &self,
        send: impl FnOnce(&Server<&Handshake>, FuseDevWriter) -> fuse_backend_rs::Result<T>,
    ) -> io::Result<T> {
        let mut message = [0; 256];
        let writer = FuseDevWriter::new(self.device.as_raw_fd(), &mut message).map_err(failure)?;
        // Notifications do not involve the file system, so any will do.
        send(&Server::new(&Handshake::default()), writer).map_err(failure)
    }
}

fn failure(error: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("FUSE: {error}"))
}
