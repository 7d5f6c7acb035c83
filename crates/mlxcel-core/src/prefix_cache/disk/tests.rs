use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use proptest::prelude::*;
use proptest::sample::Index as Pick;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::entry::Entry;
use super::file;
use super::file::to_json;
use super::folder::{Folder, STATE};
use super::index::{Index, StoredEntry};
use super::listing::Names;
use super::queue::Queue;
use super::{Lookup, Save};
use crate::SequenceId;
use crate::cache::{Content, RawLayers, RawState};

const ROOT: [u8; 32] = [7; 32];

fn framed(name: &str, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    file::write(&mut bytes, name, &[payload]).unwrap();
    bytes
}

fn payload_of(file: &[u8], name: &str) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file::read(file, file.len() as u64, name, |payload| payload.read_to_end(&mut bytes))?;
    Ok(bytes)
}

/// An entry with a layer of every kind, an image, and more than one block.
fn described_entry() -> Value {
    let tensor = |element: &str, dims: &[i32]| json!({"element": element, "dims": dims});
    let kv = |pattern: Value, start: i32| {
        let token = [tensor("U32", &[1, 2, 1, 3]), tensor("F16", &[1, 2, 1, 1])];
        json!({"History": {"pattern": pattern, "start": start, "token": token}})
    };
    let recurrent = json!({"Recurrent": {
        "len": 278, "arrays": [tensor("F32", &[1, 3, 4])], "replay": [tensor("Bf16", &[1, 2, 4])],
    }});
    let image = json!({
        "digest": ROOT, "positions": {"start": 3, "end": 9}, "both_ways": true, "grid": [1, 2, 3],
    });
    let windows = [kv(json!({"Window": 8}), 250), kv(json!({"Chunk": 16}), 256)];
    json!({
        "history": [kv(json!("Causal"), 0), kv(json!("AfterFirst"), 1)],
        "checkpoints": [{
            "earliest": 278, "len": 280,
            "layers": ["Empty", "Empty", windows[0], windows[1], recurrent],
        }],
        "history_len": 280,
        "branch_len": 100,
        "content": {"tokens": vec![5; 300], "images": [image], "adapter": null},
    })
}

/// Every number in `value` that is not a token or a part of a digest.
fn numbers(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Number(_) => vec![value],
        Value::Array(items) if items.len() < 32 => items.iter_mut().flat_map(numbers).collect(),
        Value::Object(fields) => fields.values_mut().flat_map(numbers).collect(),
        _ => Vec::new(),
    }
}

/// Stores an entry with correct checksums, and returns how many tokens it restores.
fn restore(description: &Value) -> Option<usize> {
    let entry = Entry::parse(description.to_string().as_bytes()).ok()?;
    let content = entry.content.clone();
    let stored = StoredEntry::new(&ROOT, entry);
    let folder = TempDir::new().unwrap();
    let index = Index::new(Folder::open(folder.path(), u64::MAX).unwrap());
    for file in stored.files.all() {
        let payload = vec![0; (file.bytes - file::OVERHEAD).min(1 << 20) as usize];
        index.folder.write(&file.name, &[&payload]).unwrap();
    }
    index.folder.write(&stored.name, &[&to_json(&stored.entry)]).unwrap();

    let mut lookup =
        Lookup { root: ROOT, weights: None, content, limit: 299, known: 0, capacity: 400 };
    let (len, state) = lookup.run(&index).state?;
    lookup.content.truncate(len);
    Some(state.into_sequence(lookup.content).unwrap().len)
}

#[test]
fn an_entry_restores_as_far_as_its_snapshot() {
    assert_eq!(restore(&described_entry()), Some(280));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(15), failure_persistence: None, ..Config::with_cases(1000) })]

    #[test]
    fn only_the_very_file_that_was_written_is_read(
        payload in prop::collection::vec(any::<u8>(), 0..80),
        place: Pick,
        flip in 1..=u8::MAX,
    ) {
        let whole = framed("a", &payload);
        prop_assert_eq!(payload_of(&whole, "a").unwrap(), &payload[..]);
        prop_assert!(payload_of(&whole, "b").is_err());
        let place = place.index(whole.len());
        let mut flipped = whole.clone();
        flipped[place] ^= flip;
        let longer = [&whole[..], &[flip]].concat();
        for other in [&flipped[..], &whole[..place], &longer, &payload] {
            prop_assert!(payload_of(other, "a").is_err());
        }
    }

    #[test]
    fn an_entry_with_any_numbers_is_refused_or_read_within_its_files(
        changes in prop::collection::vec(
            (any::<Pick>(), prop_oneof![
                -2..20_i64,
                245..305_i64,
                prop::sample::select(vec![i32::MIN.into(), 1 << 16, 1 << 30, i32::MAX.into(), i64::MAX]),
            ]),
            1..4,
        ),
    ) {
        let mut description = described_entry();
        for (place, number) in changes {
            let mut numbers = numbers(&mut description);
            let place = place.index(numbers.len());
            *numbers[place] = number.into();
        }
        prop_assert!(restore(&description).is_none_or(|len| len < 300));
    }
}

#[test]
fn a_newer_version_is_not_read_even_with_a_checksum_that_is_right() {
    let mut bytes = framed("a", b"state");
    assert_eq!(bytes[..12], *b"MLXCELPC\x01\0\0\0");
    bytes[8] = 2;
    assert!(payload_of(&bytes, "a").unwrap_err().to_string().contains("another version"));
}

#[test]
fn room_is_made_from_our_own_files_the_least_recently_used_first() {
    let temporary = TempDir::new().unwrap();
    let folder = Folder::open(temporary.path(), 3 * (100 + file::OVERHEAD)).unwrap();
    let names = ["a", "b", "c", "d"].map(|digit| digit.repeat(64) + STATE);
    names.iter().for_each(|name| folder.write(name, &[&[0; 100]]).unwrap());
    let foreign = ["notes.txt", "notes.mlxcel-state", &"e".repeat(64)];
    let abandoned = "f".repeat(64) + "x.mlxcel-partial";
    let oldest_first = foreign.into_iter().chain([&*abandoned, &names[0], &names[2], &names[1]]);
    for (age, name) in (0..).zip(oldest_first) {
        let file = File::options().create(true).append(true).open(folder.path.join(name)).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(age)).unwrap();
    }

    folder.list();
    folder.make_room(1, 0, &Names::from([names[0].clone()]));
    assert_eq!(folder.list(), Names::from([names[0].clone(), names[3].clone()]));
    assert!(foreign.iter().all(|name| folder.path.join(name).exists()));
}

#[test]
fn where_others_can_write_only_private_files_are_trusted() {
    let temporary = TempDir::new().unwrap();
    let folder = Folder::open(temporary.path(), u64::MAX).unwrap();
    let [private, open] = ["a", "b"].map(|digit| digit.repeat(64) + STATE);
    for name in [&private, &open] {
        folder.write(name, &[]).unwrap();
    }
    fs::set_permissions(folder.path.join(open), fs::Permissions::from_mode(0o644)).unwrap();
    fs::set_permissions(&folder.path, fs::Permissions::from_mode(0o777)).unwrap();
    assert_eq!(folder.list(), Names::from([private]));
}

#[test]
fn a_disk_that_falls_behind_loses_the_oldest_that_wait() {
    let queue = Queue::default();
    let push = |history_len: usize, bytes: i32| {
        let arrays = vec![vec![mlx_rs::Array::from_slice(&vec![0_u8; bytes as usize], &[bytes])]];
        let kv_layers = RawLayers { arrays, shapes: Vec::new() };
        let state = RawState { kv: kv_layers, snapshots: Vec::new() };
        queue.push(
            Save {
                id: SequenceId::default(),
                root: ROOT,
                weights: None,
                content: Content::default(),
                history_len,
                pins: Vec::new(),
                state,
            },
            100,
        );
    };
    let waiting = || Vec::from_iter(std::iter::from_fn(|| queue.next()).map(|one| one.history_len));
    queue.close();
    (0..5).for_each(|number| push(number, 40));
    assert_eq!(waiting(), [3, 4]);
    (0..2).for_each(|number| push(number, 400));
    assert_eq!(waiting(), [1]);
}
