//! Makes, moves and renames network devices.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};

use crate::error::check;

const VETH_INFO_PEER: u16 = 1;
const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();

/// Speaks to the network namespace in which it was opened.
pub struct Netlink(File);

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// An `ifinfomsg`, and the attributes after it. With an index of zero, the name says which device is meant.
fn device(index: u32, name: &CStr, attributes: &[Vec<u8>]) -> Vec<u8> {
    let name = attribute(libc::IFLA_IFNAME, name.to_bytes_with_nul());
    [&[0; 4][..], &index.to_ne_bytes(), &[0; 8], &name, &attributes.concat()].concat()
}

fn in_namespace(namespace: &File) -> Vec<u8> {
    attribute(libc::IFLA_NET_NS_FD, &namespace.as_raw_fd().to_ne_bytes())
}

impl Netlink {
    pub fn open() -> io::Result<Self> {
        let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { File::from_raw_fd(check(libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_ROUTE))?) }))
    }

    /// Its peer gets `mac`, and goes to `namespace`.
    pub fn add_veth(&self, (index, name): (u32, &CStr), peer: &CStr, mac: [u8; 6], namespace: &File) -> io::Result<()> {
        let peer = device(0, peer, &[attribute(libc::IFLA_ADDRESS, &mac), in_namespace(namespace)]);
        let data = attribute(libc::IFLA_INFO_DATA, &attribute(VETH_INFO_PEER, &peer));
        let info = attribute(libc::IFLA_LINKINFO, &[attribute(libc::IFLA_INFO_KIND, b"veth\0"), data].concat());
        self.ask(libc::RTM_NEWLINK, libc::NLM_F_CREATE | libc::NLM_F_EXCL, &device(index, name, &[info]))
    }

    pub fn move_device(&self, name: &CStr, namespace: &File, new_index: u32) -> io::Result<()> {
        let attributes = [in_namespace(namespace), attribute(libc::IFLA_NEW_IFINDEX, &new_index.to_ne_bytes())];
        self.ask(libc::RTM_SETLINK, 0, &device(0, name, &attributes))
    }

    pub fn rename(&self, name: &CStr, new_name: &CStr) -> io::Result<()> {
        // SAFETY: the name is terminated.
        let index = unsafe { libc::if_nametoindex(name.as_ptr()) };
        self.ask(libc::RTM_SETLINK, 0, &device(index, new_name, &[]))
    }

    fn ask(&self, kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
        let length = (HEADER_BYTES + body.len()) as u32;
        let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
        (&self.0).write_all(
            &[&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat(),
        )?;
        // The rest of the acknowledgement repeats the request, and is dropped.
        let mut answer = [0; HEADER_BYTES + 4];
        (&self.0).read_exact(&mut answer)?;
        let [.., a, b, c, d] = answer;
        match i32::from_ne_bytes([a, b, c, d]) {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(-errno)),
        }
    }
}
