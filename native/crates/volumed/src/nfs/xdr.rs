//! `nfs3_types` allocates whatever length a message claims, and copies what it reads. So it decodes only what has a
//! fixed size, and the rest is borrowed from the record here.

use nfs3_types::nfs3::{NFS3_FHSIZE, Nfs3Option};
use nfs3_types::xdr_codec::{Pack, Unpack};

/// The arguments are not what the procedure takes.
pub struct Garbage;

pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    /// Not for a type that contains an `Opaque` or a `Vec`.
    pub fn fixed<T: Unpack>(&mut self) -> Result<T, Garbage> {
        T::unpack(&mut self.0).map(|(value, _)| value).map_err(|_| Garbage)
    }

    /// At most that many.
    pub fn bytes(&mut self, most: usize) -> Result<&'a [u8], Garbage> {
        let length = self.fixed::<u32>()? as usize;
        let (padded, rest) = self.0.split_at_checked(length.next_multiple_of(4)).ok_or(Garbage)?;
        self.0 = rest;
        if length > most { Err(Garbage) } else { Ok(&padded[..length]) }
    }

    pub fn handle(&mut self) -> Result<&'a [u8], Garbage> {
        self.bytes(NFS3_FHSIZE)
    }

    /// A name or a link's target, whose real limits have an error of their own.
    pub fn text(&mut self) -> Result<&'a [u8], Garbage> {
        self.bytes(2 * libc::PATH_MAX as usize)
    }
}

#[derive(Default)]
pub struct Output(pub Vec<u8>);

impl Output {
    pub fn put(&mut self, value: impl Pack) -> &mut Self {
        value.pack(&mut self.0).expect("a vector takes any write, and no reply has 4 GiB");
        self
    }
}

pub fn option<T: Pack + Unpack>(value: Nfs3Option<T>) -> Option<T> {
    match value {
        Nfs3Option::Some(value) => Some(value),
        Nfs3Option::None => None,
    }
}
