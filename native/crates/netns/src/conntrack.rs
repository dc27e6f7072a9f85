//! Asks the connection tracking of this thread's network namespace where a translated TCP connection was going.

use std::fs::File;
use std::io::{self, Error, Read, Write};
use std::net::SocketAddrV4;
use std::os::fd::FromRawFd;

// From linux/netfilter/nfnetlink_conntrack.h.
const GET_CONNECTION: u16 = (1 << 8) | 1;
const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const TUPLE_ADDRESSES: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const SOURCE_ADDRESS: u16 = 1;
const DESTINATION_ADDRESS: u16 = 2;
const PROTOCOL_NUMBER: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;

const NESTED: u16 = 1 << 15;
const NETLINK_HEADER_BYTES: usize = 16;
/// Netlink's and then netfilter's. An error has its number in the place of the second.
const HEADER_BYTES: usize = NETLINK_HEADER_BYTES + 4;

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NESTED, &attributes.concat())
}

/// The value of the attribute of that kind.
fn find(mut attributes: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let [a, b, c, d] = *attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes([c, d]) & !NESTED == kind {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

fn request(server: SocketAddrV4, client: SocketAddrV4) -> Vec<u8> {
    let addresses =
        [attribute(SOURCE_ADDRESS, &server.ip().octets()), attribute(DESTINATION_ADDRESS, &client.ip().octets())];
    let protocol = [
        attribute(PROTOCOL_NUMBER, &[libc::IPPROTO_TCP as u8]),
        attribute(SOURCE_PORT, &server.port().to_be_bytes()),
        attribute(DESTINATION_PORT, &client.port().to_be_bytes()),
    ];
    let tuple = nested(TUPLE_REPLY, &[nested(TUPLE_ADDRESSES, &addresses), nested(TUPLE_PROTOCOL, &protocol)]);
    let parts: [&[u8]; 6] = [
        &((HEADER_BYTES + tuple.len()) as u32).to_ne_bytes(),
        &GET_CONNECTION.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        // No sequence number and no sender: the socket serves this one request.
        &[0; 8],
        &[libc::AF_INET as u8, 0, 0, 0],
        &tuple,
    ];
    parts.concat()
}

fn destination_in(attributes: &[u8]) -> Option<SocketAddrV4> {
    let tuple = find(attributes, TUPLE_ORIGINAL)?;
    let address: [u8; 4] = find(find(tuple, TUPLE_ADDRESSES)?, DESTINATION_ADDRESS)?.try_into().ok()?;
    let port = find(find(tuple, TUPLE_PROTOCOL)?, DESTINATION_PORT)?.try_into().ok()?;
    Some(SocketAddrV4::new(address.into(), u16::from_be_bytes(port)))
}

/// `server` and `client` are the two ends after the translation.
pub fn original_destination(server: SocketAddrV4, client: SocketAddrV4) -> io::Result<SocketAddrV4> {
    // SAFETY: `socket` takes no pointer.
    let socket =
        unsafe { libc::socket(libc::AF_NETLINK, libc::SOCK_RAW | libc::SOCK_CLOEXEC, libc::NETLINK_NETFILTER) };
    if socket < 0 {
        return Err(Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let mut socket = unsafe { File::from_raw_fd(socket) };
    socket.write_all(&request(server, client))?;
    let mut answer = [0; 4096];
    let length = socket.read(&mut answer)?;
    if u16::from_ne_bytes([answer[4], answer[5]]) == libc::NLMSG_ERROR as u16 {
        let number = answer[NETLINK_HEADER_BYTES..HEADER_BYTES].try_into().expect("it has four bytes");
        return Err(Error::from_raw_os_error(-i32::from_ne_bytes(number)));
    }
    let destination = answer.get(HEADER_BYTES..length).and_then(destination_in);
    destination.ok_or_else(|| Error::other("the kernel named no destination"))
}
