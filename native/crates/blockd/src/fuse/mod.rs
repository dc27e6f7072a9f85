//! Exports as FUSE files: `<mount point>/<number>/disk` or `memory`.
//!
//! The library is `fuse-backend-rs` because it handles single messages on any descriptor, and so can take up a
//! session that another process began. `fuser` insists on seeing the handshake.

mod connection;
mod files;
mod workers;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::connection::Connection;
pub use self::connection::mount;
use self::files::{Files, folder_inode};
use crate::exports::{Export, Exports, Frontend};

pub struct FuseFrontend {
    connection: Arc<Connection>,
    /// The mount point, as a path that works in any mount namespace.
    root: PathBuf,
}

impl FuseFrontend {
    pub fn start(device: File, resend: bool, root: PathBuf, exports: Arc<Exports>) -> io::Result<Self> {
        let connection = Arc::new(Connection::resume(device, resend)?);
        workers::start(connection.clone(), Files::new(exports, connection.clone()))?;
        Ok(Self { connection, root })
    }
}

impl Frontend for FuseFrontend {
    fn attach(&self, export: &Arc<Export>) -> io::Result<PathBuf> {
        Ok(self.root.join(export.record.number.to_string()).join(export.record.kind.as_str()))
    }

    /// Disks bypass the page cache.
    fn drain(&self, _: &Arc<Export>) -> io::Result<()> {
        Ok(())
    }

    fn detach(&self, export: &Export) {
        // This locks the file's folder. Were that shared, it could wait for another export's look-up, and a process
        // killed in that wait would never end.
        self.connection.forget_entry(folder_inode(export.record.number), export.record.kind.as_str());
    }

    fn serves(&self, path: &Path) -> bool {
        path.starts_with(&self.root)
    }
}
