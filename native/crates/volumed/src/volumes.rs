//! The folder of all volumes, which other hosts' servers use at the same time.

use std::collections::HashMap;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::fs::{self, Mode};
use rustix::io::Errno;
use serde::Serialize;
use uuid::Uuid;

use crate::account::Balance;
use crate::error::{Error, Result, unless_missing};
use crate::node::{Name, Node};
use crate::reserve::{Allowance, spare_bytes};
use crate::system::{locked, now_ms, random_name, spawn, warn};
use crate::tree;
use crate::volume::{Record, Volume};

/// Holds removed volumes until they are erased, and new ones until they are whole.
const TRASH: &str = "trash";
const NEW_PREFIX: &str = "new-";
const NEW_KEPT_SECONDS: i64 = 3600;

const TICK: Duration = Duration::from_millis(500);
const RECOUNT_CHECK: Duration = Duration::from_secs(2);
const TRASH_CHECK: Duration = Duration::from_secs(60);
const KEPT_OPEN: Duration = Duration::from_secs(60);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    id: Uuid,
    used_bytes: u64,
    limit_bytes: u64,
    created_at: u64,
}

impl Usage {
    fn new(id: Uuid, balance: Balance, created_at: u64) -> Self {
        Self { id, used_bytes: balance.used, limit_bytes: balance.limit, created_at }
    }
}

pub struct Volumes {
    /// With the time of the last use.
    open: Mutex<HashMap<Uuid, (Arc<Volume>, Instant)>>,
    disk: Arc<Allowance>,
    removals: SyncSender<()>,
}

fn folder_of(id: Uuid) -> Result<Node> {
    unless_missing(Node::top()?.child(Name::new(&id.to_string())?))?.ok_or(Error::NoVolume)
}

fn trash() -> Result<Node> {
    match fs::mkdirat(fs::CWD, TRASH, Mode::RWXU) {
        Ok(()) | Err(Errno::EXIST) => Node::top()?.child(Name::new(TRASH)?),
        Err(errno) => Err(errno.into()),
    }
}

fn empty_trash() -> Result<()> {
    let trash = trash()?;
    let erase = |name: Name| {
        let folder = trash.child(name)?;
        let is_young = (now_ms() / 1000) as i64 - folder.stat.stx_mtime.tv_sec < NEW_KEPT_SECONDS;
        if is_young && name.bytes().starts_with(NEW_PREFIX.as_bytes()) {
            return Ok(());
        }
        unless_missing(Record::erase(&folder))?;
        tree::erase(&trash, name)
    };
    for name in trash.names()? {
        match unless_missing(erase(Name::new(&name?)?)) {
            // A call was still under way in it, or it is open over NFS.
            Ok(_) | Err(Error::Os(Errno::NOTEMPTY | Errno::BUSY)) => {}
            Err(error) => warn(format_args!("could not erase a removed volume: {error}")),
        }
    }
    Ok(())
}

fn require_handles() -> std::result::Result<(), String> {
    // A FUSE file system's handles may differ between hosts, and go stale with the kernel's cache.
    if fs::statfs(".").is_ok_and(|system| system.f_type == libc::FUSE_SUPER_MAGIC) {
        return Err("its file system is FUSE, whose file handles do not last".into());
    }
    let reopened = Node::top().and_then(|top| Node::by_handle(&top.handle()?));
    reopened.map(drop).map_err(|error| format!("its file system cannot open files by handle: {error}"))
}

impl Volumes {
    /// In the working directory. This starts the threads that look after them.
    pub fn open() -> std::result::Result<Arc<Self>, Box<dyn std::error::Error>> {
        require_handles()?;
        let (removals, removed) = sync_channel(1);
        let volumes = Arc::new(Self { open: Mutex::default(), disk: Arc::default(), removals });
        let (ticked, counted) = (volumes.clone(), volumes.clone());
        spawn(move || ticked.repeat(TICK, "settle", |volume| volume.account.tick()))?;
        spawn(move || counted.repeat(RECOUNT_CHECK, "count", Volume::recount))?;
        spawn(move || {
            loop {
                if let Err(error) = empty_trash() {
                    warn(format_args!("could not look for removed volumes: {error}"));
                }
                let _ = removed.recv_timeout(TRASH_CHECK);
            }
        })?;
        Ok(volumes)
    }

    pub fn get(&self, id: Uuid) -> Result<Arc<Volume>> {
        let known = locked(&self.open).get_mut(&id).map(|(volume, used_at)| {
            *used_at = Instant::now();
            volume.clone()
        });
        if let Some(volume) = known {
            if volume.exists()? {
                return Ok(volume);
            }
            locked(&self.open).remove(&id);
        }
        let volume =
            Arc::new(unless_missing(Volume::open(id, folder_of(id)?, self.disk.clone()))?.ok_or(Error::NoVolume)?);
        Ok(locked(&self.open).entry(id).or_insert((volume, Instant::now())).0.clone())
    }

    /// One that exists is left as it is.
    pub fn create(&self, id: Uuid, limit: u64) -> Result<()> {
        if unless_missing(folder_of(id))?.is_none() {
            if spare_bytes()? == 0 {
                return Err(Error::DiskFull);
            }
            let (trash, draft) = (trash()?, format!("{NEW_PREFIX}{}", random_name()));
            fs::mkdirat(&trash, &draft, Mode::RWXU)?;
            Volume::prepare(&trash.child(Name::new(&draft)?)?, limit)?;
            match fs::renameat(&trash, &draft, fs::CWD, id.to_string()) {
                Err(Errno::NOTEMPTY | Errno::EXIST) => tree::erase(&trash, Name::new(&draft)?)?,
                other => other?,
            }
        }
        Node::top()?.sync()
    }

    pub fn remove(&self, id: Uuid) -> Result<()> {
        let Some(folder) = unless_missing(folder_of(id))? else { return Ok(()) };
        unless_missing(fs::renameat(fs::CWD, id.to_string(), trash()?, random_name()).map_err(Error::from))?;
        unless_missing(Record::erase(&folder))?;
        let _closed = locked(&self.open).remove(&id);
        // If it is full, the thread has been woken already.
        let _ = self.removals.try_send(());
        Node::top()?.sync()
    }

    pub fn usage(&self, id: Uuid) -> Result<Option<Usage>> {
        unless_missing(self.get(id).and_then(|volume| Ok(Usage::new(id, volume.account.balance()?, volume.created_at))))
    }

    pub fn list(&self, after: Option<&str>, limit: usize) -> Result<Vec<Usage>> {
        let mut ids = Vec::new();
        for name in Node::top()?.names()? {
            let name = name?;
            if after.is_none_or(|after| name.as_slice() > after.as_bytes()) {
                ids.extend(Uuid::try_parse_ascii(&name));
            }
        }
        ids.sort_unstable();
        ids.into_iter().filter_map(|id| self.peek(id).transpose()).take(limit).collect()
    }

    /// Before the process ends, so that it is not taken for one that has died.
    pub fn close(&self) {
        for volume in self.all_open() {
            let _ = volume.account.close();
        }
    }

    /// Keeps the volume open only if its count may need healing.
    fn peek(&self, id: Uuid) -> Result<Option<Usage>> {
        let read = |folder: Node| Ok((Balance::read(&folder)?, Record::read(&folder)?));
        match unless_missing(folder_of(id).and_then(read))? {
            Some((balance, _)) if balance.open_sessions > 0 => self.usage(id),
            found => Ok(found.map(|(balance, record)| Usage::new(id, balance, record.created_at))),
        }
    }

    /// Also closes those that have not been used lately.
    fn all_open(&self) -> Vec<Arc<Volume>> {
        let mut open = locked(&self.open);
        let all = open.values().map(|(volume, _)| volume.clone()).collect();
        // One holder is the map, and one is that list.
        open.retain(|_, (volume, used_at)| used_at.elapsed() < KEPT_OPEN || Arc::strong_count(volume) > 2);
        all
    }

    fn repeat(&self, interval: Duration, verb: &str, work: impl Fn(&Volume) -> Result<()>) {
        loop {
            sleep(interval);
            for volume in self.all_open() {
                if let Err(error) = unless_missing(work(&volume)) {
                    warn(format_args!("could not {verb} volume {}: {error}", volume.id));
                }
            }
        }
    }
}
