//! Slabs against buffers of a sequence's own, with no model.

use std::borrow::Cow;

use mlx_rs::{Array, transforms};

use super::*;
use crate::backend::ops::{join, narrow};
use crate::backend::{AttentionOptions, Kernels, Matrix, MlxKernels, Visible, device};
use crate::cache::{Arrangement, Place, arrange};

const CLASS: usize = 128;

fn id(number: u64) -> SequenceId {
    SequenceId::new(number)
}

/// `[1, 2, L, 4]`, which depends on the sequence and the position only. Sequence 0 is all NaN.
fn entries(number: u64, positions: std::ops::Range<usize>) -> Array {
    let value =
        |at: usize| if number == 0 { f32::NAN } else { (at as f32 + number as f32 * 0.37).sin() };
    let values = (8 * positions.start..8 * positions.end).map(value);
    Array::from_iter(values, &[1, positions.len() as i32, 2, 4]).swap_axes(1, 2).unwrap()
}

fn attend(queries: &Array, seen: &[Array], visible: Visible) -> Result<Array> {
    let seen = [0, 1].map(|side| Matrix::dense(seen[side].clone()));
    MlxKernels::DEFAULT.attention(queries, &seen, &AttentionOptions::scaled(1.0), visible)
}

/// One pass of one layer over the next tokens of some sequences: their outputs, by number.
fn pass(
    cache: &mut Cache,
    pattern: AttentionPattern,
    lengths: &[(u64, usize)],
) -> Vec<(u64, Vec<f32>)> {
    let mut lengths = lengths.to_vec();
    lengths.sort_by_key(|&(number, _)| cache.slot(id(number)));
    let next_entries = |&(number, length): &(u64, usize)| {
        entries(number, cache.len(id(number))..cache.len(id(number)) + length)
    };
    let x = join(&Vec::from_iter(lengths.iter().map(next_entries)), 2).unwrap();
    let segment = |&(number, length): &(u64, usize)| Segment {
        wanted: 0..length,
        ..Segment::new(id(number), cache.len(id(number)), length)
    };
    let batch = Batch::new(lengths.iter().map(segment).collect(), None).unwrap();
    let mut step = Step::new(Cow::Owned(batch), cache).unwrap();
    step.append_kv(&[x.clone(), x.clone()], pattern, &MlxKernels::DEFAULT).unwrap();
    let outputs = step.attend_to(View::default(), &x, &attend).unwrap();
    let mut outputs = outputs.to_vec_exact::<f32>().unwrap().into_iter();
    let mut outputs: Vec<(u64, Vec<f32>)> = lengths
        .iter()
        .map(|&(number, length)| (number, outputs.by_ref().take(8 * length).collect()))
        .collect();
    outputs.sort_by_key(|(number, _)| *number);
    outputs
}

fn assign_slots(cache: &mut Cache, slots: usize, numbers: &[u64]) {
    let places = numbers.iter().map(|&number| (id(number), Place::Slab { class: CLASS })).collect();
    arrange(cache, &Arrangement { places, slots: [(CLASS, slots)].into() }).unwrap();
}

fn addresses(cache: &Cache) -> Vec<*const f32> {
    device::synchronize().unwrap();
    cache.slab_arrays().map(|buffer| buffer.as_slice::<f32>().as_ptr()).collect()
}

#[track_caller]
fn assert_same(got: &[(u64, Vec<f32>)], want: &[(u64, Vec<f32>)]) {
    assert_eq!(got.len(), want.len());
    for ((number, got), (_, want)) in got.iter().zip(want).filter(|((number, _), _)| *number > 0) {
        assert!(
            got.iter().zip(want).all(|(a, b)| (a - b).abs() < 1e-5),
            "{number}: {got:?} {want:?}"
        );
    }
}

#[test]
fn a_slab_attends_as_own_buffers_do_and_is_copied_only_when_its_slots_change() {
    for pattern in
        [AttentionPattern::Causal, AttentionPattern::Window(5), AttentionPattern::Chunk(7)]
    {
        let mut apart = Cache::new();
        let mut slotted = Cache::new();
        let mut both = |slotted: &mut Cache, lengths: &[(u64, usize)]| {
            assert_same(&pass(slotted, pattern, lengths), &pass(&mut apart, pattern, lengths));
        };
        both(&mut slotted, &[(0, 40), (1, 3), (2, 60), (3, 75), (4, 2), (5, 9)]);
        assign_slots(&mut slotted, 4, &[0, 1, 2, 3]);
        let before = addresses(&slotted);
        // Far enough for a ring to wrap, with rows of different depths and with holes.
        for turn in 0..12 {
            both(&mut slotted, &[(0, 1), (1, 1 + turn % 4), (3, 2), (5, 1)]);
            both(&mut slotted, &[(1, 1), (2, 1), (3, 1)]);
        }
        // The newcomer takes the slot that is full of NaN.
        slotted.remove(id(0));
        assign_slots(&mut slotted, 4, &[1, 2, 3, 4]);
        both(&mut slotted, &[(1, 1), (2, 1), (4, 1)]);
        assert_eq!((addresses(&slotted), before.len()), (before, 2), "{pattern:?}");

        slotted.remove(id(2));
        assign_slots(&mut slotted, 8, &[1, 3, 4, 5]);
        both(&mut slotted, &[(1, 1), (3, 3), (4, 1), (5, 1)]);
        let places = [1, 3, 4, 5].map(|number| (id(number), Place::Own { capacity: 200 })).into();
        arrange(&mut slotted, &Arrangement { places, ..Arrangement::default() }).unwrap();
        both(&mut slotted, &[(1, 1), (3, 3), (4, 1), (5, 1)]);
        assert!(addresses(&slotted).is_empty());
    }
}

#[test]
fn a_later_layer_reads_an_earlier_ones_kv_cache_with_the_wanted_rows_only() {
    let pattern = AttentionPattern::Window(5);
    let x = entries(1, 0..9);
    let whole = pass(&mut Cache::new(), pattern, &[(1, 9)]).remove(0).1;

    let mut cache = Cache::new();
    let batch = Batch::new(vec![Segment { wanted: 6..8, ..Segment::new(id(1), 0, 9) }], None);
    let mut step = Step::new(Cow::Owned(batch.unwrap()), &mut cache).unwrap();
    step.enter(0, true);
    step.append_kv(&[x.clone(), x.clone()], pattern, &MlxKernels::DEFAULT).unwrap();
    step.enter(1, false);
    assert_eq!(*step.positions_of(Side::Input).values, [6, 7]);
    let earlier = View { source: Some(0), ..View::default() };
    let outputs = step.attend_to(earlier, &narrow(&x, 2, 6..8).unwrap(), &attend).unwrap();
    transforms::eval([&outputs]).unwrap();
    assert_same(&[(1, outputs.to_vec_exact().unwrap())], &[(1, whole[6 * 8..8 * 8].to_vec())]);
    assert_eq!((outputs.dim(1), cache.arrays(id(1)).count()), (2, 2));
}
