//! One layer's experts, of which only some are in memory.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::{Rc, Weak};

use mlx_rs::{Array, Dtype};

use super::readers::Readers;
use super::slots::Slots;
use super::usage::Usage;
use super::{ExpertCounts, Mixture, Place, Streaming};
use crate::backend::ops::{cast, join, select_rows};
use crate::backend::{Kernels, Matrix, Projection, SORT_FROM, launch, sharing};
use crate::{Result, Step};

/// What the layers of a model share.
pub(super) struct Shared {
    pub readers: Readers,
    pub counts: Cell<ExpertCounts>,
    /// The last output that was made from any slots. It is evaluated before a slot changes.
    pub unfinished: RefCell<Option<Array>>,
}

/// A layer's router: from `[T, D]` to the experts `[T, K]`.
pub(super) type Route = Box<dyn Fn(&Array, &Step) -> Result<Array>>;

pub(crate) struct ExpertCache {
    shared: Rc<Shared>,
    route: Route,
    pub(super) mixture: Mixture,
    /// The next layer that streams its experts.
    pub(super) next: OnceCell<Weak<Self>>,
    usage: RefCell<Usage>,
    slots: RefCell<Slots>,
}

/// Some of a pass's choices, whose experts are all in memory.
pub(crate) struct Wave {
    /// The index of each among the `T · K` choices.
    pub choices: Vec<i32>,
    pub experts: Array,
    pub slots: Array,
    /// Whether they are sorted by slot.
    pub are_sorted: bool,
}

impl ExpertCache {
    pub(super) fn new(
        shared: Rc<Shared>,
        route: Route,
        mixture: Mixture,
        slots: usize,
        kernels: &'static dyn Kernels,
    ) -> Self {
        let usage = Usage::new(mixture.experts as usize, slots).into();
        let slots = Slots::new(slots, kernels).into();
        Self { shared, route, mixture, next: OnceCell::new(), usage, slots }
    }

    /// Adds one of an expert's linear layers, and returns its stack of slots.
    pub fn add_stack(&self, place: Place, like: &Matrix) -> Result<Rc<dyn Projection>> {
        self.slots.borrow_mut().add_stack(place, like)
    }

    /// Empties the cache, and gives it as many slots as `streaming` says.
    pub(super) fn resize(&self, streaming: &Streaming) -> Result<()> {
        let slots = streaming.slots(self.mixture) as usize;
        self.usage.borrow_mut().resize(slots);
        self.slots.borrow_mut().resize(slots)
    }

    /// Waits for `chosen`, the `[T, K]` experts of `tokens`, and reads those that are missing, each once.
    /// `run` gives a row for each choice of a wave. Returns those rows, in the order of `chosen`.
    pub fn run(
        &self,
        tokens: &Array,
        chosen: &Array,
        step: &Step,
        run: impl Fn(&Wave) -> Result<Array>,
    ) -> Result<Array> {
        let rows = chosen.dim(0) as usize;
        // The next layer's input is much like this one's, so its router can already guess.
        let next = self.next.get().and_then(Weak::upgrade);
        let likely = next.as_ref().map(|next| flat(&(next.route)(tokens, step)?)).transpose()?;
        let (chosen, unfinished) = (flat(chosen)?, self.shared.unfinished.take());
        sharing::eval(unfinished.iter().chain([&chosen]).chain(&likely), rows)?;
        drop(unfinished);

        let chosen = chosen.to_vec_exact::<u32>()?;
        let mut pending = self.count(&chosen, rows);
        let slots = self.usage.borrow().slots();
        // If the experts do not fit together, half of the slots take turns, and the most used stay.
        let window = if pending.len() <= slots { slots } else { slots.div_ceil(2) };
        let mut placed = self.place(&pending, window);
        if let Some((next, likely)) = next.zip(likely) {
            next.read_ahead(&likely.to_vec_exact::<u32>()?);
        }
        if placed == pending.len() {
            let wave = self.wave(&pending, &chosen)?;
            let output = in_order(run(&wave)?, &wave.choices)?;
            self.shared.unfinished.replace(Some(output.clone()));
            // The device works while the next layer's graph is built.
            launch([&output])?;
            return Ok(output);
        }
        let (mut outputs, mut order) = (Vec::new(), Vec::new());
        while !pending.is_empty() {
            // What a wave leaves of the window is read while the wave runs.
            let size = if placed == pending.len() { placed } else { placed - window / 2 };
            let wave = self.wave(&Vec::from_iter(pending.drain(..size)), &chosen)?;
            outputs.push(run(&wave)?);
            order.extend(wave.choices);
            sharing::eval(outputs.last(), rows)?;
            placed = self.place(&pending, window);
        }
        // Each copy of the outputs is freed before the next is made.
        let joined = join(&std::mem::take(&mut outputs), 0)?;
        joined.eval()?;
        let output = in_order(joined, &order)?;
        output.eval()?;
        Ok(output)
    }

    /// Records a pass, and returns its experts in the order to run them.
    fn count(&self, chosen: &[u32], tokens: usize) -> Vec<usize> {
        let (mut usage, slots) = (self.usage.borrow_mut(), self.slots.borrow());
        let counts = usage.tally(chosen);
        usage.record(&counts, tokens);
        let experts = usage.in_order(&counts);
        let is_there = |expert: &&usize| {
            usage.slot_of(**expert).is_some_and(|slot| !slots.is_being_read(slot))
        };
        let hits = experts.iter().filter(is_there).count();
        let counts = ExpertCounts { hits: hits as u64, misses: (experts.len() - hits) as u64 };
        self.shared.counts.update(|total| total.record(counts));
        experts
    }

    /// Starts to read the first of `experts` that lack a slot, until `window` of them have one. Those that
    /// have one come first, and their number is returned.
    fn place(&self, experts: &[usize], window: usize) -> usize {
        let (mut usage, mut slots) = (self.usage.borrow_mut(), self.slots.borrow_mut());
        let mut placed = experts.partition_point(|&expert| usage.slot_of(expert).is_some());
        while placed < window.min(experts.len())
            && let Some(slot) =
                usage.assign(experts[placed], |held| experts[..placed].contains(&held))
        {
            slots.start_reading(experts[placed], slot, &self.shared.readers);
            placed += 1;
        }
        placed
    }

    /// Starts to read what is missing of `likely`, in the place of experts that are not among them.
    fn read_ahead(&self, likely: &[u32]) {
        let usage = self.usage.borrow();
        let (experts, slots) = (usage.in_order(&usage.tally(likely)), usage.slots());
        drop(usage);
        self.place(&experts, slots);
    }

    /// Waits until `experts` are in their slots, and returns their part of `chosen`.
    fn wave(&self, experts: &[usize], chosen: &[u32]) -> Result<Wave> {
        let (mut usage, mut slots) = (self.usage.borrow_mut(), self.slots.borrow_mut());
        let own = Vec::from_iter(experts.iter().filter_map(|&expert| usage.slot_of(expert)));
        own.iter().for_each(|&slot| slots.help_with(slot));
        let mut is_own = vec![false; usage.slots()];
        for slot in own {
            slots.wait_for(slot).inspect_err(|_| usage.clear(slot))?;
            is_own[slot] = true;
        }
        let with_slot = |(choice, &expert): (i32, &u32)| {
            Some((
                usage.slot_of(expert as usize).filter(|&slot| is_own[slot])? as u32,
                choice,
                expert,
            ))
        };
        let mut rows = Vec::from_iter((0..).zip(chosen).filter_map(with_slot));
        let (shape, are_sorted) = ([rows.len() as i32], chosen.len() >= SORT_FROM as usize);
        if are_sorted {
            rows.sort_unstable();
        }
        Ok(Wave {
            choices: rows.iter().map(|&(_, choice, _)| choice).collect(),
            experts: Array::from_iter(rows.iter().map(|&(.., expert)| expert), &shape),
            slots: Array::from_iter(rows.iter().map(|&(slot, ..)| slot), &shape),
            are_sorted,
        })
    }
}

/// `rows`, which belong to these `choices`, in the order of the choices.
fn in_order(rows: Array, choices: &[i32]) -> Result<Array> {
    let mut places = vec![0; choices.len()];
    (0..).zip(choices).for_each(|(place, &choice)| places[choice as usize] = place);
    select_rows(&rows, 0, &places)
}

fn flat(experts: &Array) -> Result<Array> {
    Ok(cast(experts, Dtype::Uint32)?.reshape(&[-1])?.contiguous()?)
}
