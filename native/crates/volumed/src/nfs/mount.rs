//! The mount protocol, which gives a guest the handle of a volume's root. No mount is recorded.

use nfs3_types::mount::{MNTPATHLEN, MOUNT_PROGRAM as Procedure, fhandle3, mountres3, mountres3_ok, mountstat3};
use nfs3_types::rpc::auth_flavor;
use nfs3_types::xdr_codec::Opaque;
use uuid::Uuid;

use super::call::Call;
use super::xdr::{Garbage, Output};
use crate::error::{Error, Result};

fn root_handle(call: &Call, path: &[u8]) -> Result<Vec<u8>> {
    let id = path.strip_prefix(b"/").and_then(|id| Uuid::try_parse_ascii(id).ok());
    let volume = call.server.volumes.get(id.filter(|id| call.guest.mount(*id).is_some()).ok_or(Error::NoVolume)?)?;
    volume.handles.issue(&volume.root)
}

pub fn run(mut call: Call, procedure: Procedure, out: &mut Output) -> std::result::Result<(), Garbage> {
    match procedure {
        Procedure::MOUNTPROC3_MNT => {
            let path = call.input.bytes(MNTPATHLEN)?;
            out.put(match root_handle(&call, path) {
                Ok(handle) => mountres3::Ok(mountres3_ok {
                    fhandle: fhandle3(Opaque::owned(handle)),
                    auth_flavors: vec![auth_flavor::AUTH_UNIX as u32],
                }),
                Err(Error::NoVolume) => mountres3::Err(mountstat3::MNT3ERR_NOENT),
                Err(_) => mountres3::Err(mountstat3::MNT3ERR_IO),
            });
        }
        // An empty list.
        Procedure::MOUNTPROC3_DUMP | Procedure::MOUNTPROC3_EXPORT => _ = out.put(false),
        Procedure::MOUNTPROC3_NULL | Procedure::MOUNTPROC3_UMNT | Procedure::MOUNTPROC3_UMNTALL => {}
    }
    Ok(())
}
