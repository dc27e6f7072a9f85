//! What aenv itself writes on a guest's disk: the agent's identity.rs, init.rs and boot/, and host/agent/trust.ts.
//! Snapshots outlive releases, so nothing that an agent once wrote may leave these rules.

use super::Request;
use super::file::File;
use crate::ext4::{FileSystem, FileType, Ino};
use crate::failure::Result;
use sha2::{Digest, Sha256};

const MAX_TEXT_BYTES: u64 = 5 << 20;

const HOSTS_MARK: &[u8] = b"# set by aenv";
const LOCALHOST_LINES: [&[u8]; 2] = [b"127.0.0.1\tlocalhost", b"::1\tlocalhost ip6-localhost ip6-loopback"];
const NAME_SERVER_LINE: &[u8] = b"nameserver 169.254.0.22";
const PATH_HOOK_LINES: [&[u8]; 2] = [
    b"# Gives a login shell back the PATH of its image, sandbox or command.",
    b"if [ -n \"${AENV_PATH-}\" ]; then export PATH=\"$AENV_PATH\"; unset AENV_PATH; fi",
];
const AGENT_FOLDER: &[u8] = b"/dev/.aenv/";
/// `update-ca-certificates` makes links to the first under the second name, and links to those.
const CERTIFICATE_NAMES: [&[u8]; 2] = [b"e2b-ca.crt", b"e2b-ca.pem"];
const MOUNT_POINTS: [&[u8]; 3] = [b"dev", b"proc", b"sys"];
/// These are made where an image lacks them, and so are their parents.
const FOLDERS: [&[u8]; 3] = [b"etc/profile.d", b"etc/ssl/certs", b"usr/local/share/ca-certificates"];

/// Takes what aenv has added out of the first text. The second is the image's.
type Clean<'a> = &'a dyn Fn(&[u8], &[u8]) -> Vec<u8>;

pub enum Author {
    User,
    Aenv,
    /// With the user's part of the content.
    Both(Vec<u8>),
}

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|byte| *byte == b'\n')
}

fn without_lines(text: &[u8], is_ours: impl Fn(&[u8]) -> bool) -> Vec<u8> {
    let all = text.split_inclusive(|byte| *byte == b'\n');
    all.filter(|line| !is_ours(line.strip_suffix(b"\n").unwrap_or(line))).flatten().copied().collect()
}

fn without_certificate(bundle: &[u8], mark: &[u8]) -> Vec<u8> {
    let (mut kept, mut start) = (Vec::new(), 0);
    for line in bundle.split_inclusive(|byte| *byte == b'\n') {
        if line.starts_with(b"-----BEGIN ") {
            start = kept.len();
        }
        kept.extend(line);
        if line.starts_with(b"-----END ") {
            if kept[start..].windows(mark.len().max(1)).any(|part| part == mark) {
                kept.truncate(start);
            }
            start = kept.len();
        }
    }
    kept
}

/// The name that a machine boots with, or a sandbox's id.
fn is_our_hostname(name: &[u8]) -> bool {
    name == b"sandbox" || name.len() == 20 && name.iter().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'))
}

fn split_path(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter().rposition(|byte| *byte == b'/').map_or((b"", path), |at| (&path[..at], &path[at + 1..]))
}

pub struct OwnFiles<'a> {
    request: &'a Request,
    /// Whether the image's disk is there to tell what is new.
    knows_image: bool,
    named_bundles: Vec<Ino>,
}

impl<'a> OwnFiles<'a> {
    pub fn new(fs: &FileSystem, request: &'a Request, knows_image: bool) -> Self {
        let named_bundles = request.bundles.iter().filter_map(|path| fs.look_up(path).ok().flatten()).collect();
        Self { request, knows_image, named_bundles }
    }

    /// For a folder that the image lacks, and that holds nothing of the user's.
    pub fn has_made(&self, path: &[u8], holds_ours: bool) -> bool {
        let is_modules = |path: &[u8]| path == b"lib/modules" || path == b"usr/lib/modules";
        let leads_to = |folder: &&[u8]| folder.strip_prefix(path).is_some_and(|rest| matches!(rest, [] | [b'/', ..]));
        if holds_ours {
            is_modules(path) || is_modules(split_path(path).0) || self.knows_image && FOLDERS.iter().any(leads_to)
        } else {
            path == b"lost+found" || self.knows_image && MOUNT_POINTS.contains(&path)
        }
    }

    /// Who has made `new` what it is. `old` is the image's file at that path.
    pub fn author_of(&self, path: &[u8], old: Option<&File>, new: &File) -> Result<Author> {
        if new.file_type == FileType::Symlink {
            let target = new.link_target()?;
            let is_ours = target.starts_with(AGENT_FOLDER)
                || CERTIFICATE_NAMES.contains(&split_path(&target).1) && split_path(path).0 == b"etc/ssl/certs"
                || path == b"etc/mtab" && target == b"/proc/mounts" && old.is_none();
            return Ok(if is_ours { Author::Aenv } else { Author::User });
        }
        // systemd has filled it in at our boot, and each container needs its own.
        if path == b"etc/machine-id" && self.request.init && new.size() > 0 {
            return Ok(if old.is_some() { Author::Aenv } else { Author::Both(Vec::new()) });
        }

        let is_bundle = path.ends_with(b".crt") || path.ends_with(b".pem") || self.named_bundles.contains(&new.ino);
        let clean: Clean = match path {
            b"etc/hostname" => &|text, _| without_lines(text, is_our_hostname),
            b"etc/hosts" => &|text, image| {
                let is_added = |line: &[u8]| LOCALHOST_LINES.contains(&line) && lines(image).all(|it| it != line);
                without_lines(text, |line| line.ends_with(HOSTS_MARK) || is_added(line))
            },
            b"etc/resolv.conf" => &|text, _| without_lines(text, |line| line == NAME_SERVER_LINE),
            b"etc/profile" | b"etc/profile.d/00-aenv-path.sh" => {
                &|text, _| without_lines(text, |line| PATH_HOOK_LINES.contains(&line))
            }
            _ if is_bundle => &|text, _| without_certificate(text, self.request.authority.as_bytes()),
            _ => return Ok(Author::User),
        };
        let Some(text) = new.content(MAX_TEXT_BYTES)? else { return Ok(Author::User) };
        let image = old.map(|old| old.content(MAX_TEXT_BYTES)).transpose()?.flatten().unwrap_or_default();
        let rest = clean(&text, &image);
        if rest.len() == text.len() {
            return Ok(Author::User);
        }
        let left = rest.trim_ascii_end();
        let is_as_before = match old {
            Some(old) => left == image.trim_ascii_end() && new.has_access_of(old)?,
            None => format!("sha256:{:x}", Sha256::digest(left)) == self.request.public_authorities,
        };
        Ok(if left.is_empty() || is_as_before { Author::Aenv } else { Author::Both(rest) })
    }
}
