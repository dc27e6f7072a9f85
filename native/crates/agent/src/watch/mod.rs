//! Changes below a directory, either streamed to a call or kept until the host asks.

mod tree;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};

use serde::Deserialize;
use serde_json::json;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::call::{Call, Reply, empty_reply, reply};
use crate::error::{Code, Error, Result};
use crate::files::Place;
use crate::tasks::{Owned, blocking, pollable};
use tree::{Event, Tree};

const MAX_WATCHERS: usize = 256;
const BATCH_EVENTS: usize = 128;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Watch {
    at: Place,
    recursive: bool,
    include_entry: bool,
    allow_network_mounts: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WatcherId {
    id: u64,
}

struct Watcher {
    readiness: AsyncFd<Arc<OwnedFd>>,
    tree: Arc<Mutex<Tree>>,
}

impl Watcher {
    async fn new(request: Watch) -> Result<Self> {
        let tree = blocking(move || Tree::new(request)).await?;
        let readiness = pollable(tree.inotify.clone(), Interest::READABLE)?;
        Ok(Self { readiness, tree: Arc::new(Mutex::new(tree)) })
    }

    async fn with_tree<T: Send + 'static>(&self, work: fn(&mut Tree) -> Result<T>) -> Result<T> {
        let tree = self.tree.clone();
        blocking(move || work(&mut tree.lock().unwrap_or_else(PoisonError::into_inner))).await
    }

    /// Works on the tree once the kernel has changes for it.
    async fn when_changed<T: Send + 'static>(&self, work: fn(&mut Tree) -> Result<T>) -> Result<T> {
        while rustix::io::ioctl_fionread(self.readiness.get_ref())? == 0 {
            self.readiness.readable().await?.clear_ready();
        }
        self.with_tree(work).await
    }
}

async fn send_events(call: &Call, events: &[Event]) -> Result<()> {
    for batch in events.chunks(BATCH_EVENTS) {
        call.send_message(&batch).await?;
    }
    Ok(())
}

impl Watch {
    pub async fn stream(self, call: &Call) -> Result<Reply> {
        let watcher = Watcher::new(self).await?;
        call.send_message(&json!({})).await?;
        loop {
            send_events(call, &watcher.when_changed(Tree::take_events).await?).await?;
        }
    }
}

#[derive(Default)]
pub struct Watchers {
    /// Each with the task that follows new directories between polls.
    by_id: RefCell<HashMap<u64, (Rc<Watcher>, Owned)>>,
    last_id: Cell<u64>,
}

fn not_found(id: u64) -> Error {
    Code::NotFound.error(format!("watcher {id} not found"))
}

impl Watchers {
    pub async fn create(&self, request: Watch) -> Result<Reply> {
        let watcher = Rc::new(Watcher::new(request).await?);
        if self.by_id.borrow().len() >= MAX_WATCHERS {
            return Err(Code::Exhausted.error(format!("{MAX_WATCHERS} watchers already exist; stop some first")));
        }
        let following = watcher.clone();
        let task = Owned::spawn(async move { while following.when_changed(Tree::collect).await.is_ok() {} });
        let id = self.last_id.get() + 1;
        self.last_id.set(id);
        self.by_id.borrow_mut().insert(id, (watcher, task));
        reply(&json!({ "id": id }))
    }

    pub async fn poll(&self, WatcherId { id }: WatcherId, call: &Call) -> Result<Reply> {
        let watcher = self.by_id.borrow().get(&id).map(|(watcher, _)| watcher.clone()).ok_or_else(|| not_found(id))?;
        send_events(call, &watcher.with_tree(Tree::take_events).await?).await?;
        empty_reply()
    }

    pub fn remove(&self, WatcherId { id }: WatcherId) -> Result<Reply> {
        self.by_id.borrow_mut().remove(&id).ok_or_else(|| not_found(id))?;
        empty_reply()
    }
}
