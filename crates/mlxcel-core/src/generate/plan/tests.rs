//! The policy, with no model.

use std::sync::LazyLock;

use super::*;
use crate::backend::{Device, FusedAttention};
use crate::cache::{MlxAttention, Place};

use crate::{Layout, SequenceId, StateSize};

static CHUNKING: LazyLock<Chunking> =
    LazyLock::new(|| Chunking { size: 2048, ..Chunking::default() });

/// One byte a token.
fn layout(score_bytes: u64) -> Layout {
    let mlx_attention = Some(MlxAttention { score_bytes, ..MlxAttention::default() });
    let state = StateSize { bytes_per_token: 1, mlx_attention, ..StateSize::default() };
    Layout::new(100, 1 << 20).with_states(vec![state])
}

fn id(number: u64) -> SequenceId {
    SequenceId::new(number)
}

fn waiting(number: u64, len: usize) -> Status<'static> {
    Status {
        id: id(number),
        stage: Stage::Waiting,
        len,
        cached: 0,
        max_len: 1 << 20,
        samples: 1,
        chunking: &CHUNKING,
        place: None,
        bytes: 0,
        snapshots: 0,
        has_draft: false,
        needs_probabilities: false,
        is_isolated: false,
    }
}

fn decoding(number: u64, len: usize, place: Place) -> Status<'static> {
    Status { stage: Stage::Decoding, cached: len, place: Some(place), ..waiting(number, len) }
}

fn own(capacity: usize) -> Place {
    Place::Own { capacity }
}

fn slab(class: usize) -> Place {
    Place::Slab { class }
}

fn input<'a>(
    layout: &'a Layout,
    cache_bytes: u64,
    slots: &[(usize, usize)],
    sequences: Vec<Status<'a>>,
) -> PlanInput<'a> {
    PlanInput {
        limits: Limits { batch_size: 32, cache_bytes, prefix_cache_bytes: u64::MAX },
        extras: Extras::default(),
        layout,
        draft: sequences.iter().any(|status| status.has_draft).then_some(layout),
        shares_prompt_ends: true,
        device: Device::Metal,
        sequences,
        slots: slots.iter().copied().collect(),
    }
}

fn plan_for(
    layout: &Layout,
    cache_bytes: u64,
    slots: &[(usize, usize)],
    sequences: Vec<Status>,
) -> Plan {
    plan(&input(layout, cache_bytes, slots, sequences), &|_, _| Some(Start::default()))
}

fn places(plan: &Plan) -> Vec<Place> {
    plan.arrangement.places.values().copied().collect()
}

fn chunk_lengths(plan: &Plan) -> Vec<Vec<usize>> {
    let lengths = |pass: &Pass| match pass {
        Pass::Prefill(chunks) => Some(chunks.iter().map(|chunk| chunk.tokens.len()).collect()),
        _ => None,
    };
    plan.passes.iter().filter_map(lengths).collect()
}

#[test]
fn sequences_of_like_length_share_a_slab_and_one_alone_in_its_class_has_none() {
    let mut sequences = vec![decoding(1, 16_000, own(16_256))];
    sequences.extend((2..=32).map(|number| decoding(number, 100, own(356))));
    let plan = plan_for(&layout(0), 1 << 30, &[], sequences);
    assert_eq!(places(&plan), [vec![own(16_256)], vec![slab(1024); 31]].concat());
    assert_eq!(plan.arrangement.slots, [(1024, 32)].into());
    assert_eq!(plan.prefix_cache_bytes, (1 << 30) - 16_256 - 32 * 1024);
}

#[test]
fn a_sequence_moves_only_when_it_outgrows_its_class_and_slots_double() {
    let in_slab = |lens: [usize; 2]| {
        Vec::from_iter((1..).zip(lens).map(|(number, len)| decoding(number, len, slab(1024))))
    };
    let plan = |sequences| plan_for(&layout(0), 1 << 30, &[(1024, 2)], sequences);
    assert_eq!(places(&plan(in_slab([1023, 5]))), [slab(1024); 2]);
    assert_eq!(places(&plan(in_slab([1024, 5]))), [own(2048), slab(1024)]);
    assert_eq!(plan(in_slab([1024, 1024])).arrangement.slots, [(2048, 2)].into());
    let joined = plan([in_slab([9, 5]), vec![decoding(3, 7, own(263))]].concat());
    assert_eq!(joined.arrangement.slots, [(1024, 4)].into());
}

#[test]
fn pressure_takes_empty_slots_then_padding_then_the_youngest() {
    let plan = |budget| {
        let sequences = vec![decoding(1, 600, slab(1024)), decoding(2, 600, slab(1024))];
        plan_for(&layout(0), budget, &[(1024, 8)], sequences)
    };
    assert_eq!(plan(8192).arrangement.slots, [(1024, 8)].into());
    assert_eq!(plan(8191).arrangement.slots, [(1024, 2)].into());
    assert_eq!(places(&plan(1400)), [own(665); 2]);
    assert_eq!((plan(1400).preempted, plan(1300).preempted), (vec![], vec![id(2)]));
}

#[test]
fn a_draft_counts_and_is_given_up_before_a_lone_sequence_is() {
    let drafted = |number| Status { has_draft: true, ..waiting(number, 244) };
    let plan = |budget| plan_for(&layout(0), budget, &[], vec![drafted(1), drafted(2)]);
    assert_eq!((plan(2000).admitted.len(), plan(1999).admitted.len()), (2, 1));
    assert_eq!((plan(1000).undrafted, plan(999).undrafted), (vec![], vec![id(1)]));
}

#[test]
fn a_short_prompt_passes_a_long_one_and_equal_ones_go_in_order() {
    let lengths = |lens: &[usize]| {
        let sequences = (1..).zip(lens).map(|(number, &len)| waiting(number, len)).collect();
        chunk_lengths(&plan_for(&layout(0), 1 << 30, &[], sequences))
    };
    assert_eq!(lengths(&[30_000, 20_000, 10]), [[1024, 1014, 10]]);
    assert_eq!(lengths(&[3000, 3000]), [[2048]]);
    assert_eq!(lengths(&[20, 30, 40]), [[20, 30, 40]]);
}

#[test]
fn chunks_shrink_while_others_decode_and_where_scores_are_stored() {
    let beside = vec![decoding(1, 5, own(261)), waiting(2, 9000)];
    assert_eq!(chunk_lengths(&plan_for(&layout(0), 1 << 30, &[], beside)), [[512]]);
    let late = Status { stage: Stage::Prefilling, cached: 6144, ..waiting(1, 9000) };
    // 128 heads in bf16, and 8,192 keys.
    assert_eq!(chunk_lengths(&plan_for(&layout(256), 1 << 30, &[], vec![late])), [[512]]);
}

#[test]
fn a_draft_shares_the_decode_pass_and_an_isolated_sequence_does_not() {
    let speculating = Status {
        stage: Stage::Speculating { draft_len: 4 },
        cached: 8,
        max_len: 12,
        ..decoding(2, 9, own(12))
    };
    let isolated = Status { is_isolated: true, ..decoding(3, 9, slab(1024)) };
    let ending = Status { max_len: 10, ..decoding(4, 9, own(10)) };
    let sequences = vec![decoding(1, 9, slab(1024)), speculating, isolated, ending];
    let plan = plan_for(&layout(0), 1 << 30, &[(1024, 2)], sequences);
    let decode = |number, rows| Decode { id: id(number), rows };
    let expected = [vec![decode(1, 1), decode(2, 3), decode(4, 0)], vec![decode(3, 1)]];
    assert_eq!(plan.passes, expected.map(Pass::Decode));
    assert_eq!(places(&plan), [slab(1024), slab(1024), own(512), own(10)]);
}

#[test]
fn the_prefix_cache_keeps_an_unwritten_state_only_while_the_running_leave_it_room() {
    let left_beside = |capacity| {
        let input = PlanInput {
            limits: Limits { batch_size: 32, cache_bytes: 1000, prefix_cache_bytes: u64::MAX },
            extras: Extras { unwritten_bytes: 400, shared_bytes: 400, ..Extras::default() },
            layout: &layout(0),
            draft: None,
            shares_prompt_ends: true,
            device: Device::Metal,
            sequences: vec![decoding(1, capacity - 1, own(capacity))],
            slots: [].into(),
        };
        plan(&input, &|_, _| None).prefix_cache_bytes
    };
    assert_eq!([500, 600, 700, 1000].map(left_beside), [500, 400, 300, 0]);
}

#[test]
fn temporary_arrays_beyond_their_allowance_shorten_chunks_and_batches() {
    let plan = |layout: &Layout, sequences| {
        let input = PlanInput {
            limits: Limits { batch_size: 32, cache_bytes: 20_000, prefix_cache_bytes: 0 },
            extras: Extras { scratch_bytes: 30_000, ..Extras::default() },
            layout,
            draft: None,
            shares_prompt_ends: true,
            device: Device::Metal,
            sequences,
            slots: [].into(),
        };
        plan(&input, &|_, _| Some(Start::default()))
    };
    // Three arrays of 300 scores a token, in the allowance and half of the 19,444 bytes left.
    assert_eq!(chunk_lengths(&plan(&layout(1), vec![waiting(1, 300)])), [[44]]);
    let admitted = |needs_probabilities| {
        let sequences =
            (1..=32).map(|number| Status { needs_probabilities, ..waiting(number, 10) });
        plan(&layout(0), sequences.collect()).admitted.len()
    };
    // Each takes 266 bytes of cache, and 800 or 4,800 for its 100 logits.
    assert_eq!([admitted(false), admitted(true)], [32, 9]);
}

#[test]
fn drafts_get_the_room_and_the_memory_that_are_left() {
    let rows = |capacity, cache_bytes| {
        let speculating = |number| Status {
            stage: Stage::Speculating { draft_len: 8 },
            cached: 99,
            ..decoding(number, 100, own(capacity))
        };
        let layout = Layout::new(100, 1 << 20)
            .with_states(vec![StateSize { bytes_per_token: 1, ..StateSize::default() }]);
        let mut input = input(&layout, cache_bytes, &[], vec![speculating(1), speculating(2)]);
        input.extras.scratch_bytes = 0;
        let plan = plan(&input, &|_, _| None);
        assert_eq!((places(&plan), plan.preempted), (vec![own(capacity); 2], vec![]));
        let [Pass::Decode(decodes)] = &plan.passes[..] else { panic!("{:?}", plan.passes) };
        decodes[0].rows
    };
    assert_eq!([rows(200, 1 << 30), rows(103, 1 << 30)], [9, 4]);
    // Each takes 200 bytes of cache, and 800 for each row's logits.
    assert_eq!([rows(200, 2 * (200 + 5 * 800)), rows(200, 2 * (200 + 800))], [5, 1]);
}

#[test]
fn only_metal_shortens_a_chunk_while_others_decode() {
    let layout = layout(0);
    let lengths = [Device::Metal, Device::Cpu].map(|device| {
        let sequences = vec![decoding(1, 5, own(261)), waiting(2, 9000)];
        let input = PlanInput { device, ..input(&layout, 1 << 30, &[], sequences) };
        chunk_lengths(&plan(&input, &|_, _| Some(Start::default())))
    });
    assert_eq!(lengths, [[[512]], [[2048]]]);
}

/// The chunks of a step with `cached` tokens behind it and `left` ahead, for 32 heads in bf16 that are
/// fused from a chunk of `from_chunk` on.
fn late_chunks(
    (head_dim, from_chunk): (u64, usize),
    [cached, left]: [usize; 2],
    chunking: &Chunking,
) -> Vec<usize> {
    let fused = FusedAttention { from_chunk: Some(from_chunk), ..FusedAttention::default() };
    let mlx_attention =
        Some(MlxAttention { score_bytes: 64, pair_operations: 4 * 32 * head_dim, fused });
    let state = StateSize { bytes_per_token: 1, mlx_attention, ..StateSize::default() };
    let layout = Layout::new(100, 1 << 20).with_states(vec![state]);
    let late = Status { stage: Stage::Prefilling, cached, chunking, ..waiting(1, cached + left) };
    let input = input(&layout, 1 << 30, &[], vec![late]);
    chunk_lengths(&plan(&input, &|_, _| None)).concat()
}

#[test]
fn a_chunk_stays_long_where_it_is_fused_and_no_dispatch_takes_too_long() {
    let (common, wide) = ((128, 0), (512, 1024));
    assert_eq!(late_chunks(common, [100_000, 9000], &CHUNKING), [2048]);
    assert_eq!(late_chunks(common, [522_240, 9000], &CHUNKING), [512]);
    assert_eq!(late_chunks(wide, [30_000, 9000], &CHUNKING), [2048]);
    assert_eq!(late_chunks(wide, [200_000, 9000], &CHUNKING), [1024]);
}

#[test]
fn a_chunk_that_the_fused_kernel_would_refuse_stores_few_scores() {
    let wide = (512, 1024);
    // The end of a prompt, a chunk with an image, and a part that a snapshot cuts off.
    assert_eq!(late_chunks(wide, [30_000, 1000], &CHUNKING), [541]);
    let image = 30_100..30_200;
    let with_image = Chunking { bidirectional: vec![image], ..CHUNKING.clone() };
    assert_eq!(late_chunks(wide, [30_000, 9000], &with_image), [523]);
    let with_snapshot = Chunking { snapshots: vec![31_000], ..CHUNKING.clone() };
    assert_eq!(late_chunks(wide, [30_000, 9000], &with_snapshot), [541, 459, 1048]);
}
