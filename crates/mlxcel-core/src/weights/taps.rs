//! Watches a model's linear layers for calibration: what goes into each, and which tensors it was made of.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use mlx_rs::{Array, Dtype, ops};

use super::files;
use crate::Result;
use crate::backend::{Chosen, Matrix, Projection};

/// The taps of one model. Its matrices stay on the disk until their taps load them.
#[derive(Default)]
pub(crate) struct Taps {
    /// Every tap, in the order in which the model was built.
    all: RefCell<Vec<Rc<Tap>>>,
    /// The stored arrays of the tensors that are yet to be loaded, by the tensors' names.
    unloaded: RefCell<HashMap<String, Vec<Array>>>,
    clock: Rc<Clock>,
}

#[derive(Default)]
struct Clock {
    /// How many passes have begun to be recorded.
    passes: Cell<usize>,
    /// How many taps have had an input.
    used_taps: Cell<usize>,
}

/// One linear layer, which may be joined from several modules, or be a stack.
pub(crate) struct Tap {
    /// Its place among the taps, which is the same whenever the model is built.
    pub index: usize,
    /// The names of its tensors, as the model asked for them.
    pub tensors: Vec<String>,
    /// Its weights, in the layer's own order of rows.
    pub matrix: RefCell<Option<Matrix>>,
    /// What the layer multiplies by. Replace it to try other weights.
    pub weight: RefCell<Rc<dyn Projection>>,
    /// The lazy input of each recorded pass.
    pub inputs: RefCell<Vec<Input>>,
    /// Its place among the taps, by their first inputs.
    rank: Cell<Option<usize>>,
    clock: Rc<Clock>,
}

/// What a linear layer was given in one pass.
pub(crate) struct Input {
    /// `[.., in]`.
    pub x: Array,
    /// For a stack of experts, the expert of each row.
    pub experts: Option<Array>,
}

impl Taps {
    /// Keeps the stored arrays of some `tensors` until a tap wants them, and returns the tensors' names.
    pub(super) fn defer(&self, tensors: Vec<(String, Vec<Array>)>) -> Vec<String> {
        let names = tensors.iter().map(|(name, _)| name.clone()).collect();
        self.unloaded.borrow_mut().extend(tensors);
        names
    }

    /// Puts a tap on `weight`, which is `matrix` as the kernels want it.
    pub(super) fn install(
        &self,
        tensors: Vec<String>,
        matrix: Matrix,
        weight: Rc<dyn Projection>,
    ) -> Rc<dyn Projection> {
        let tap = Rc::new(Tap {
            index: self.all.borrow().len(),
            tensors,
            matrix: RefCell::new(Some(matrix)),
            weight: RefCell::new(weight),
            inputs: RefCell::default(),
            rank: Cell::default(),
            clock: self.clock.clone(),
        });
        self.all.borrow_mut().push(tap.clone());
        Rc::new(Tapped { tap, outputs: None })
    }

    /// Has each tap record the next input that it gets.
    pub fn record_next_pass(&self) {
        self.clock.passes.update(|passes| passes + 1);
    }

    /// Takes all taps out. Those that recorded an input come first, in the order of a pass.
    pub fn take(&self) -> Vec<Rc<Tap>> {
        let mut all = self.all.take();
        all.sort_by_key(|tap| tap.rank.get().unwrap_or(usize::MAX));
        all
    }

    /// Reads the tensors of `tap` from the disk.
    pub fn load(&self, tap: &Tap) -> Result<()> {
        let mut unloaded = self.unloaded.borrow_mut();
        files::load(tap.tensors.iter().filter_map(|name| unloaded.remove(name)).flatten().collect())
    }
}

/// A tap as its layer sees it. It fuses nothing, so that the input exists as an array.
struct Tapped {
    tap: Rc<Tap>,
    outputs: Option<Range<i32>>,
}

impl Tapped {
    fn weight(&self) -> Result<Rc<dyn Projection>> {
        let whole = self.tap.weight.borrow().clone();
        self.outputs.clone().map_or(Ok(whole.clone()), |range| whole.outputs(range))
    }

    /// Only a pass's first input counts. The parts of a joined layer all get the same one, and a layer that
    /// runs several times would keep the inputs of all layers between in memory.
    fn record(&self, input: impl FnOnce() -> Result<Input>) -> Result<()> {
        let Tap { inputs, rank, clock, .. } = &*self.tap;
        if inputs.borrow().len() < clock.passes.get() {
            inputs.borrow_mut().push(input()?);
            if rank.get().is_none() {
                rank.set(Some(clock.used_taps.replace(clock.used_taps.get() + 1)));
            }
        }
        Ok(())
    }
}

impl Projection for Tapped {
    fn multiply(&self, x: &Array, bias: Option<&Array>) -> Result<Array> {
        self.record(|| Ok(Input { x: x.clone(), experts: None }))?;
        self.weight()?.multiply(x, bias)
    }

    fn multiply_chosen(&self, x: &Array, chosen: Chosen) -> Result<Array> {
        self.record(|| {
            let for_each_choice = [chosen.experts.shape(), &[1, x.dim(-1)]].concat();
            let x = ops::broadcast_to(x, &for_each_choice)?;
            Ok(Input { x, experts: Some(chosen.experts.clone()) })
        })?;
        self.weight()?.multiply_chosen(x, chosen)
    }

    fn rows(&self, ids: &Array, dtype: Dtype) -> Result<Array> {
        self.weight()?.rows(ids, dtype)
    }

    fn outputs(&self, range: Range<i32>) -> Result<Rc<dyn Projection>> {
        let first = self.outputs.as_ref().map_or(0, |outputs| outputs.start);
        let outputs = Some(first + range.start..first + range.end);
        Ok(Rc::new(Self { tap: self.tap.clone(), outputs }))
    }

    /// Nothing, so that loading the layer reads no weights.
    fn arrays(&self) -> Vec<&Array> {
        Vec::new()
    }
}
