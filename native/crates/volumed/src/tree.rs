//! Walks a tree of any depth, with neither recursion nor a descriptor for each level.

use rustix::fs::Statx;

use crate::error::{Result, unless_missing};
use crate::node::{KernelHandle, Name, Node, is_folder};

struct Level {
    handle: KernelHandle,
    name: Vec<u8>,
    cookie: u64,
}

/// Calls `visit` with the parent, name and attributes of `name` and of all that is below it, each folder after its
/// children. What disappears meanwhile is skipped.
pub fn walk(parent: &Node, name: Name, mut visit: impl FnMut(&Node, Name, &Statx) -> Result<()>) -> Result<()> {
    let Some(top) = unless_missing(enter(parent, name, &mut visit))?.flatten() else { return Ok(()) };
    let mut levels = vec![top];
    while let Some(mut level) = levels.pop() {
        if let Some(below) = unless_missing(advance(&mut level, &mut visit))?.flatten() {
            levels.extend([level, below]);
            continue;
        }
        let name = Name::new(&level.name)?;
        let mut leave = |parent: &Node| visit(parent, name, &parent.stat_of(name)?);
        unless_missing(match levels.last() {
            Some(above) => Node::by_handle(&above.handle).and_then(|above| leave(&above)),
            None => leave(parent),
        })?;
    }
    Ok(())
}

/// For what is in no volume's count.
pub fn erase(parent: &Node, name: Name) -> Result<()> {
    walk(parent, name, |parent, name, stat| parent.unlink(name, is_folder(stat)))
}

/// Visits a file, or gives the level of a folder.
fn enter(
    parent: &Node,
    name: Name,
    visit: &mut impl FnMut(&Node, Name, &Statx) -> Result<()>,
) -> Result<Option<Level>> {
    let stat = parent.stat_of(name)?;
    if !is_folder(&stat) {
        return visit(parent, name, &stat).map(|()| None);
    }
    Ok(Some(Level { handle: parent.child(name)?.handle()?, name: name.bytes().to_vec(), cookie: 0 }))
}

/// Visits files up to the next folder.
fn advance(level: &mut Level, visit: &mut impl FnMut(&Node, Name, &Statx) -> Result<()>) -> Result<Option<Level>> {
    let folder = Node::by_handle(&level.handle)?;
    for entry in folder.entries(level.cookie)? {
        let entry = entry?;
        level.cookie = entry.cookie;
        let Ok(name) = Name::new(&entry.name) else { continue };
        if let Some(below) = unless_missing(enter(&folder, name, visit))?.flatten() {
            return Ok(Some(below));
        }
    }
    Ok(None)
}
