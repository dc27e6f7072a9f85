//! Two eBPF programs that share the machine's network device between the agent and the rest of the guest.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::network::{AGENT_PORT, GATEWAY, VOLUME_PORT};
use crate::error::check;

const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const PROG_TYPE_SCHED_CLS: u32 = 3;
const TCX_INGRESS: u32 = 46;

const LOAD_WORD: u8 = 0x20;
const LOAD_HALF: u8 = 0x28;
const LOAD_BYTE: u8 = 0x30;
const JUMP_UNLESS_EQUAL: u8 = 0x56;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
const SET: u8 = 0xb7;
const COPY: u8 = 0xbf;

const REDIRECT: u32 = 23;
const REDIRECT_PEER: u32 = 155;

/// The operation, the source and target registers, a jump's length, and a constant.
#[repr(C)]
#[derive(Clone, Copy)]
struct Instruction(u8, u8, i16, u32);

/// Where a frame from the gateway has which value. The host sends no IP options.
const TCP_FROM_GATEWAY: [(u8, u32, u32); 3] = [
    (LOAD_HALF, 12, libc::ETH_P_IP as u32),
    (LOAD_BYTE, 23, libc::IPPROTO_TCP as u32),
    (LOAD_WORD, 26, GATEWAY.to_bits()),
];
/// Of those the agent gets the ones to its port, and the ones from the volumes' port.
const AGENT_PORTS: [(u8, u32, u32); 2] = [(LOAD_HALF, 36, AGENT_PORT as u32), (LOAD_HALF, 34, VOLUME_PORT as u32)];

fn hand_to(helper: u32, device: u32) -> [Instruction; 4] {
    [
        Instruction(SET, 1, 0, device),
        Instruction(SET, 2, 0, 0),
        Instruction(CALL, 0, 0, helper),
        Instruction(EXIT, 0, 0, 0),
    ]
}

/// Sends all that arrives on `veth` out through `uplink`.
pub fn steer_outbound(veth: u32, uplink: u32) -> io::Result<()> {
    attach(veth, &hand_to(REDIRECT, uplink))
}

/// Keeps the agent's frames, and gives all others to the peer of `veth`.
pub fn steer_inbound(uplink: u32, veth: u32) -> io::Result<()> {
    // The loads find the frame in register 6.
    let mut program = vec![Instruction(COPY, 0x16, 0, 0)];
    for port in AGENT_PORTS {
        let checks = [&TCP_FROM_GATEWAY[..], &[port]].concat();
        for (done, &(load, offset, value)) in checks.iter().enumerate() {
            let to_next = 2 * (checks.len() - done) as i16;
            program.extend([Instruction(load, 0, 0, offset), Instruction(JUMP_UNLESS_EQUAL, 0, to_next, value)]);
        }
        program.extend([Instruction(SET, 0, 0, 0), Instruction(EXIT, 0, 0, 0)]);
    }
    program.extend(hand_to(REDIRECT_PEER, veth));
    attach(uplink, &program)
}

/// It stays for as long as the device does.
fn attach(device: u32, program: &[Instruction]) -> io::Result<()> {
    #[repr(C)]
    struct Load(u32, u32, *const Instruction, *const libc::c_char);
    let load = Load(PROG_TYPE_SCHED_CLS, program.len() as u32, program.as_ptr(), c"MIT".as_ptr());
    // SAFETY: both requests are the first fields of `bpf_attr`, and what they point at outlives the calls.
    unsafe {
        let loaded =
            OwnedFd::from_raw_fd(check(libc::syscall(libc::SYS_bpf, PROG_LOAD, &load, size_of::<Load>()) as i32)?);
        let request = [device, loaded.as_raw_fd() as u32, TCX_INGRESS];
        check(libc::syscall(libc::SYS_bpf, PROG_ATTACH, &request, size_of_val(&request)) as i32)?;
    }
    Ok(())
}
