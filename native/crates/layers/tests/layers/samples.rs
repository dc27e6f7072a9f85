//! Layers that the overlaybd project's own tools wrote. They are not part of this repository.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use aenv_layers::{Layer, LayerWriter, Source, Stack, ZFile};

use crate::support::*;

const FIRST_64_MIB_OF_EXT4: &str = "a7405d1545c7bdb63e3d5233a1ce3e34a2564eb8269bfb125202168fb1bdc596";

fn samples_folder() -> Option<PathBuf> {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..");
    let folder = repository.join("../shared/overlaybd/data");
    if !folder.exists() {
        // Not `eprintln!`, whose output the test runner hides.
        std::io::stderr().write_all(b"skipped: there are no sample layers in ../shared/overlaybd/data\n").unwrap();
        return None;
    }
    Some(folder)
}

fn ext4(folder: &Path) -> Vec<u8> {
    Command::new("tar").arg("-xzOf").arg(folder.join("ext4_64.tar.gz")).output().unwrap().stdout
}

fn hello_world(folder: &Path) -> Arc<Layer> {
    open_file(&folder.join("hello-world.layer.tar"))
}

fn sha256(bytes: &[u8]) -> String {
    let mut child = Command::new("sha256sum").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(bytes).unwrap();
    String::from_utf8_lossy(&child.wait_with_output().unwrap().stdout[..64]).into_owned()
}

fn hash_of_first_64_mib<const N: usize>(layers: [Arc<Layer>; N]) -> String {
    sha256(&read_stack(&Stack::new(layers), 64 << 20))
}

#[test]
fn a_layer_from_2021_with_stray_bytes_in_its_headers_is_read() {
    let Some(folder) = samples_folder() else { return };
    let layer = open_bytes(wrap(&ext4(&folder), "ustar"));
    assert_eq!(layer.identity().uuid.to_string(), "c02fb491-b4d4-4904-8684-a014d032af78");
    assert_eq!((layer.identity().virtual_size, layer.extent_count()), (64 << 30, 8323));
    assert_eq!(hash_of_first_64_mib([layer]), FIRST_64_MIB_OF_EXT4);
}

#[test]
fn a_registry_blob_is_read() {
    let Some(folder) = samples_folder() else { return };
    let layer = hello_world(&folder);
    assert_eq!(layer.identity().uuid.to_string(), "01bb4fce-3eb1-b56b-05ad-f99504dafd31");
    assert_eq!(layer.extent_count(), 515);
    assert_eq!(hash_of_first_64_mib([layer]), "3d8fbd5eecce5775369f56d6474998f824b893045b46ff3f47dc3839d9d56fa9");
}

#[test]
fn gaps_show_the_layer_below_and_zeroed_entries_hide_it() {
    let Some(folder) = samples_folder() else { return };
    let (ext4, hello_world) = (open_bytes(ext4(&folder)), hello_world(&folder));
    assert_eq!(
        hash_of_first_64_mib([ext4.clone(), hello_world.clone()]),
        "ef6e0ce8f9afb5bfe5605793c5283ea1b0a2a3f8b51ad9c0cb0a2d76fc093a66"
    );
    assert_eq!(hash_of_first_64_mib([hello_world, ext4]), FIRST_64_MIB_OF_EXT4);
}

#[test]
fn writing_a_layer_again_gives_the_same_bytes() {
    let Some(folder) = samples_folder() else { return };
    let payload = fs::read(folder.join("hello-world.layer.tar")).unwrap()[1536..][..639_491].to_vec();
    let zfile = ZFile::open(Arc::new(payload)).unwrap();
    let mut original = vec![0; zfile.size() as usize];
    zfile.read_at(&mut original, 0).unwrap();
    assert_eq!(sha256(&original), "39195424aa10572fe002262190877b4306a66be9c62c8f1594141b01dc79c2ea");

    let layer = open_bytes(original.clone());
    let mut writer = LayerWriter::new(Vec::new(), layer.identity()).unwrap();
    Stack::new([layer]).merge_into(&mut writer, false).unwrap();
    assert!(writer.finish().unwrap() == original);
}
