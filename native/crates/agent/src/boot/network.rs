//! The guest's network. The machine's device is in a namespace that only the agent uses, and the guest's `eth0` is a
//! veth with the same addresses. So no firewall rule, route, bridge or queue of the guest's can cut the agent off.

use std::ffi::CStr;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::AsRawFd;

use rustix::mount::mount_bind;

use super::netlink::Netlink;
use super::steering;
use crate::error::{Code, Context, Result, check, tolerate};

// These match domain/guest.ts, and are the same in every machine.
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 21);
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 22);
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 252);
const MAC: [u8; 6] = [2, 0xae, 0, 0, 0, 1];
const GATEWAY_MAC: [u8; 6] = [2, 0xae, 0, 0, 0, 2];
pub const AGENT_PORT: u16 = 49982;
pub const VOLUME_PORT: u16 = 2049;

const DEVICE: &CStr = c"eth0";
const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";
/// Keeps the agent's namespace while the agent restarts.
const AGENT_NAMESPACE: &str = "/dev/.aenv/net";
/// The two devices in there.
const UPLINK: u32 = 1000;
const VETH: (u32, &CStr) = (1001, c"guest");

pub fn bring_up() -> Result<()> {
    // Another kernel may lack veth or eBPF. The agent then shares the guest's network.
    tolerate(set_device_aside());
    let _ = fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1");
    // The gateway's answers to this port would go to the agent.
    let _ = fs::write("/proc/sys/net/ipv4/ip_local_reserved_ports", AGENT_PORT.to_string());
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    set_up(&socket, c"lo")?;
    give_address(&socket)?;

    // SAFETY: all zeros is a valid `rtentry`.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_genmask = socket_address(Ipv4Addr::UNSPECIFIED);
    route.rt_gateway = socket_address(GATEWAY);
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: SIOCADDRT reads one `rtentry`, whose device name may be null.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT, &route) }).doing("route through", "eth0")?;
    Ok(())
}

/// The socket on which the host finds the agent.
pub fn listen() -> Result<TcpListener> {
    on_another_thread(|| {
        enter_agent_namespace()?;
        let listener = TcpListener::bind((ADDRESS, AGENT_PORT))?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    })
}

/// For the rest of this thread's life. It does nothing where the agent shares the guest's network.
pub fn enter_agent_namespace() -> Result<()> {
    if let Ok(namespace) = File::open(AGENT_NAMESPACE) {
        // SAFETY: the descriptor is open.
        check(unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) }).doing("enter", AGENT_NAMESPACE)?;
    }
    Ok(())
}

/// For work that changes its thread's namespace.
fn on_another_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| scope.spawn(work).join()).map_err(|_| Code::Failed.error("a thread has panicked"))?
}

fn set_device_aside() -> Result<()> {
    let peer = c"eth0-next";
    let (guest, guest_namespace) = (Netlink::open()?, File::open(OWN_NAMESPACE)?);
    on_another_thread(|| {
        // SAFETY: it takes no pointer.
        check(unsafe { libc::unshare(libc::CLONE_NEWNET) }).doing("make", AGENT_NAMESPACE)?;
        let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
        Netlink::open()?.add_veth(VETH, peer, MAC, &guest_namespace).doing("make", "a veth")?;
        steering::steer_outbound(VETH.0, UPLINK).doing("steer", "the veth")?;

        // The kernel has now shown that it has all that is needed.
        guest.move_device(DEVICE, &File::open(OWN_NAMESPACE)?, UPLINK).doing("move", "eth0")?;
        steering::steer_inbound(UPLINK, VETH.0).doing("steer", "eth0")?;
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        set_up(&socket, VETH.1)?;
        give_address(&socket)?;
        know_gateway(&socket)?;
        File::create(AGENT_NAMESPACE)?;
        mount_bind(OWN_NAMESPACE, AGENT_NAMESPACE).doing("keep", AGENT_NAMESPACE)
    })?;
    guest.rename(peer, DEVICE).doing("name", "eth0")
}

fn set_up(socket: &UdpSocket, device: &CStr) -> Result<()> {
    let up = libc::__c_anonymous_ifr_ifru { ifru_flags: (libc::IFF_UP | libc::IFF_MULTICAST) as i16 };
    configure(socket, device, libc::SIOCSIFFLAGS, up)
}

fn give_address(socket: &UdpSocket) -> Result<()> {
    let address = |address| libc::__c_anonymous_ifr_ifru { ifru_addr: socket_address(address) };
    configure(socket, DEVICE, libc::SIOCSIFADDR, address(ADDRESS))?;
    configure(socket, DEVICE, libc::SIOCSIFNETMASK, address(NETMASK))?;
    set_up(socket, DEVICE)
}

/// The agent cannot ask for the gateway's MAC address, since the answer would go to the guest.
fn know_gateway(socket: &UdpSocket) -> Result<()> {
    let entry = libc::arpreq {
        arp_pa: socket_address(GATEWAY),
        arp_ha: libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: padded(&GATEWAY_MAC) },
        arp_flags: libc::ATF_PERM | libc::ATF_COM,
        arp_netmask: socket_address(Ipv4Addr::UNSPECIFIED),
        arp_dev: padded(DEVICE.to_bytes()),
    };
    // SAFETY: SIOCSARP reads one `arpreq`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSARP, &entry) }).doing("add", "the gateway")?;
    Ok(())
}

fn configure(socket: &UdpSocket, device: &CStr, request: u64, value: libc::__c_anonymous_ifr_ifru) -> Result<()> {
    let settings = libc::ifreq { ifr_name: padded(device.to_bytes()), ifr_ifru: value };
    // SAFETY: each request that is passed here reads one `ifreq`, and the member that the caller set.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), request, &settings) };
    check(result).doing("configure", &*device.to_string_lossy())?;
    Ok(())
}

fn padded<const LENGTH: usize>(bytes: &[u8]) -> [libc::c_char; LENGTH] {
    std::array::from_fn(|at| bytes.get(at).map_or(0, |byte| *byte as libc::c_char))
}

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    // The port comes first.
    libc::sockaddr { sa_family: libc::AF_INET as u16, sa_data: padded(&[&[0, 0], &address.octets()[..]].concat()) }
}
