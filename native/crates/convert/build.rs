fn main() {
    println!("cargo::rerun-if-changed=src/ext4/shim.c");
    cc::Build::new().file("src/ext4/shim.c").compile("shim");
    println!("cargo::rustc-link-lib=ext2fs");
    println!("cargo::rustc-link-lib=com_err");
}
