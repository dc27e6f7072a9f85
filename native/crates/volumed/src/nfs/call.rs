//! One call to the NFS program: which procedure runs, what its handles reach, and how it fails.

use std::sync::Arc;

use nfs3_types::nfs3::{NFS_PROGRAM as Procedure, nfsstat3};
use rustix::io::Errno;

use super::Server;
use super::guest::Guest;
use super::xdr::{Garbage, Input, Output};
use crate::caller::Caller;
use crate::error::Error;
use crate::handles::volume_of;
use crate::node::Node;
use crate::volume::Volume;

pub enum Failure {
    Garbage,
    Status(nfsstat3),
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl From<Garbage> for Failure {
    fn from(Garbage: Garbage) -> Self {
        Self::Garbage
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        use nfsstat3::*;
        Self::Status(match errno {
            Errno::PERM => NFS3ERR_PERM,
            Errno::NOENT => NFS3ERR_NOENT,
            Errno::ACCESS => NFS3ERR_ACCES,
            Errno::EXIST => NFS3ERR_EXIST,
            Errno::XDEV => NFS3ERR_XDEV,
            Errno::NOTDIR => NFS3ERR_NOTDIR,
            Errno::ISDIR => NFS3ERR_ISDIR,
            Errno::INVAL => NFS3ERR_INVAL,
            Errno::FBIG => NFS3ERR_FBIG,
            Errno::NOSPC => NFS3ERR_NOSPC,
            Errno::ROFS => NFS3ERR_ROFS,
            Errno::MLINK => NFS3ERR_MLINK,
            Errno::NAMETOOLONG => NFS3ERR_NAMETOOLONG,
            Errno::NOTEMPTY => NFS3ERR_NOTEMPTY,
            Errno::DQUOT => NFS3ERR_DQUOT,
            Errno::STALE => NFS3ERR_STALE,
            Errno::OPNOTSUPP | Errno::NOSYS => NFS3ERR_NOTSUPP,
            // The guest tries again later.
            Errno::AGAIN | Errno::MFILE | Errno::NFILE | Errno::NOMEM => NFS3ERR_JUKEBOX,
            _ => NFS3ERR_IO,
        })
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::from(match error {
            Error::Os(errno) => errno,
            Error::NoVolume => Errno::STALE,
            Error::Full(_) | Error::DiskFull => Errno::NOSPC,
            Error::Refused(_) => Errno::INVAL,
        })
    }
}

/// What a handle names.
pub struct Object {
    pub volume: Arc<Volume>,
    pub node: Node,
    pub read_only: bool,
}

pub struct Call<'a> {
    pub server: &'a Server,
    pub guest: &'a Guest,
    pub caller: Caller,
    pub input: Input<'a>,
}

impl Call<'_> {
    pub fn run(mut self, procedure: Procedure, out: &mut Output) -> Result<(), Garbage> {
        use Procedure::*;
        // With the number of optional attributes in its reply to a failure, which all stay out.
        let (run, optional): (fn(&mut Self, &mut Output) -> Outcome, usize) = match procedure {
            NFSPROC3_NULL => return Ok(()),
            NFSPROC3_GETATTR => (Self::get_attributes, 0),
            NFSPROC3_SETATTR => (Self::set_attributes, 2),
            NFSPROC3_LOOKUP => (Self::look_up, 1),
            NFSPROC3_ACCESS => (Self::access, 1),
            NFSPROC3_READLINK => (Self::read_link, 1),
            NFSPROC3_READ => (Self::read, 1),
            NFSPROC3_WRITE => (Self::write, 2),
            NFSPROC3_CREATE => (Self::create, 2),
            NFSPROC3_MKDIR => (Self::make_folder, 2),
            NFSPROC3_SYMLINK => (Self::make_link, 2),
            NFSPROC3_MKNOD => (Self::make_special, 2),
            NFSPROC3_REMOVE => (|call, out| call.remove(false, out), 2),
            NFSPROC3_RMDIR => (|call, out| call.remove(true, out), 2),
            NFSPROC3_RENAME => (Self::rename, 4),
            NFSPROC3_LINK => (Self::link, 3),
            NFSPROC3_READDIR => (Self::list, 1),
            NFSPROC3_READDIRPLUS => (Self::list_with_attributes, 1),
            NFSPROC3_FSSTAT => (Self::space, 1),
            NFSPROC3_FSINFO => (Self::abilities, 1),
            NFSPROC3_PATHCONF => (Self::name_rules, 1),
            NFSPROC3_COMMIT => (Self::commit, 2),
        };
        let start = out.0.len();
        match run(&mut self, out.put(nfsstat3::NFS3_OK)) {
            Ok(()) => {}
            Err(Failure::Garbage) => return Err(Garbage),
            Err(Failure::Status(status)) => {
                out.0.truncate(start);
                out.put(status);
                (0..optional).for_each(|_| _ = out.put(false));
            }
        }
        Ok(())
    }

    /// Reads a handle. One of a volume that is not granted is as stale as one of no volume.
    pub fn object(&mut self) -> Outcome<Object> {
        let handle = self.input.handle()?;
        let id = volume_of(handle)?;
        let mount = self.guest.mount(id).ok_or(Errno::STALE)?;
        let volume = self.server.volumes.get(id)?;
        Ok(Object { node: volume.handles.open(handle)?, volume, read_only: mount.read_only })
    }

    pub fn writable(&mut self) -> Outcome<Object> {
        let object = self.object()?;
        if object.read_only { Err(Errno::ROFS.into()) } else { Ok(object) }
    }
}
