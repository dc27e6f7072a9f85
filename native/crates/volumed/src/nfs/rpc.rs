//! ONC RPC (RFC 5531): a call's header and credential, and the reply around its result.

use nfs3_types::nfs3::NFS_PROGRAM as Procedure;
use nfs3_types::rpc::{
    RPC_VERSION_2, accept_stat_data as Verdict, auth_flavor, fragment_header, msg_type, opaque_auth, rejected_reply,
    reply_stat,
};
use nfs3_types::{mount as mount3, nfs3};

use super::call::Call;
use super::guest::Guest;
use super::xdr::{Garbage, Input, Output};
use super::{Server, mount};
use crate::caller::Caller;

const MAX_CREDENTIAL: usize = 400;
const MAX_GROUPS: u32 = 16;

/// Of both programs.
const VERSION: u32 = 3;

struct Header {
    xid: u32,
    rpc_version: u32,
    program: u32,
    version: u32,
    procedure: u32,
}

impl Header {
    fn read(input: &mut Input) -> Result<Self, Garbage> {
        let (xid, msg_type::CALL) = (input.fixed()?, input.fixed()?) else { return Err(Garbage) };
        let (rpc_version, program, version) = (input.fixed()?, input.fixed()?, input.fixed()?);
        Ok(Self { xid, rpc_version, program, version, procedure: input.fixed()? })
    }

    fn nfs_procedure(&self) -> Option<Procedure> {
        Procedure::try_from(self.procedure).ok().filter(|_| self.program == nfs3::PROGRAM)
    }
}

fn read_caller(input: &mut Input) -> Result<Caller, Garbage> {
    let (flavor, mut credential) = (input.fixed::<u32>()?, Input(input.bytes(MAX_CREDENTIAL)?));
    let _verifier = (input.fixed::<u32>()?, input.bytes(MAX_CREDENTIAL)?);
    if flavor != auth_flavor::AUTH_UNIX as u32 {
        return Ok(Caller::NOBODY);
    }
    let _stamp_and_machine = (credential.fixed::<u32>()?, credential.bytes(MAX_CREDENTIAL)?);
    let (uid, gid, count) = (credential.fixed()?, credential.fixed()?, credential.fixed::<u32>()?);
    let groups = (0..count.min(MAX_GROUPS)).map(|_| credential.fixed()).collect::<Result<Vec<_>, _>>()?;
    Ok(Caller::new(uid, gid, &groups))
}

/// Whether the call takes less time than a thread takes to start.
pub fn is_quick(record: &[u8]) -> bool {
    use Procedure::*;
    let procedure = Header::read(&mut Input(record)).ok().and_then(|header| header.nfs_procedure());
    matches!(procedure, None | Some(NFSPROC3_NULL | NFSPROC3_GETATTR | NFSPROC3_LOOKUP | NFSPROC3_ACCESS))
}

/// Whether a second run of the call could fail, or undo what came after the first.
fn must_run_once(procedure: Procedure) -> bool {
    use Procedure::*;
    matches!(
        procedure,
        NFSPROC3_SETATTR
            | NFSPROC3_CREATE
            | NFSPROC3_MKDIR
            | NFSPROC3_SYMLINK
            | NFSPROC3_MKNOD
            | NFSPROC3_REMOVE
            | NFSPROC3_RMDIR
            | NFSPROC3_RENAME
            | NFSPROC3_LINK
    )
}

/// The reply as a whole record. None for what is not a call.
pub fn answer(server: &Server, guest: &Guest, record: &[u8]) -> Option<Vec<u8>> {
    let mut input = Input(record);
    let header = Header::read(&mut input).ok()?;
    let caller = read_caller(&mut input).ok()?;
    let (arguments, once) = (input.0, header.nfs_procedure().is_some_and(must_run_once));
    let run = || reply(&header, Call { server, guest, caller, input });
    if !once {
        return Some(run());
    }
    Some(guest.once(&[&header.xid.to_be_bytes(), &header.procedure.to_be_bytes(), arguments], run))
}

fn reply(header: &Header, call: Call) -> Vec<u8> {
    let mut out = Output::default();
    out.put(fragment_header::default()).put(header.xid).put(msg_type::REPLY);
    if header.rpc_version == RPC_VERSION_2 {
        let start = out.put(reply_stat::MSG_ACCEPTED).put(opaque_auth::default()).0.len();
        if let Err(verdict) = dispatch(header, call, out.put(Verdict::SUCCESS)) {
            out.0.truncate(start);
            out.put(verdict);
        }
    } else {
        out.put(reply_stat::MSG_DENIED).put(rejected_reply::rpc_mismatch(RPC_VERSION_2, RPC_VERSION_2));
    }
    let mark = fragment_header::new(out.0.len() as u32 - 4, true);
    out.0[..4].copy_from_slice(&mark.into_xdr_buf());
    out.0
}

fn dispatch(header: &Header, call: Call, out: &mut Output) -> Result<(), Verdict> {
    let unknown = |_| Verdict::PROC_UNAVAIL;
    match (header.program, header.version) {
        (nfs3::PROGRAM, VERSION) => call.run(header.procedure.try_into().map_err(unknown)?, out),
        (mount3::PROGRAM, VERSION) => mount::run(call, header.procedure.try_into().map_err(unknown)?, out),
        (nfs3::PROGRAM | mount3::PROGRAM, _) => return Err(Verdict::PROG_MISMATCH { low: VERSION, high: VERSION }),
        _ => return Err(Verdict::PROG_UNAVAIL),
    }
    .map_err(|Garbage| Verdict::GARBAGE_ARGS)
}
