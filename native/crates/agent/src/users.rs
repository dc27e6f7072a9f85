//! Users and groups, by Docker's rules. The files are read at each call, so an account works as soon as it is added.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::call::{Reply, reply};
use crate::error::{Code, Result};
use crate::files::read_settings;
use crate::tasks::blocking;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LookUp {
    user: String,
}

impl LookUp {
    pub async fn run(self) -> Result<Reply> {
        blocking(move || reply(&Accounts::load().resolve(&self.user)?)).await
    }
}

pub struct Accounts {
    passwd: String,
    group: String,
}

/// A line of either file: the name, the id, and the fields after it.
fn records(file: &str) -> impl Iterator<Item = (&str, u32, std::str::Split<'_, char>)> {
    file.lines().filter_map(|line| {
        let mut fields = line.trim().split(':');
        Some((fields.next()?, parse_id(fields.nth(1)?)?, fields))
    })
}

/// The highest value is no id: it tells the kernel to leave the id as it is.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

/// An image may have no account files at all.
fn bare_id(text: &str) -> Option<u32> {
    if text == "root" { Some(0) } else { parse_id(text) }
}

impl Accounts {
    pub fn load() -> Self {
        Self { passwd: read_settings("/etc/passwd"), group: read_settings("/etc/group") }
    }

    /// `spec` is a name or a uid, optionally followed by a colon and a group's name or gid.
    pub fn resolve(&self, spec: &str) -> Result<User> {
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        let mut found =
            self.user(user).ok_or_else(|| Code::UnknownUser.error(format!("invalid username: '{user}'")))?;
        if group.is_empty() {
            let is_member = |members: &str| members.split(',').any(|member| member == found.name);
            let memberships = records(&self.group).filter(|(_, _, rest)| rest.clone().next().is_some_and(is_member));
            found.groups = memberships.map(|(_, gid, _)| gid).filter(|gid| *gid != found.gid).collect();
        } else {
            let gid = records(&self.group).find(|(name, ..)| *name == group).map(|(_, gid, _)| gid).or(bare_id(group));
            found.gid = gid.ok_or_else(|| Code::UnknownUser.error(format!("invalid group: '{group}'")))?;
        }
        found.groups.insert(0, found.gid);
        Ok(found)
    }

    fn user(&self, user: &str) -> Option<User> {
        let id = parse_id(user);
        let Some((name, uid, mut rest)) =
            records(&self.passwd).find(|(name, uid, _)| *name == user || Some(*uid) == id)
        else {
            let uid = bare_id(user)?;
            let (name, home) = if uid == 0 { ("root", "/root") } else { (user, "/") };
            return Some(User { name: name.into(), uid, gid: 0, groups: Vec::new(), home: home.into() });
        };
        let gid = rest.next().and_then(parse_id).unwrap_or(0);
        let home = rest.nth(1).filter(|home| home.starts_with('/')).unwrap_or("/");
        Some(User { name: name.into(), uid, gid, groups: Vec::new(), home: home.into() })
    }

    pub fn names(&self) -> Names {
        let by_id = |file| {
            let mut names = HashMap::new();
            for (name, id, _) in records(file) {
                names.entry(id).or_insert_with(|| name.to_owned());
            }
            names
        };
        Names { users: by_id(&self.passwd), groups: by_id(&self.group) }
    }
}

/// An id without a name is shown as its number.
pub struct Names {
    users: HashMap<u32, String>,
    groups: HashMap<u32, String>,
}

impl Names {
    pub fn user(&self, uid: u32) -> String {
        self.users.get(&uid).cloned().unwrap_or_else(|| uid.to_string())
    }

    pub fn group(&self, gid: u32) -> String {
        self.groups.get(&gid).cloned().unwrap_or_else(|| gid.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(spec: &str) -> Result<(u32, Vec<u32>, String)> {
        let passwd = "# a comment\nbroken\nann:x:1000:100:Ann:/home/ann:/bin/sh\r\n".into();
        let group = "users:x:100:ann\nsudo:x:27:bob,ann\nstaff:x:50:anna\n".into();
        Accounts { passwd, group }.resolve(spec).map(|user| (user.uid, user.groups, user.home))
    }

    #[test]
    fn a_name_and_its_uid_give_the_same_user_with_supplementary_groups() {
        for spec in ["ann", "1000", "ann:"] {
            assert_eq!(resolve(spec).unwrap(), (1000, vec![100, 27], "/home/ann".into()));
        }
    }

    #[test]
    fn a_named_group_is_the_only_one() {
        assert_eq!(resolve("ann:staff").unwrap().1, [50]);
        assert_eq!(resolve("ann:77").unwrap().1, [77]);
    }

    #[test]
    fn root_and_numbers_need_no_account() {
        assert_eq!(resolve("4242").unwrap(), (4242, vec![0], "/".into()));
        assert_eq!(resolve("root").unwrap(), (0, vec![0], "/root".into()));
    }

    #[test]
    fn unknown_names_and_the_id_that_changes_nothing_are_refused() {
        for spec in ["bob", "", "ann:nope", "4294967295", "ann:4294967295", "-1"] {
            assert_eq!(resolve(spec).unwrap_err().code, Code::UnknownUser, "{spec}");
        }
    }
}
