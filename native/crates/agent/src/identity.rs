//! The files under /etc that a container runtime provides. They live on the disk, so what a user adds is kept.

use std::fs::{self, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::boot::network::GATEWAY;
use crate::error::{Context, Result, tolerate};
use crate::files::read_settings;

const FIRST_HOSTNAME: &str = "sandbox";
const OUR_HOSTS_LINE: &str = "# set by aenv";

/// Runs right after /etc/profile has reset PATH, and before the scripts that add to it.
const PATH_HOOK: &str = "\
# Gives a login shell back the PATH of its image, sandbox or command.
if [ -n \"${AENV_PATH-}\" ]; then export PATH=\"$AENV_PATH\"; unset AENV_PATH; fi
";

pub fn prepare_image() {
    tolerate(fs::create_dir_all("/etc/profile.d").doing("create", "/etc/profile.d"));
    if fs::create_dir("/tmp").is_ok() {
        tolerate(fs::set_permissions("/tmp", Permissions::from_mode(0o1777)).doing("open up", "/tmp"));
    }
    let _ = symlink("/proc/mounts", "/etc/mtab");
    write_name_server();
    tolerate(edit("/etc/profile.d/00-aenv-path.sh", |_| PATH_HOOK.into()));
    let profile = read_settings("/etc/profile");
    if profile.contains("PATH=") && !profile.contains("profile.d") && !profile.contains("AENV_PATH") {
        tolerate(edit("/etc/profile", |_| format!("{profile}\n{PATH_HOOK}")));
    }
    tolerate(rustix::system::sethostname(FIRST_HOSTNAME.as_bytes()).doing("set the host name", FIRST_HOSTNAME));
    write_hostname(FIRST_HOSTNAME);
}

pub fn write_name_server() {
    tolerate(edit("/etc/resolv.conf", with_name_server));
}

pub fn write_hostname(hostname: &str) {
    tolerate(edit("/etc/hosts", |hosts| with_hostname(hosts, hostname)));
    tolerate(edit("/etc/hostname", |_| format!("{hostname}\n")));
}

/// A file that names our resolver is from an earlier boot. Any other came with the image.
fn with_name_server(current: &str) -> String {
    let ours = format!("nameserver {GATEWAY}");
    if current.lines().any(|line| line == ours) { current.into() } else { ours + "\n" }
}

fn with_hostname(hosts: &str, hostname: &str) -> String {
    let mut lines: Vec<&str> = hosts.lines().filter(|line| !line.ends_with(OUR_HOSTS_LINE)).collect();
    for (address, line) in [("::1", "::1\tlocalhost ip6-localhost ip6-loopback"), ("127.0.0.1", "127.0.0.1\tlocalhost")]
    {
        if !lines.iter().any(|line| line.split_whitespace().next() == Some(address) && line.contains("localhost")) {
            lines.insert(0, line);
        }
    }
    format!("{}\n127.0.1.1\t{hostname} {OUR_HOSTS_LINE}\n", lines.join("\n"))
}

/// Replaces a link with a file. A file is overwritten in place, which works on a full disk.
fn edit(path: &str, change: impl FnOnce(&str) -> String) -> Result<()> {
    if fs::symlink_metadata(path).is_ok_and(|found| !found.is_file()) {
        fs::remove_file(path).doing("replace", path)?;
    }
    let current = read_settings(path);
    let wanted = change(&current);
    if wanted == current {
        return Ok(());
    }
    let mut file = OpenOptions::new().write(true).create(true).truncate(false).open(path).doing("open", path)?;
    file.write_all(wanted.as_bytes()).doing("write", path)?;
    if wanted.len() < current.len() {
        file.set_len(wanted.len() as u64).doing("write", path)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_hostname_replaces_the_old_and_keeps_what_the_user_added() {
        let edited = with_hostname("", "first") + "10.0.0.7 database";
        let hosts = with_hostname(&edited, "second");
        assert!(hosts.starts_with("127.0.0.1\tlocalhost\n::1\tlocalhost"));
        assert!(hosts.contains("10.0.0.7 database\n") && hosts.contains("\tsecond ") && !hosts.contains("first"));
        assert_eq!(with_hostname(&hosts, "second"), hosts);
    }

    #[test]
    fn the_resolver_of_an_image_is_replaced_but_additions_to_ours_stay() {
        let ours = with_name_server("nameserver 10.1.1.1\n");
        assert_eq!(ours, "nameserver 169.254.0.22\n");
        let edited = ours + "search example.test\n";
        assert_eq!(with_name_server(&edited), edited);
    }
}
