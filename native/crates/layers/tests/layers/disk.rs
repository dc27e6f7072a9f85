use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use aenv_layers::{Disk, Stack, Uuid};
use fastrand::Rng;

use crate::support::*;

const SIZE: usize = 1 << 20;

fn empty_disk(size: usize) -> (Home, Disk) {
    let home = Home::new();
    let disk = Disk::create(&home.disk_folder(), Arc::default(), size as u64).unwrap();
    (home, disk)
}

fn append(path: std::path::PathBuf, bytes: &[u8]) {
    File::options().append(true).create(true).open(path).unwrap().write_all(bytes).unwrap();
}

#[test]
fn endless_writes_and_discards_keep_the_files_bounded() {
    let (home, disk) = empty_disk(SIZE);
    let (mut rng, mut model) = (Rng::with_seed(1), vec![0; SIZE]);
    for _ in 0..30_000 {
        let start = 512 * rng.usize(..SIZE / 512 - 16);
        let range = start..start + 512 * rng.usize(1..=16);
        model[range.clone()].fill(if rng.bool() { 0 } else { rng.u8(1..) });
        match model[start] {
            0 => disk.zero(start as u64, range.len() as u64).unwrap(),
            _ => disk.write_at(&model[range], start as u64).unwrap(),
        }
    }
    let length = |name| fs::metadata(home.disk_folder().join(name)).unwrap().len();
    assert!(length("0.data") <= 4096 + SIZE as u64);
    assert!(length("0.journal") < 150_000, "30,000 entries would take 480,000 bytes");
    assert!(read_disk(&home.recover(&Stack::default(), SIZE as u64), 0, SIZE) == model);
}

#[test]
fn a_discard_gives_its_space_back() {
    let (home, disk) = empty_disk(SIZE);
    disk.write_at(&vec![1; SIZE], 0).unwrap();
    disk.zero(0, SIZE as u64 - 4096).unwrap();
    assert!(fs::metadata(home.disk_folder().join("0.data")).unwrap().blocks() * 512 < 65_536);
}

#[test]
fn a_seal_keeps_the_very_file_that_was_written() {
    let (home, disk) = empty_disk(SIZE);
    disk.write_at(b"hello", 1000).unwrap();
    let written = fs::metadata(home.disk_folder().join("0.data")).unwrap().ino();
    home.seal(&disk, Uuid::max());
    disk.write_at(b"later", 1000).unwrap();

    assert_eq!(fs::metadata(home.layer_path(Uuid::max())).unwrap().ino(), written);
    assert_eq!(&read_stack(&Stack::new([open_file(&home.layer_path(Uuid::max()))]), 1005)[1000..], b"hello");
}

#[test]
fn torn_ends_of_the_journal_and_the_seal_log_are_ignored() {
    let (home, disk) = empty_disk(SIZE);
    disk.write_at(b"first", 0).unwrap();
    append(home.disk_folder().join("0.journal"), &[0xff; 7]);
    append(home.disk_folder().join("seals"), b"\n0 ffffffff-ff");

    let disk = home.recover(&Stack::default(), SIZE as u64);
    disk.write_at(b"second", 4096).unwrap();
    let disk = home.recover(&Stack::default(), SIZE as u64);
    home.seal(&disk, Uuid::max());

    assert_eq!(Disk::sealed_layers(&home.disk_folder()).unwrap(), [Uuid::max()]);
    let disk = home.recover(&Stack::default(), SIZE as u64);
    assert_eq!((read_disk(&disk, 0, 5), read_disk(&disk, 4096, 6)), (b"first".to_vec(), b"second".to_vec()));
}

#[test]
fn a_disk_larger_than_its_layers_reads_zeros_beyond_them() {
    let base = Stack::new([open_bytes(write_layer(|writer| writer.data(0, &[7; 512])))]);
    let home = Home::new();
    let disk = Disk::create(&home.disk_folder(), Arc::new(base), 1 << 40).unwrap();
    disk.write_at(b"end", (1 << 40) - 3).unwrap();

    assert_eq!(read_disk(&disk, 510, 4), [7, 7, 0, 0]);
    assert_eq!(read_disk(&disk, (1 << 40) - 5, 5), b"\0\0end");
    assert_eq!(disk.write_at(b"past", (1 << 40) - 3).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(disk.zero(1, u64::MAX).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn reads_during_seals_never_miss_a_write() {
    let (home, disk) = empty_disk(SIZE);
    std::thread::scope(|scope| {
        for lane in 0..3 {
            let disk = &disk;
            // The lanes share sectors, so each write is a change to part of one.
            scope.spawn(move || {
                for round in 0..2000 {
                    let data = [round as u8; 300];
                    disk.write_at(&data, 300 * lane as u64).unwrap();
                    assert_eq!(read_disk(disk, 300 * lane, 300), data);
                }
            });
        }
        (1..=100).for_each(|number| home.seal(&disk, Uuid::from_u128(number)));
    });
}

#[test]
fn a_trim_spares_what_was_written_since_it_began() {
    let (_home, disk) = empty_disk(SIZE);
    let (trim, mut model) = (Uuid::max(), vec![1; SIZE]);
    let content = || {
        let mut content = vec![0; SIZE];
        disk.read_at(&mut content, 0).unwrap();
        content
    };
    disk.write_at(&model, 0).unwrap();
    disk.trim(trim, Some(0..u64::MAX)).unwrap();
    disk.begin_trim(trim);
    disk.trim(Uuid::nil(), Some(0..u64::MAX)).unwrap();
    assert!(content() == model, "only the trim that has begun may discard");

    disk.write_at(&[2; 100], 8200).unwrap();
    disk.trim(trim, [1 << 19..u64::MAX, 100..20_000, 600..9_000, 100..10_000]).unwrap();
    // Only whole sectors go, and a sector that was written in part stays whole.
    for discarded in [512..8192, 8704..19_968, 1 << 19..SIZE] {
        model[discarded].fill(0);
    }
    model[8200..8300].fill(2);
    assert!(content() == model);
    assert!(disk.unsealed_bytes() < 600_000);
}

#[test]
fn a_wipe_leaves_nothing_that_was_discarded_in_the_sealed_file() {
    let (home, disk) = empty_disk(SIZE);
    let (id, mut model) = (Uuid::max(), vec![1; SIZE]);
    // Parts of a page, whole pages, and the end of the file. The first goes before the wipe begins.
    let gone = [512..1024, 8192..12_288, 20_480..50_176, SIZE - 16_384..SIZE];
    gone.iter().for_each(|range| model[range.clone()].fill(0xEE));
    disk.write_at(&model, 0).unwrap();
    disk.zero(512, 512).unwrap();
    assert!(disk.wipe(id, None).is_err(), "it has not begun");

    disk.begin_trim(id);
    disk.wipe(id, gone[1..].iter().map(|range| range.start as u64..range.end as u64)).unwrap();
    home.seal(&disk, id);
    gone.iter().for_each(|range| model[range.clone()].fill(0));
    assert!(read_disk(&disk, 0, SIZE) == model);
    assert!(!fs::read(home.layer_path(id)).unwrap().windows(16).any(|bytes| bytes == [0xEE; 16]));
}
