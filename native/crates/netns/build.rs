use std::env;
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "src/bin/aenv-jail/read_only_memory.c";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let library = Path::new(&env::var_os("OUT_DIR").expect("cargo names a folder")).join("read_only_memory.so");
    let mut compiler = Command::new(env::var_os("CC").unwrap_or_else(|| "cc".into()));
    compiler.args(["-shared", "-fPIC", "-O2", "-s", "-Wall", SOURCE, "-o"]).arg(library);
    assert!(compiler.status().expect("a C compiler is installed").success(), "{SOURCE} did not compile");
}
