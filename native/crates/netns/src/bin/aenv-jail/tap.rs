//! An unprivileged process may attach only to a tap device that it owns.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use crate::sys::check;

/// Where QEMU's command line expects it.
const QEMU_DESCRIPTOR: RawFd = 32;

pub struct Tap(File);

impl Tap {
    pub fn open(name: &str) -> io::Result<Self> {
        let device = File::options().read(true).write(true).open("/dev/net/tun")?;
        let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as libc::c_short;
        // SAFETY: the structure is plain data, for which zeros are valid.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_ifru.ifru_flags = flags;
        for (slot, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
            *slot = byte as libc::c_char;
        }
        // SAFETY: the call takes an `ifreq`, which outlives it.
        check(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &mut request) })?;
        Ok(Self(device))
    }

    /// For a VMM that opens the device by its name.
    pub fn give_to(self, user: u32) -> io::Result<()> {
        // SAFETY: the call takes a number.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TUNSETOWNER, libc::c_ulong::from(user)) })
    }

    /// This saves closing the device, which waits for the kernel.
    pub fn leave_open(self) -> io::Result<()> {
        // SAFETY: the call takes no pointer, and this program has too few files open to own that descriptor.
        check(unsafe { libc::dup2(self.0.as_raw_fd(), QEMU_DESCRIPTOR) })
    }
}
