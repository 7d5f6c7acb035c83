//! A folder under load: on a small disk, with many prompts, and with several writers.

use std::fs;
use std::path::Path;

use mlx_rs::Array;
use serde_json::json;
use tempfile::TempDir;

use super::folder::Folder;
use super::index::Index;
use super::space::Space;
use super::{Lookup, Save};
use crate::cache::{Content, RawLayers, RawState};
use crate::{Digest, SequenceId};

const ROOT: Digest = [7; 32];
const TOKEN_BYTES: usize = 400;
const DISK_BYTES: u64 = 1_000_000;

fn content(number: u32, len: usize) -> Content {
    Content { tokens: vec![number; len], ..Content::default() }
}

fn save(number: u32, len: usize) -> Save {
    let token = json!({"element": "F32", "dims": [1, 1, 1, TOKEN_BYTES / 4]});
    let shape = json!({"History": {"pattern": "Causal", "start": 0, "token": [token]}});
    let bytes = vec![0_u8; len * TOKEN_BYTES];
    let kv = RawLayers {
        shapes: vec![serde_json::from_value(shape).unwrap()],
        arrays: vec![vec![Array::from_slice(&bytes, &[bytes.len() as i32])]],
    };
    Save {
        id: SequenceId::default(),
        root: ROOT,
        weights: None,
        content: content(number, len),
        history_len: len,
        pins: Vec::new(),
        state: RawState { kv, snapshots: Vec::new() },
    }
}

fn restored_for(weights: Option<Digest>, index: &Index, number: u32, len: usize) -> usize {
    let content = content(number, len);
    let lookup = Lookup { root: ROOT, weights, content, limit: len, known: 0, capacity: len };
    lookup.run(index).state.map_or(0, |(len, _)| len)
}

fn restored(index: &Index, number: u32, len: usize) -> usize {
    restored_for(None, index, number, len)
}

fn open(path: &Path, limit: u64) -> Index {
    Index::new(Folder::open(path, limit).unwrap())
}

fn sizes(path: &Path) -> impl Iterator<Item = u64> {
    fs::read_dir(path).unwrap().map(|file| file.unwrap().metadata().unwrap().len())
}

/// A disk that holds nothing but the folder.
fn small_disk(path: &Path) -> Space {
    let taken: u64 = sizes(path).map(|bytes| bytes.next_multiple_of(4096)).sum();
    Space { total_bytes: DISK_BYTES, free_bytes: DISK_BYTES - taken, block_bytes: 4096 }
}

#[test]
fn on_a_disk_smaller_than_the_limit_old_prompts_give_way_and_a_tenth_stays_free() {
    let folder = TempDir::new().unwrap();
    let mut index = open(folder.path(), u64::MAX);
    index.folder.measure = small_disk;
    for number in 0..40 {
        save(number, 200).run(&index).unwrap();
        assert_eq!(restored(&index, number, 200), 200);
        assert!(small_disk(folder.path()).free_bytes >= DISK_BYTES / 10);
    }
    assert_eq!([20, 31].map(|number| restored(&index, number, 200)), [0, 200]);

    save(99, 5000).run(&index).unwrap();
    assert!((2000..2250).contains(&restored(&index, 99, 5000)));
    assert!(small_disk(folder.path()).free_bytes >= DISK_BYTES / 10);
}

#[test]
fn a_disk_that_others_have_filled_takes_nothing_and_says_so() {
    let folder = TempDir::new().unwrap();
    let mut index = open(folder.path(), u64::MAX);
    fs::write(folder.path().join("film"), vec![0; 950_000]).unwrap();
    index.folder.measure = small_disk;
    assert_eq!(save(1, 20).run(&index).unwrap_err().to_string(), "the disk is nearly full");
    assert_eq!(sizes(folder.path()).count(), 1);
}

#[test]
fn a_large_disk_keeps_a_gigabyte_free() {
    let space = Space { total_bytes: 1 << 40, free_bytes: 1_000_004_096, block_bytes: 4096 };
    assert_eq!([space.shortfall([4096]), space.shortfall([1, 1])], [0, 4096]);
}

#[test]
fn the_folder_is_listed_ever_less_often_as_two_writers_fill_it() {
    let folder = TempDir::new().unwrap();
    let indexes = [(); 2].map(|()| open(folder.path(), u64::MAX));
    // Only a listing notices that a stray file has come.
    let mut listed_files = 0;
    for number in 0..1000 {
        let index = &indexes[number as usize % 2];
        let stray = format!("{number:064x}.mlxcel-state");
        fs::write(folder.path().join(&stray), []).unwrap();
        assert_eq!(restored(index, number, 20), 0);
        save(number, 20).run(index).unwrap();
        if index.folder.listing().get(&stray).is_some() {
            listed_files += 2 * number;
        }
        fs::remove_file(folder.path().join(stray)).unwrap();
    }
    // With a listing for every prompt, it would be a million.
    assert!(listed_files < 200_000, "{listed_files}");
    for index in &indexes {
        index.folder.enforce_limits();
        assert_eq!([998, 999].map(|number| restored(index, number, 20)), [20, 20]);
    }
}

#[test]
fn several_writers_pass_the_limit_by_little_and_not_for_long() {
    const LIMIT: u64 = 2_000_000;
    let folder = TempDir::new().unwrap();
    let indexes = [(); 3].map(|()| open(folder.path(), LIMIT));
    for number in 0..600 {
        save(number, 20).run(&indexes[number as usize % 3]).unwrap();
        assert!(number % 20 > 0 || sizes(folder.path()).sum::<u64>() <= LIMIT + LIMIT / 7);
    }
    indexes[0].folder.enforce_limits();
    assert!((LIMIT * 3 / 4..=LIMIT).contains(&sizes(folder.path()).sum()));
}

#[test]
fn a_prompt_that_another_process_has_used_outlasts_one_that_nobody_has() {
    let folder = TempDir::new().unwrap();
    let [writer, reader] = [(); 2].map(|()| open(folder.path(), 100_000));
    (1..=2).for_each(|number| save(number, 100).run(&writer).unwrap());
    assert_eq!(restored(&reader, 1, 100), 100);
    save(3, 100).run(&writer).unwrap();
    assert_eq!([1, 2, 3].map(|number| restored(&writer, number, 100)), [100, 0, 100]);
}

#[test]
fn an_entry_serves_only_the_weights_that_it_names_and_one_that_names_none_serves_its_key() {
    let folder = TempDir::new().unwrap();
    let index = open(folder.path(), u64::MAX);
    let [old, new] = [1, 2].map(|byte| Some([byte; 32]));
    Save { weights: old, ..save(1, 20) }.run(&index).unwrap();
    save(2, 20).run(&index).unwrap();
    let found = |weights| [1, 2].map(|number| restored_for(weights, &index, number, 20));
    assert_eq!([found(old), found(new)], [[20, 20], [0, 20]]);
}
