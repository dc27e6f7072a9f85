//! What this program does under the name `modprobe`. The kernel calls it so, and so do images that have no other.

use std::collections::HashSet;
use std::ffi::CString;
use std::fs::{self, File};
use std::path::Path;
use std::process::ExitCode;

use rustix::io::Errno;
use rustix::system::{delete_module, finit_module};

use crate::error::{Code, Context, Result};

pub const MODULES: &str = "/dev/.aenv/modules";
const COMPRESSED_FILE: i32 = 4;

#[derive(Debug, Default, PartialEq)]
struct Arguments {
    names: Vec<String>,
    parameters: String,
    quiet: bool,
    remove: bool,
    dry_run: bool,
}

fn parse(words: impl Iterator<Item = String>) -> Result<Arguments> {
    let (mut arguments, mut all) = (Arguments::default(), false);
    for word in words {
        let options = match word.strip_prefix('-') {
            Some(long) if long.starts_with('-') => vec![word.clone()],
            Some(letters) => letters.chars().map(|letter| format!("-{letter}")).collect(),
            None => {
                arguments.names.push(word);
                continue;
            }
        };
        for option in options {
            match option.as_str() {
                "-a" | "--all" => all = true,
                "-q" | "--quiet" => arguments.quiet = true,
                "-r" | "--remove" => arguments.remove = true,
                "-n" | "--dry-run" => arguments.dry_run = true,
                "--" | "-v" | "--verbose" | "-s" | "--syslog" | "-b" | "--use-blacklist" => {}
                _ => {
                    return Err(Code::Invalid.error(format!("the option {option} needs kmod's modprobe; install kmod")));
                }
            }
        }
    }
    if arguments.names.is_empty() {
        return Err(Code::Invalid.error("name a module: modprobe [-anqr] <module> [<parameter>=<value>...]"));
    }
    if !all && !arguments.remove {
        arguments.parameters = arguments.names.split_off(1).join(" ");
    }
    Ok(arguments)
}

fn name_of(path: &str) -> String {
    path.rsplit('/').next().and_then(|file| file.split(".ko").next()).unwrap_or_default().replace('-', "_")
}

fn text(word: &str) -> CString {
    CString::new(word).unwrap_or_default()
}

/// The text files that `depmod` writes.
struct Index {
    dependencies: String,
    soft_dependencies: String,
    aliases: String,
    built_in: String,
}

impl Index {
    fn read() -> Result<Self> {
        let read = |name| fs::read_to_string(format!("{MODULES}/modules.{name}")).doing("read the index in", MODULES);
        Ok(Self {
            dependencies: read("dep")?,
            soft_dependencies: read("softdep")?,
            aliases: read("alias")?,
            built_in: read("builtin")?,
        })
    }

    /// Its file, and those of all the modules that it needs.
    fn entry(&self, module: &str) -> Option<(&str, &str)> {
        self.dependencies.lines().filter_map(|line| line.split_once(':')).find(|(path, _)| name_of(path) == module)
    }

    /// The modules that a name or an alias stands for. One that is built in needs none.
    fn resolve(&self, name: &str) -> Option<Vec<String>> {
        let module = name.replace('-', "_");
        if self.entry(&module).is_some() {
            return Some(vec![module]);
        }
        if self.built_in.lines().any(|path| name_of(path) == module) {
            return Some(Vec::new());
        }
        let wanted = text(name);
        // SAFETY: both strings are terminated.
        let fits = |pattern: &str| unsafe { libc::fnmatch(text(pattern).as_ptr(), wanted.as_ptr(), 0) == 0 };
        let aliases = self.aliases.lines().filter_map(|line| line.strip_prefix("alias ")?.split_once(' '));
        let found =
            aliases.filter(|(alias, _)| alias.replace('-', "_") == module || (alias.contains('*') && fits(alias)));
        Some(found.map(|(_, module)| module.to_owned()).collect::<Vec<_>>()).filter(|modules| !modules.is_empty())
    }

    /// Those that it calls on by name while it starts.
    fn wanted_first(&self, module: &str) -> Vec<String> {
        let prefix = format!("softdep {module} pre: ");
        let lines = self.soft_dependencies.lines().filter_map(|line| line.strip_prefix(&prefix));
        let names = lines.flat_map(|line| line.split(' ').take_while(|word| *word != "post:"));
        names.filter_map(|name| self.resolve(name)).flatten().collect()
    }

    fn load(&self, module: &str, parameters: &str, seen: &mut HashSet<String>) -> Result<()> {
        let Some((path, needed)) = self.entry(module) else { return Ok(()) };
        let is_live = fs::read(format!("/sys/module/{module}/initstate")).is_ok_and(|state| state == b"live\n");
        if is_live || !seen.insert(module.into()) {
            return Ok(());
        }
        for other in self.wanted_first(module) {
            let _ = self.load(&other, "", seen);
        }
        for other in needed.split_whitespace() {
            self.load(&name_of(other), "", seen)?;
        }
        let flags = if path.ends_with(".ko") { 0 } else { COMPRESSED_FILE };
        match finit_module(File::open(Path::new(MODULES).join(path))?, &text(parameters), flags) {
            Err(Errno::EXIST) => Ok(()),
            result => result.doing("load", module),
        }
    }
}

fn follow(index: &Index, arguments: &Arguments, name: &str) -> Result<()> {
    let modules =
        index.resolve(name).ok_or_else(|| Code::NotFound.error(format!("this kernel has no module '{name}'")))?;
    let act = |module: &String| match arguments {
        Arguments { dry_run: true, .. } => Ok(()),
        Arguments { remove: true, .. } => match delete_module(&text(module), libc::O_NONBLOCK) {
            Err(Errno::NOENT) => Ok(()),
            Err(Errno::AGAIN) => Err(Code::Failed.error(format!("the module '{module}' is in use"))),
            result => result.doing("remove", module),
        },
        _ => index.load(module, &arguments.parameters, &mut HashSet::new()),
    };
    // Of several modules with one alias, some are for other hardware.
    modules.iter().map(act).reduce(Result::or).unwrap_or(Ok(()))
}

pub fn load(module: &str) -> Result<()> {
    follow(&Index::read()?, &Arguments::default(), module)
}

pub fn main() -> ExitCode {
    let arguments = parse(std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()));
    let errors = match arguments.as_ref().map_err(Clone::clone).and_then(|arguments| Ok((arguments, Index::read()?))) {
        Ok((arguments, index)) => {
            arguments.names.iter().filter_map(|name| follow(&index, arguments, name).err()).collect()
        }
        Err(error) => vec![error],
    };
    if !arguments.is_ok_and(|arguments| arguments.quiet) {
        errors.iter().for_each(|error| eprintln!("modprobe: {error}"));
    }
    if errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Result<Arguments> {
        parse(line.split_whitespace().map(String::from))
    }

    #[test]
    fn words_after_the_first_are_parameters_unless_all_are_modules() {
        let one = parsed("-q -- dummy numdummies=2").unwrap();
        assert_eq!((one.names, one.parameters, one.quiet), (vec!["dummy".into()], "numdummies=2".into(), true));
        assert_eq!(parsed("-va bridge br_netfilter").unwrap().names, ["bridge", "br_netfilter"]);
        assert!(parsed("--show-depends bridge").unwrap_err().message.contains("install kmod"));
        assert!(parsed("-q").is_err());
    }

    #[test]
    fn a_name_is_a_module_then_built_in_then_an_alias() {
        let index = Index {
            dependencies: "kernel/a-b.ko.xz: kernel/c.ko.xz\nkernel/c.ko.xz:\n".into(),
            soft_dependencies: "softdep c pre: rtnl-link-x fuse post: c\n".into(),
            aliases: "# A comment\nalias rtnl-link-x a_b\nalias char-major-4-* c\nalias fuse c\n".into(),
            built_in: "kernel/fs/fuse/fuse.ko\n".into(),
        };
        for (name, module) in [("a-b", "a_b"), ("a_b", "a_b"), ("rtnl_link_x", "a_b"), ("char-major-4-7", "c")] {
            assert_eq!(index.resolve(name).unwrap(), [module]);
        }
        assert_eq!(index.resolve("fuse"), Some(Vec::new()));
        assert_eq!(index.resolve("absent"), None);
        assert_eq!(index.wanted_first("c"), ["a_b"]);
    }
}
