//! READDIR and READDIRPLUS. A cookie is the file system's own position in the folder, so any host can go on from it.

use nfs3_types::nfs3::{Nfs3Option, cookieverf3, entry3, entryplus3, nfsstat3};
use nfs3_types::xdr_codec::Pack;
use rustix::io::Errno;

use super::MAX_DATA;
use super::attributes::{file_id, handle, known};
use super::call::{Call, Failure, Object, Outcome};
use super::xdr::Output;
use crate::error::Error;
use crate::node::{Entry, Name};

/// The end of the list, and whether it is the end of the folder.
const TAIL_BYTES: usize = 8;

impl Call<'_> {
    pub fn list(&mut self, out: &mut Output) -> Outcome {
        let (folder, cookie) = self.position()?;
        fill(&folder, cookie, self.input.fixed()?, out, |Entry { name, inode, cookie }| entry3 {
            fileid: inode,
            name: name.into(),
            cookie,
        })
    }

    pub fn list_with_attributes(&mut self, out: &mut Output) -> Outcome {
        let (folder, cookie) = self.position()?;
        let (_names_bytes, most): (u32, u32) = (self.input.fixed()?, self.input.fixed()?);
        let Object { volume, node: parent, .. } = &folder;
        fill(&folder, cookie, most, out, |Entry { name, inode, cookie }| {
            // `.` and `..` get neither, nor does what has just been removed.
            let found = Name::new(&name).and_then(|name| parent.child(name));
            let found = found.and_then(|node| Ok((handle(volume, &node)?, node)));
            let (fileid, name_attributes, name_handle) = match found {
                Ok((handle, node)) => (node.stat.stx_ino, known(volume, &node), Nfs3Option::Some(handle)),
                Err(_) => (inode, Nfs3Option::None, Nfs3Option::None),
            };
            entryplus3 { fileid, name: name.into(), cookie, name_attributes, name_handle }
        })
    }

    fn position(&mut self) -> Outcome<(Object, u64)> {
        let (folder, cookie, _verifier) = (self.object()?, self.input.fixed()?, self.input.fixed::<cookieverf3>()?);
        Ok((folder, cookie))
    }
}

fn fill<T: Pack>(folder: &Object, cookie: u64, most: u32, out: &mut Output, encode: impl Fn(Entry) -> T) -> Outcome {
    let end = out.0.len() + most.min(MAX_DATA) as usize;
    let start = out.put(known(&folder.volume, &folder.node)).put(cookieverf3::default()).0.len();
    let entries = folder.node.entries(cookie).map_err(|error| match error {
        Error::Os(Errno::INVAL) => Failure::Status(nfsstat3::NFS3ERR_BAD_COOKIE),
        other => other.into(),
    })?;
    for entry in entries {
        let entry = entry?;
        let entry = encode(Entry { inode: file_id(&folder.volume, entry.inode), ..entry });
        if out.0.len() + true.packed_size() + entry.packed_size() + TAIL_BYTES <= end {
            out.put(true).put(entry);
        } else if out.0.len() == start {
            return Err(Failure::Status(nfsstat3::NFS3ERR_TOOSMALL));
        } else {
            out.put(false).put(false);
            return Ok(());
        }
    }
    out.put(false).put(true);
    Ok(())
}
