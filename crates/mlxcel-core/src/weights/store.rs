//! The tensors of a checkpoint that no layer has taken yet.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use mlx_rs::{Array, Dtype};

use super::files::{self, Contents, FLOATS};
use super::unused::{Unused, part_of};
use super::vendor::{Translation, Vendor, Wanted};
use super::writer::{Planned, Tensors};
use crate::streaming::Extent;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Store {
    folder: PathBuf,
    tensors: RefCell<HashMap<String, Planned>>,
    extents: RefCell<HashMap<String, Extent>>,
    /// For each stored name that the family has changed, the name that its layers ask for.
    pub new_names: RefCell<HashMap<String, String>>,
    unreadable: HashMap<String, safetensors::Dtype>,
    /// The names of tensors that are left unused on purpose.
    skipped: RefCell<HashSet<String>>,
    /// Biases that a converter may have made up, and that a layer may still take.
    zero_biases: RefCell<Vec<String>>,
    /// The parts of the model from which a tensor was taken.
    used_parts: RefCell<HashSet<String>>,
    /// Tensors that have been taken, each with the stored arrays that are still on the disk.
    queued: RefCell<Vec<(String, Vec<Array>)>>,
    /// What a blueprint has handed out in place of tensors.
    pub placeholders: RefCell<Vec<(String, Array)>>,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let Contents { tensors, extents, unreadable } = files::open(folder)?;
        Ok(Self {
            folder: folder.to_owned(),
            tensors: HashMap::from_iter(Planned::all_stored(tensors)).into(),
            extents: extents.into(),
            unreadable,
            ..Self::default()
        })
    }

    /// Tensors that lie in no file as they are.
    pub fn of_tensors(tensors: Tensors) -> Self {
        Self { tensors: HashMap::from_iter(tensors).into(), ..Self::default() }
    }

    /// Has `change` replace some tensors with others that are computed from them.
    pub fn rewrite<T>(&self, change: impl FnOnce(&mut Tensors) -> Result<T>) -> Result<T> {
        let mut tensors = Tensors::from_iter(self.tensors.take());
        let outcome = change(&mut tensors)?;
        self.tensors.replace(HashMap::from_iter(tensors));
        Ok(outcome)
    }

    /// Rewrites a `vendor`'s modules as MLX's. Returns why some had to become floats, if any did.
    pub fn translate(&self, vendor: &Vendor, dtype: Option<Dtype>) -> Result<Option<&'static str>> {
        let Translation { obstacle, zero_biases } =
            self.rewrite(|tensors| vendor.translate(tensors, Wanted::Loadable, dtype))?;
        self.skipped.borrow_mut().extend(zero_biases.iter().cloned());
        self.zero_biases.replace(zero_biases);
        Ok(obstacle)
    }

    /// The biases of zeros that no layer has taken.
    pub fn needless_biases(&self) -> Vec<String> {
        let mut names = self.zero_biases.borrow().clone();
        names.retain(|name| self.peek(name).is_some());
        names
    }

    /// The type that most values are stored in. Checkpoints keep a few small tensors in `f32`.
    pub fn main_dtype(&self) -> Dtype {
        let tensors = self.tensors.borrow();
        let values_in = |dtype: &Dtype| -> usize {
            let arrays = tensors.values().map(|tensor| &tensor.array);
            arrays.filter(|array| array.dtype() == *dtype).map(Array::size).sum()
        };
        FLOATS.into_iter().max_by_key(values_in).unwrap_or(Dtype::Float32)
    }

    pub fn has_global_scales(&self) -> bool {
        self.tensors.borrow().keys().any(|name| name.ends_with(".global_scale"))
    }

    pub fn peek(&self, name: &str) -> Option<Array> {
        Some(self.tensors.borrow().get(name)?.array.clone())
    }

    /// Removes a tensor, which must have `shape` and one of the `allowed` types.
    pub fn take(&self, name: &str, shape: &[i32], allowed: &[Dtype]) -> Result<Planned> {
        self.used_parts.borrow_mut().insert(part_of(name).to_owned());
        let complaint = match self.tensors.borrow_mut().remove(name) {
            None => match self.unreadable.get(name) {
                Some(dtype) => format!("has type {dtype}, which MLX cannot read"),
                None => "is missing".into(),
            },
            Some(Planned { array, .. }) if !allowed.contains(&array.dtype()) => {
                format!("has type {:?}, but must be one of {allowed:?}", array.dtype())
            }
            Some(Planned { array, .. }) if array.shape() != shape => {
                format!("has shape {:?}, but the config implies {shape:?}", array.shape())
            }
            Some(tensor) => return Ok(tensor),
        };
        Err(self.invalid(name, complaint))
    }

    pub fn rename(&self, new_name: impl Fn(&str) -> String) -> Result<()> {
        let extents = self.extents.take().into_iter();
        self.extents.replace(extents.map(|(name, extent)| (new_name(&name), extent)).collect());
        for (name, tensor) in self.tensors.take() {
            let new = new_name(&name);
            self.new_names.borrow_mut().insert(name, new.clone());
            if self.tensors.borrow_mut().insert(new.clone(), tensor).is_some() {
                return Err(self.invalid(&new, "is stored twice, under two of its names"));
            }
        }
        Ok(())
    }

    pub fn discard(&self, name: &str) {
        self.tensors.borrow_mut().remove(name);
    }

    /// Leaves a tensor out of [`Self::unused`], with its scales and biases if it is quantised.
    pub fn skip(&self, name: &str) {
        let mut skipped = self.skipped.borrow_mut();
        skipped.insert(name.to_owned());
        if let Some(module) = name.strip_suffix(".weight") {
            skipped.extend([format!("{module}.scales"), format!("{module}.biases")]);
        }
    }

    /// Leaves the tensors of `module`, at any depth, out of [`Self::unused`].
    pub fn skip_module(&self, module: &str) {
        let tensors = self.tensors.borrow();
        let is_within =
            |name: &&String| name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.'));
        let within = tensors.keys().chain(self.unreadable.keys()).filter(is_within);
        self.skipped.borrow_mut().extend(within.cloned());
    }

    /// The names that were neither taken nor skipped, in order.
    pub fn unused(&self) -> Vec<String> {
        let skipped = self.skipped.borrow();
        let tensors = self.tensors.borrow();
        let left = tensors.keys().chain(self.unreadable.keys());
        let mut names: Vec<String> =
            left.filter(|name| !skipped.contains(*name)).cloned().collect();
        names.sort();
        names
    }

    /// The [unused](Self::unused) names of one kind.
    pub fn unused_of_kind(&self, kind: Unused) -> Vec<String> {
        let mut names = self.unused();
        names.retain(|name| Unused::of(name, &self.used_parts.borrow()) == kind);
        names
    }

    pub fn queue(&self, name: String, sources: Vec<Array>) {
        self.queued.borrow_mut().push((name, sources));
    }

    pub fn queue_len(&self) -> usize {
        self.queued.borrow().len()
    }

    /// Takes all but the first so many tensors out of the queue.
    pub fn unqueue_from(&self, first: usize) -> Vec<(String, Vec<Array>)> {
        self.queued.borrow_mut().split_off(first)
    }

    /// Takes these `places` out of the queue, and returns where their tensors lie.
    pub fn leave_on_disk(&self, places: Range<usize>) -> Vec<Extent> {
        let (mut queued, extents) = (self.queued.borrow_mut(), self.extents.borrow());
        queued.drain(places).map(|(name, _)| extents[&name].clone()).collect()
    }

    /// Loads the queued tensors in parallel, and empties the queue.
    pub fn load_queued(&self) -> Result<()> {
        self.load(self.queued.take().into_iter().flat_map(|(_, sources)| sources).collect())
    }

    pub fn load(&self, tensors: Vec<Array>) -> Result<()> {
        files::load(tensors).map_err(|error| files::explain(&self.folder, error))
    }

    pub fn invalid(&self, name: &str, complaint: impl Display) -> Error {
        Error::model(format!("{}: tensor {name} {complaint}", self.folder.display()))
    }
}
