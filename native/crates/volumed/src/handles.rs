//! The file handles that guests get: the volume's id, a MAC, and the kernel's handle.
//!
//! A server signs only what it found inside the volume, and nothing moves from one volume to another. So a handle with
//! a right MAC names a file of that volume, or one that is gone. The root's handle is the id alone, so that a mount
//! still works after the folder was restored from a backup.

use hmac::{Hmac, Mac};
use nfs3_types::nfs3::NFS3_FHSIZE;
use rustix::fs::{readlinkat, symlinkat};
use rustix::io::Errno;
use sha2::Sha256;
use uuid::Uuid;

use crate::error::{Result, unless_missing};
use crate::node::{self, KernelHandle, Name, Node};

const ID_BYTES: usize = 16;
const MAC_BYTES: usize = 16;

pub fn volume_of(handle: &[u8]) -> Result<Uuid> {
    Ok(Uuid::from_bytes(*handle.first_chunk().ok_or(Errno::STALE)?))
}

fn fits(kernel: &KernelHandle) -> bool {
    ID_BYTES + MAC_BYTES + kernel.0.len() <= NFS3_FHSIZE
}

pub struct Handles {
    volume: Uuid,
    root: KernelHandle,
    signer: Hmac<Sha256>,
    /// A kernel handle that is too long for NFSv3, as those of NFS itself are, is kept here: as the target of a link
    /// that is named after its MAC.
    long: Node,
}

impl Handles {
    pub fn new(volume: Uuid, key: &[u8], root: &Node, long: Node) -> Result<Self> {
        let root = root.handle()?;
        // In a copy of the folder, the old handles could be those of other files. So they are signed for this root.
        let signer = Hmac::new_from_slice(&[key, &root.0].concat()).map_err(|_| Errno::INVAL)?;
        Ok(Self { volume, root, signer, long })
    }

    pub fn issue(&self, node: &Node) -> Result<Vec<u8>> {
        let kernel = node.handle()?;
        if kernel.0 == self.root.0 {
            return Ok(self.volume.as_bytes().to_vec());
        }
        let mac = self.mac(&kernel);
        if fits(&kernel) {
            return Ok([self.volume.as_bytes(), &mac[..], &kernel.0].concat());
        }
        if unless_missing(self.look_up(&mac))?.is_none() {
            match symlinkat(hex::encode(&kernel.0), &self.long, hex::encode(&mac)) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok([self.volume.as_bytes(), &mac[..]].concat())
    }

    pub fn open(&self, handle: &[u8]) -> Result<Node> {
        if handle == self.volume.as_bytes() {
            return Node::by_handle(&self.root);
        }
        let (mac, rest) =
            handle.get(ID_BYTES..).and_then(|rest| rest.split_at_checked(MAC_BYTES)).ok_or(Errno::STALE)?;
        let kernel = match rest {
            [] => unless_missing(self.look_up(mac))?.ok_or(Errno::STALE)?,
            bytes => KernelHandle(bytes.to_vec()),
        };
        self.signer.clone().chain_update(&kernel.0).verify_truncated_left(mac).map_err(|_| Errno::STALE)?;
        Ok(unless_missing(Node::by_handle(&kernel))?.ok_or(Errno::STALE)?)
    }

    /// For a file that is gone.
    pub fn forget(&self, kernel: &KernelHandle) {
        if !fits(kernel) {
            // It may never have had a handle.
            let _ = Name::new(&hex::encode(self.mac(kernel))).and_then(|name| self.long.unlink(name, false));
        }
    }

    fn mac(&self, kernel: &KernelHandle) -> Vec<u8> {
        self.signer.clone().chain_update(&kernel.0).finalize().into_bytes()[..MAC_BYTES].to_vec()
    }

    fn look_up(&self, mac: &[u8]) -> Result<KernelHandle> {
        let read = || readlinkat(&self.long, hex::encode(mac), Vec::new());
        // This host may remember the name as missing, until it sees that the folder has changed.
        let target = read().or_else(|_| node::stat(&self.long).and_then(|_| Ok(read()?)))?;
        Ok(KernelHandle(hex::decode(target.as_bytes()).map_err(|_| Errno::STALE)?))
    }
}
