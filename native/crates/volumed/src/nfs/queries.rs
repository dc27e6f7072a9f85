//! The procedures that change nothing.

use std::os::unix::fs::FileExt;

use nfs3_types::nfs3::*;
use nfs3_types::xdr_codec::{Opaque, Pack};
use rustix::fs::OFlags;

use super::MAX_DATA;
use super::attributes::{attributes, handle, known};
use super::call::{Call, Object, Outcome};
use super::xdr::Output;
use crate::caller::{EXECUTE, READ, WRITE};
use crate::error::Error;
use crate::node::{MAX_NAME, Name, is_folder};
use crate::reserve::spare_bytes;
use crate::volume::NAME_BYTES;

const PAGE_BYTES: u32 = 4096;
const LISTING_BYTES: u32 = 64 * 1024;
/// The least of the usual file systems.
const MAX_LINKS: u32 = 65_000;

impl Call<'_> {
    pub fn get_attributes(&mut self, out: &mut Output) -> Outcome {
        let Object { volume, node, .. } = self.object()?;
        out.put(attributes(&volume, &node.stat));
        Ok(())
    }

    /// `..` is refused. A guest's kernel knows the way back by itself.
    pub fn look_up(&mut self, out: &mut Output) -> Outcome {
        let Object { volume, node: folder, .. } = self.object()?;
        let node = folder.child(Name::new(self.input.text()?)?)?;
        out.put(LOOKUP3resok {
            object: handle(&volume, &node)?,
            obj_attributes: known(&volume, &node),
            dir_attributes: known(&volume, &folder),
        });
        Ok(())
    }

    /// By the mode alone: a guest that is told it may not write would report that, and not a read-only volume.
    pub fn access(&mut self, out: &mut Output) -> Outcome {
        let Object { volume, node, .. } = self.object()?;
        let asked: u32 = self.input.fixed()?;
        let rights = if is_folder(&node.stat) {
            [(READ, ACCESS3_READ), (WRITE, ACCESS3_MODIFY | ACCESS3_EXTEND | ACCESS3_DELETE), (EXECUTE, ACCESS3_LOOKUP)]
        } else {
            [(READ, ACCESS3_READ), (WRITE, ACCESS3_MODIFY | ACCESS3_EXTEND), (EXECUTE, ACCESS3_EXECUTE)]
        };
        let permissions = self.caller.permissions(&node.stat);
        let allowed: u32 = rights.iter().filter(|(needed, _)| permissions & needed != 0).map(|(_, right)| right).sum();
        out.put(ACCESS3resok { obj_attributes: known(&volume, &node), access: asked & allowed });
        Ok(())
    }

    pub fn read_link(&mut self, out: &mut Output) -> Outcome {
        let Object { volume, node, .. } = self.object()?;
        out.put(READLINK3resok { symlink_attributes: known(&volume, &node), data: node.target()?.into() });
        Ok(())
    }

    /// Reads straight into the reply, and then fills in what comes before the bytes.
    pub fn read(&mut self, out: &mut Output) -> Outcome {
        let Object { volume, node, .. } = self.object()?;
        let (offset, count): (u64, u32) = (self.input.fixed()?, self.input.fixed()?);
        let (file, size) = (node.open(OFlags::RDONLY)?, node.stat.stx_size);
        let wanted = size.saturating_sub(offset).min(count.min(MAX_DATA).into()) as usize;

        let head = out.put(known(&volume, &node)).0.len();
        let start = head + 0u32.packed_size() + false.packed_size() + Opaque::borrowed(&[]).packed_size();
        let mut reply = vec![0; start + wanted.next_multiple_of(4)];
        let count = match wanted {
            0 => 0,
            _ => file.read_at(&mut reply[start..start + wanted], offset).map_err(Error::from)?,
        };
        let is_end = offset + count as u64 >= size || count == 0 && wanted > 0;
        out.put(count as u32).put(is_end).put(count as u32);
        reply[..start].copy_from_slice(&out.0);
        reply.truncate(start + count.next_multiple_of(4));
        out.0 = reply;
        Ok(())
    }

    pub fn space(&mut self, out: &mut Output) -> Outcome {
        let Object { volume, node, .. } = self.object()?;
        let balance = volume.account.balance()?;
        let available = balance.room().min(spare_bytes()?);
        out.put(FSSTAT3resok {
            obj_attributes: known(&volume, &node),
            tbytes: balance.limit,
            fbytes: balance.room(),
            abytes: available,
            tfiles: balance.limit / NAME_BYTES,
            ffiles: balance.room() / NAME_BYTES,
            afiles: available / NAME_BYTES,
            invarsec: 0,
        });
        Ok(())
    }

    pub fn abilities(&mut self, out: &mut Output) -> Outcome {
        let Object { volume, node, .. } = self.object()?;
        out.put(FSINFO3resok {
            obj_attributes: known(&volume, &node),
            rtmax: MAX_DATA,
            rtpref: MAX_DATA,
            rtmult: PAGE_BYTES,
            wtmax: MAX_DATA,
            wtpref: MAX_DATA,
            wtmult: PAGE_BYTES,
            dtpref: LISTING_BYTES,
            maxfilesize: i64::MAX as u64,
            time_delta: nfstime3 { seconds: 0, nseconds: 1 },
            properties: FSF3_LINK | FSF3_SYMLINK | FSF3_HOMOGENEOUS | FSF3_CANSETTIME,
        });
        Ok(())
    }

    pub fn name_rules(&mut self, out: &mut Output) -> Outcome {
        let Object { volume, node, .. } = self.object()?;
        out.put(PATHCONF3resok {
            obj_attributes: known(&volume, &node),
            linkmax: MAX_LINKS,
            name_max: MAX_NAME as u32,
            no_trunc: true,
            chown_restricted: true,
            case_insensitive: false,
            case_preserving: true,
        });
        Ok(())
    }
}
