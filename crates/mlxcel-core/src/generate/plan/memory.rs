//! Admission and preemption: which sequences run, and where each sequence's cache lies, within the
//! budget.

use std::collections::BTreeMap;

use super::input::{Chunking, PlanInput, Stage, Status};
use crate::cache::{Arrangement, MAX_DRAFT_TOKENS, Place, WINDOW_ROOM};
use crate::{Layout, SequenceId};

/// The tokens of output that a sequence must have memory for when it starts.
const HEADROOM: usize = 256;
/// The room that a sequence gains at a time where memory is short.
const TIGHT_ROOM: usize = 64;
/// The choices for the shortest length class. Fewer classes mean fewer launches.
const SHORTEST_CLASSES: [usize; 5] = [1024, 512, 256, 128, 64];
/// How many arrays as large as the logits sampling holds at once, without probabilities and with them.
const LOGIT_COPIES: [usize; 2] = [2, 12];

/// The running sequences' memory, as it will be after this step.
#[derive(Clone)]
pub(super) struct Memory<'a> {
    input: &'a PlanInput<'a>,
    /// The oldest first.
    pub running: Vec<Running<'a>>,
    slots: BTreeMap<usize, usize>,
}

#[derive(Clone)]
pub(super) struct Running<'a> {
    pub status: &'a Status<'a>,
    place: Place,
    pub has_draft: bool,
    /// The draft tokens that it has memory for.
    draft_len: usize,
}

impl Running<'_> {
    /// Its rows in a decode pass.
    pub fn rows(&self, layout: &Layout) -> usize {
        self.status.plain_rows(layout) + self.draft_len
    }

    fn capacity(&self) -> usize {
        match self.place {
            Place::Own { capacity } | Place::Slab { class: capacity } => capacity,
            Place::Compact => 0,
        }
    }
}

impl<'a> Memory<'a> {
    /// Each sequence stays where it is, or gets the least room that lets it take the step.
    pub fn new(input: &'a PlanInput<'a>) -> Self {
        let mut memory = Self { input, running: Vec::new(), slots: input.slots.clone() };
        for status in input.sequences.iter().filter(|status| status.stage != Stage::Waiting) {
            memory.add(status);
        }
        memory.drop_empty_slabs();
        memory
    }

    /// Gives up spare room, then slabs, then the youngest sequences, until the rest fits. Returns
    /// the preempted sequences. A sequence that is alone always runs.
    pub fn preempt(&mut self) -> Vec<SequenceId> {
        let mut preempted = Vec::new();
        while !self.fits(0) {
            if self.reclaim_room() || self.dissolve_slab() {
                continue;
            }
            // Only state that waits for the disk is over the budget, and it will soon be freed.
            if self.bytes(0) <= self.input.limits.cache_bytes {
                break;
            }
            if self.running.len() < 2 {
                self.running.iter_mut().for_each(|alone| alone.has_draft = false);
                break;
            }
            preempted.extend(self.running.pop().map(|youngest| youngest.status.id));
            self.drop_empty_slabs();
        }
        preempted
    }

    /// Moves decoding sequences of like length into slabs, as far as they fit.
    pub fn assign_slots(&mut self) {
        let PlanInput { layout, limits, .. } = self.input;
        if !layout.uses_slabs() {
            return;
        }
        let is_cheap = |class: &usize| {
            self.slot_bytes(*class).saturating_mul(limits.batch_size as u64)
                <= limits.cache_bytes / 2
        };
        let shortest = SHORTEST_CLASSES.into_iter().find(is_cheap).unwrap_or(TIGHT_ROOM);
        let mut classes: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for (index, Running { status, place, .. }) in self.running.iter().enumerate() {
            if matches!(place, Place::Own { .. })
                && !status.is_isolated
                && status.plain_rows(layout) > 0
            {
                let class = self.needed(status).next_power_of_two().max(shortest);
                classes.entry(class).or_default().push(index);
            }
        }
        for (class, candidates) in classes {
            self.assign_slots_in(class, candidates);
        }
    }

    /// Lets sequences in, in order, while the batch and the budget have room. Returns their ids.
    pub fn admit(&mut self) -> Vec<SequenceId> {
        let PlanInput { layout, limits, extras, sequences, .. } = self.input;
        let batch_size = if layout.diffusion().is_some() { 1 } else { limits.batch_size };
        let mut admitted = Vec::new();
        for status in sequences.iter().filter(|status| status.stage == Stage::Waiting) {
            let size = self.running.iter().map(|one| one.status.samples).sum::<usize>();
            if size > 0 && size + status.samples > batch_size {
                break;
            }
            let mut trial = self.clone();
            trial.add(status);
            while !trial.fits(HEADROOM) && trial.reclaim_room() {}
            if size == 0 && extras.unwritten_bytes == 0 {
                trial.preempt();
            } else if !trial.fits(HEADROOM) {
                break;
            }
            *self = trial;
            admitted.push(status.id);
        }
        admitted
    }

    /// Growing copies a sequence, so one that must grow anyway doubles if there is room.
    pub fn widen(&mut self) {
        for index in 0..self.running.len() {
            let Running { status, place, .. } = self.running[index];
            let has_outgrown = match status.place {
                Some(Place::Own { capacity }) => capacity < self.needed(status),
                _ => true,
            };
            if status.is_prefilling() || !has_outgrown || matches!(place, Place::Slab { .. }) {
                continue;
            }
            let ample = self.needed(status) + HEADROOM;
            for capacity in [ample.next_power_of_two(), ample] {
                self.running[index].place = Place::Own { capacity: capacity.min(status.max_len) };
                if self.fits(0) {
                    break;
                }
                self.running[index].place = place;
            }
        }
    }

    /// Drafts get only the room and the memory that are left, so that they never move a sequence,
    /// preempt it or keep it waiting.
    pub fn fit_drafts(&mut self) {
        for index in 0..self.running.len() {
            let one = &self.running[index];
            let room = one.capacity().saturating_sub(self.needed(one.status));
            self.running[index].draft_len =
                one.status.wanted_draft_len(self.input.layout).min(room);
        }
        while self.running.iter().any(|one| one.draft_len > 0) && !self.fits(0) {
            self.running.iter_mut().for_each(|one| one.draft_len /= 2);
        }
    }

    pub fn spare_bytes(&self) -> u64 {
        self.budget().saturating_sub(self.bytes(0))
    }

    /// How much more the prefix cache may keep because the disk's writer holds the same arrays anyway.
    /// That is less if the running sequences are already waiting for the writer's memory.
    pub fn shared_bytes(&self) -> u64 {
        let PlanInput { limits, extras, .. } = self.input;
        let held = self.bytes(0).saturating_add(extras.unwritten_bytes);
        extras.shared_bytes.saturating_sub(held.saturating_sub(limits.cache_bytes))
    }

    pub fn arrangement(&self) -> Arrangement {
        let places = self.running.iter().map(|one| (one.status.id, one.place)).collect();
        Arrangement { places, slots: self.slots.clone() }
    }

    fn add(&mut self, status: &'a Status<'a>) {
        let needed = self.needed(status);
        let place = match status.place {
            Some(Place::Slab { class }) if needed <= class && !status.is_isolated => {
                Place::Slab { class }
            }
            Some(Place::Own { capacity }) if needed <= capacity => Place::Own { capacity },
            _ if status.is_prefilling() => self.with_room(status, HEADROOM),
            _ => self.with_room(status, TIGHT_ROOM),
        };
        let age = self.running.partition_point(|one| one.status.id < status.id);
        self.running
            .insert(age, Running { status, place, has_draft: status.has_draft, draft_len: 0 });
    }

    /// The tokens that the cache must hold before the sequence is planned for again.
    fn needed(&self, status: &Status) -> usize {
        match status.stage {
            Stage::Decoding | Stage::Speculating { .. } => {
                status.cached + status.plain_rows(self.input.layout)
            }
            _ => status.len,
        }
    }

    fn with_room(&self, status: &Status, room: usize) -> Place {
        Place::Own { capacity: status.max_len.min(self.needed(status) + room) }
    }

    /// Moves as many `candidates` into the slab of `class` as fit, unless one would be alone there.
    fn assign_slots_in(&mut self, class: usize, mut candidates: Vec<usize>) {
        let in_slab = self.members(class).count();
        let slots = self.slots.get(&class).copied().unwrap_or(0);
        let slot_bytes = self.slot_bytes(class).max(1);
        let mut spare = self.spare_bytes();
        for &index in &candidates {
            spare = spare.saturating_add(self.own_bytes(&self.running[index], 0));
        }
        while let Some(&last) = candidates.last().filter(|_| in_slab + candidates.len() > 1) {
            let members = in_slab + candidates.len();
            let affordable = slots.saturating_add((spare / slot_bytes) as usize);
            if members <= affordable {
                if members > slots {
                    self.slots.insert(class, members.next_power_of_two().min(affordable));
                }
                for index in candidates {
                    self.running[index].place = Place::Slab { class };
                }
                return;
            }
            spare = spare.saturating_sub(self.own_bytes(&self.running[last], 0));
            candidates.pop();
        }
    }

    /// Takes back one slab's empty slots or one sequence's ample room, if there are any.
    fn reclaim_room(&mut self) -> bool {
        let counts =
            self.slots.iter().map(|(&class, &slots)| (class, slots, self.members(class).count()));
        if let Some((class, _, members)) =
            counts.into_iter().find(|(_, slots, members)| slots > members)
        {
            self.slots.insert(class, members);
            return true;
        }
        let is_ample = |one: &Running| matches!(one.place, Place::Own { capacity } if capacity > self.needed(one.status) + HEADROOM);
        let Some(index) = self.running.iter().position(is_ample) else {
            return false;
        };
        self.running[index].place = self.with_room(self.running[index].status, HEADROOM);
        true
    }

    /// Gives the members of one slab buffers of their own, if that takes less memory.
    fn dissolve_slab(&mut self) -> bool {
        for &class in self.slots.keys() {
            let mut trial = self.clone();
            for one in trial.running.iter_mut().filter(|one| one.place == Place::Slab { class }) {
                one.place = self.with_room(one.status, TIGHT_ROOM);
            }
            trial.drop_empty_slabs();
            if trial.bytes(0) < self.bytes(0) {
                *self = trial;
                return true;
            }
        }
        false
    }

    fn members(&self, class: usize) -> impl Iterator<Item = &Running<'a>> {
        self.running.iter().filter(move |one| one.place == Place::Slab { class })
    }

    fn drop_empty_slabs(&mut self) {
        let running = &self.running;
        self.slots.retain(|&class, _| running.iter().any(|one| one.place == Place::Slab { class }));
    }

    fn fits(&self, headroom: usize) -> bool {
        self.bytes(headroom) <= self.budget()
    }

    fn budget(&self) -> u64 {
        self.input.limits.cache_bytes.saturating_sub(self.input.extras.unwritten_bytes)
    }

    /// The total, if every sequence outside a slab had room for `headroom` more tokens.
    fn bytes(&self, headroom: usize) -> u64 {
        let slabs = self
            .slots
            .iter()
            .map(|(&class, &slots)| self.slot_bytes(class).saturating_mul(slots as u64));
        let buffers = self.running.iter().map(|one| self.own_bytes(one, headroom));
        let layouts = |one: &Running| self.input.layouts(one.has_draft);
        let speculating = self
            .running
            .iter()
            .flat_map(|one| layouts(one).map(|layout| layout.rollback_bytes(one.draft_len)));
        // All rows are sampled together, so they all pay if one needs probabilities.
        let needs_probabilities = self.running.iter().any(|one| one.status.needs_probabilities);
        let scratch = self.running.iter().map(|one| self.scratch_bytes(one, needs_probabilities));
        let scratch = scratch.fold(0, u64::saturating_add);
        let scratch = scratch.saturating_sub(self.input.extras.scratch_bytes);
        slabs.chain(buffers).chain(speculating).fold(scratch, u64::saturating_add)
    }

    /// The memory of a sequence's temporary arrays, in a decode pass or a move.
    fn scratch_bytes(&self, one: &Running, needs_probabilities: bool) -> u64 {
        let rows = 1 + one.draft_len;
        let each = |layout| scratch_bytes(layout, one.capacity(), rows, needs_probabilities);
        let most = self.input.layouts(one.has_draft).map(each).fold(0, u64::max);
        most.saturating_mul(one.status.samples as u64)
    }

    fn slot_bytes(&self, class: usize) -> u64 {
        self.input
            .layouts(true)
            .map(|layout| layout.allocated_bytes(class, |_| MAX_DRAFT_TOKENS))
            .fold(0, u64::saturating_add)
    }

    /// The memory of a sequence's own buffers. In a slab, it has none.
    fn own_bytes(&self, one: &Running, headroom: usize) -> u64 {
        let Running { status, place, has_draft, .. } = *one;
        let Place::Own { capacity } = place else {
            return 0;
        };
        let capacity = capacity.max(status.max_len.min(status.len + headroom));
        let rows = one.rows(self.input.layout);
        let chunk = if status.is_prefilling() { status.chunking.size } else { rows };
        let draft = self.input.draft.filter(|_| has_draft);
        let planned = sequence_bytes(self.input.layout, draft, capacity, chunk);
        // A window keeps its prompt's last chunk until its room is used up.
        let held = if status.place == Some(place) && has_draft == status.has_draft {
            status.bytes
        } else {
            0
        };
        planned.max(held).saturating_mul(status.samples as u64)
    }
}

/// How many samples of a prompt fit in `budget` at once, and at least one. Their temporary arrays
/// have `scratch` bytes more.
pub(crate) fn samples_within(
    [budget, scratch]: [u64; 2],
    layout: &Layout,
    draft: Option<&Layout>,
    [len, max_len]: [usize; 2],
    needs_probabilities: bool,
    chunking: &Chunking,
) -> usize {
    let capacity = max_len.min(len + HEADROOM);
    let state = sequence_bytes(layout, draft, capacity, chunking.size);
    let temporary = ([layout].into_iter().chain(draft))
        .map(|layout| scratch_bytes(layout, capacity, 1, needs_probabilities))
        .fold(0, u64::max);
    let with_scratch = budget.saturating_add(scratch) / state.saturating_add(temporary).max(1);
    (budget / state.max(1)).min(with_scratch).max(1) as usize
}

/// One sequence's part of the temporary arrays of a layer or of sampling, whichever are larger.
fn scratch_bytes(layout: &Layout, capacity: usize, rows: usize, needs_probabilities: bool) -> u64 {
    let for_draft = if rows > 1 { layout.row_bytes(capacity, rows) } else { 0 };
    let layer = layout.copy_bytes(capacity).saturating_add(for_draft.saturating_mul(rows as u64));
    let copies = rows * LOGIT_COPIES[usize::from(needs_probabilities)];
    layer.max((copies * layout.vocab_size() * size_of::<f32>()) as u64)
}

/// The memory of buffers for `capacity` tokens, which are written `chunk` at a time.
fn sequence_bytes(layout: &Layout, draft: Option<&Layout>, capacity: usize, chunk: usize) -> u64 {
    let room = |window: usize| chunk.saturating_add(window.min(WINDOW_ROOM as usize));
    let layouts = [layout].into_iter().chain(draft);
    layouts.map(|layout| layout.allocated_bytes(capacity, room)).fold(0, u64::saturating_add)
}
