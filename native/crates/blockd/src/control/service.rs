use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::process;
use std::sync::Arc;

use aenv_layers::{Stack, Uuid};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::catalog::{Catalog, LayerSpec, StackSpec};
use crate::draft::Draft;
use crate::errors::{Context, invalid, log, not_found};
use crate::exports::{Export, Exports, Frontend, Kind, Writer};
use crate::fuse::FuseFrontend;
use crate::remote::Chunks;
use crate::ublk::UblkFrontend;
use crate::{capture, convert};

/// Raised when a worker could no longer use a daemon that an older release started.
const PROTOCOL_VERSION: u32 = 1;

/// A trim costs a round trip to the guest, and a commit of its journal.
const LEAST_TRIMMED_BYTES: u64 = 4 << 20;

const MAX_RANGES: usize = 65_536;

/// How a disk is to be shown.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Via {
    #[default]
    Fuse,
    Ublk,
    /// As a ublk device if the kernel gives one, and otherwise as a FUSE file.
    Auto,
}

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Request {
    Hello {
        cache_bytes: Option<u64>,
    },
    Open {
        kind: Kind,
        name: String,
        stack: StackSpec,
        #[serde(default)]
        via: Via,
        #[serde(default)]
        impatient: bool,
        #[serde(default)]
        dump: bool,
    },
    Close {
        kind: Kind,
        name: String,
    },
    List,
    LayersInUse,
    Cached,
    Forget {
        layer_ids: HashSet<Uuid>,
    },
    Seal {
        name: String,
        layer_id: Uuid,
    },
    /// Answers whether the disk has enough unsealed data for a trim, which has then begun.
    BeginTrim {
        name: String,
        trim_id: Uuid,
    },
    /// As `BeginTrim`, however little the disk holds.
    BeginWipe {
        name: String,
        trim_id: Uuid,
    },
    /// As `Trim`, and leaves nothing that was discarded in the writable layer's file.
    Wipe {
        name: String,
        trim_id: Uuid,
        free: Vec<(u64, u64)>,
    },
    /// Each range is a start and an end, in bytes.
    Trim {
        name: String,
        trim_id: Uuid,
        free: Vec<(u64, u64)>,
    },
    /// The address is a decimal string, since JSON's numbers may not hold it.
    Capture {
        pid: i32,
        address: String,
        bytes: u64,
        layer_id: Uuid,
        #[serde(default)]
        previous: Vec<Uuid>,
    },
    Import {
        path: PathBuf,
        layer_id: Uuid,
    },
    Merge {
        stack: StackSpec,
        layer_id: Uuid,
        bottom: bool,
    },
    Compress {
        layer: LayerSpec,
        path: PathBuf,
    },
    /// Answers where these layers may differ from whatever lies below them.
    Ranges {
        stack: StackSpec,
    },
    Flatten {
        stack: StackSpec,
        path: PathBuf,
    },
}

pub struct Service {
    pub catalog: Arc<Catalog>,
    pub chunks: Arc<Chunks>,
    pub exports: Arc<Exports>,
    pub fuse: FuseFrontend,
    pub ublk: UblkFrontend,
    pub keeper_pid: u32,
    pub resend: bool,
}

impl Service {
    /// Runs on a thread of its own.
    pub fn handle(&self, request: Request) -> io::Result<Value> {
        match request {
            Request::Hello { cache_bytes } => return self.hello(cache_bytes),
            Request::Open { kind, name, stack, via, impatient, dump } => {
                let path = self.open(kind, &name, &stack, via, Writer { impatient, dump });
                return Ok(json!(path.context(format_args!("cannot open {} {name}", kind.as_str()))?));
            }
            Request::List => {
                return Ok(json!({
                    "disks": self.exports.names(Kind::Disk),
                    "memories": self.exports.names(Kind::Memory),
                }));
            }
            Request::LayersInUse => return Ok(json!(self.exports.layers_in_use())),
            Request::Cached => return Ok(json!(self.chunks.cached_bytes())),
            Request::Forget { layer_ids } => self.catalog.forget(&layer_ids),
            Request::Close { kind, name } => {
                self.exports.close(kind, &name)?.inspect(|export| self.frontend(export).detach(export));
            }
            Request::Seal { name, layer_id } => {
                self.seal(&name, layer_id).context(format_args!("cannot seal disk {name}"))?;
            }
            Request::BeginTrim { name, trim_id } => {
                let export = self.open_disk(&name)?;
                let is_worthwhile = export.disk()?.unsealed_bytes() >= LEAST_TRIMMED_BYTES;
                if is_worthwhile {
                    export.disk()?.begin_trim(trim_id);
                }
                return Ok(json!(is_worthwhile));
            }
            Request::BeginWipe { name, trim_id } => self.open_disk(&name)?.disk()?.begin_trim(trim_id),
            Request::Wipe { name, trim_id, free } => {
                self.open_disk(&name)?.disk()?.wipe(trim_id, free.into_iter().map(|(start, end)| start..end))?;
            }
            Request::Trim { name, trim_id, free } => {
                self.open_disk(&name)?.disk()?.trim(trim_id, free.into_iter().map(|(start, end)| start..end))?;
            }
            Request::Capture { pid, address, bytes, layer_id, previous } => {
                let previous = self.local_top(&previous);
                let address = address.parse().map_err(|_| invalid(format!("{address} is not an address")))?;
                self.make_layer(layer_id, |file| capture::capture(pid, address, bytes, &previous, layer_id, file))
                    .context(format_args!("cannot capture the memory of process {pid}"))?;
            }
            Request::Import { path, layer_id } => {
                self.make_layer(layer_id, |file| convert::import(self.plain(&path)?, layer_id, file))?;
            }
            Request::Merge { stack, layer_id, bottom } => self.make_layer(layer_id, |file| {
                stack.check()?;
                let layers = self.catalog.open(&stack.layers, None)?;
                convert::yield_to_guests();
                convert::merge(&layers, stack.bytes, bottom, layer_id, file)
            })?,
            Request::Compress { layer, path } => {
                let layer = self.catalog.open(&[layer], None)?;
                convert::yield_to_guests();
                convert::compress(&layer, self.plain(&path)?)?.replace()?;
            }
            Request::Ranges { stack } => {
                stack.check()?;
                return Ok(json!(self.catalog.open(&stack.layers, None)?.ranges(MAX_RANGES)));
            }
            Request::Flatten { stack, path } => {
                stack.check()?;
                let layers = self.catalog.open(&stack.layers, None)?;
                convert::flatten(&layers, stack.bytes, self.plain(&path)?)?.replace()?;
            }
        }
        Ok(Value::Null)
    }

    /// Returns once it has got, one after another, the locks that requests and I/O need.
    pub fn probe_locks(&self) {
        self.catalog.probe_locks();
        self.chunks.probe_locks();
        self.exports.probe_locks();
    }

    fn hello(&self, cache_bytes: Option<u64>) -> io::Result<Value> {
        if let Some(bytes) = cache_bytes {
            self.chunks.set_cache_bytes(bytes);
        }
        Ok(json!({
            "protocol": PROTOCOL_VERSION,
            "keeperPid": self.keeper_pid,
            "serverPid": process::id(),
            "resend": self.resend,
        }))
    }

    fn frontend(&self, export: &Export) -> &dyn Frontend {
        if export.record.device.is_some() { &self.ublk } else { &self.fuse }
    }

    fn open(&self, kind: Kind, name: &str, stack: &StackSpec, via: Via, writer: Writer) -> io::Result<PathBuf> {
        let (mut device, mut refusal) = (None, None);
        if kind == Kind::Disk && via != Via::Fuse && self.exports.by_name(kind, name).is_none() {
            stack.check()?;
            match self.ublk.reserve(stack.bytes) {
                Ok(id) => device = Some(id),
                Err(error) if via == Via::Auto => refusal = Some(error),
                Err(error) => return Err(error),
            }
        }
        let export = self.exports.open(kind, name, stack, device, writer);
        if let Some(id) = device
            && !export.as_ref().is_ok_and(|export| export.record.device == device)
        {
            self.ublk.release(id);
        }
        let export = export?;
        if let Some(refusal) = refusal {
            log(format_args!("disk {name:?} is a FUSE file: {refusal}"));
        }
        self.frontend(&export).attach(&export)
    }

    fn seal(&self, name: &str, id: Uuid) -> io::Result<()> {
        if self.catalog.path(id).try_exists()? {
            return Ok(());
        }
        let export = self.open_disk(name)?;
        self.frontend(&export).drain(&export)?;
        export.seal(id)
    }

    fn open_disk(&self, name: &str) -> io::Result<Arc<Export>> {
        self.exports.by_name(Kind::Disk, name).ok_or_else(|| not_found("it is not open"))
    }

    /// As many of a chain's top layers as have a file here, so that a capture does not wait for the store.
    fn local_top(&self, chain: &[Uuid]) -> Arc<Stack> {
        let first = chain.iter().rposition(|&id| !self.catalog.path(id).exists()).map_or(0, |missing| missing + 1);
        let layers: Vec<_> = chain[first..].iter().map(|&id| LayerSpec { id, bytes: None }).collect();
        self.catalog.open(&layers, None).unwrap_or_default()
    }

    fn make_layer(&self, id: Uuid, make: impl FnOnce(&Path) -> io::Result<Draft>) -> io::Result<()> {
        let file = self.catalog.path(id);
        if file.try_exists()? { Ok(()) } else { make(&file)?.publish() }
    }

    /// Refuses an export's path: a process that is killed while it waits for its own answer never ends.
    fn plain<'a>(&self, path: &'a Path) -> io::Result<&'a Path> {
        if !path.is_absolute() || self.fuse.serves(path) || self.ublk.serves(path) {
            return Err(invalid(format!("{} must be an absolute path outside the exports", path.display())));
        }
        Ok(path)
    }
}
