//! Hands a checkpoint's tensors to layers, in the types that their kernels want.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::Path;
use std::rc::Rc;

use mlx_rs::{Array, Dtype};

use super::checkpoint::Checkpoint;
use super::convert::Plan;
use super::files::FLOATS;
use super::module::{Access, StoredModule};
use super::scope::Scope;
use super::tally::{byte_size, plane_bytes};
use super::taps::Taps;
use super::unused::Unused;
use crate::backend::ops::{cast, count_to};
use crate::backend::{Kernels, Matrix, MlxKernels, Projection, Rotated, RowScaled};
use crate::lora::{Adapters, LoraTarget, Origin};
use crate::streaming::{ExpertCache, Mixture, OnDisk, Place, StoredMatrix};
use crate::{
    Config, Error, KernelChoice, PipelineStage, Precision, Result, Step, Streamable, Streamer,
};

/// The tensors of a checkpoint. Loading a model takes them out, so one `Weights` makes one model.
///
/// A `Weights` is a cheap view of the checkpoint. [`at`](Self::at) narrows it to a module, and the
/// view of a module inherits every setting of the view that it came from.
#[derive(Clone)]
pub struct Weights {
    checkpoint: Rc<Checkpoint>,
    scope: Scope,
    access: Access,
    kernels: &'static dyn Kernels,
    dtype: Dtype,
    kv_dtype: Dtype,
    precision: Precision,
    /// The type that unquantised matrices are rounded to as they load, if they are.
    matrix_dtype: Option<Dtype>,
    cache_bits: Option<i32>,
    wants_prediction_layers: bool,
    /// The checkpoint of a drafter that becomes a part of this model.
    drafter: Option<Rc<(Config, Weights)>>,
    channels_last: bool,
    usually_dense: bool,
    /// Where linear layers register, if LoRA adapters may change them.
    adapters: Option<Adapters>,
    stage: PipelineStage,
    streamer: Rc<Streamer>,
    role: Role,
    /// Set if linear layers are to be watched, and left unloaded.
    taps: Option<Rc<Taps>>,
}

/// What the linear layers of a view belong to, which says how they can stay on the disk.
#[derive(Clone)]
enum Role {
    Other,
    Tower,
    /// The routed experts of the layer that was begun last, with their cache if they are streamed.
    Experts(Option<Rc<ExpertCache>>),
}

/// Opening a checkpoint.
impl Weights {
    /// Opens the safetensors files in `folder`, which `config` describes.
    pub fn open(
        folder: impl AsRef<Path>,
        config: &Config,
        precision: Precision,
        kernels: KernelChoice,
    ) -> Result<Self> {
        Ok(Self::new(
            Checkpoint::open(folder.as_ref(), config, precision)?,
            Access::Load,
            precision,
            kernels,
        ))
    }

    /// Weights with no files, in which every tensor is a placeholder that is never computed.
    /// Building a model from them measures it.
    pub fn blueprint(config: &Config, precision: Precision, kernels: KernelChoice) -> Result<Self> {
        Ok(Self::new(Checkpoint::without_files(config)?, Access::Blueprint, precision, kernels))
    }

    /// The files in `folder` as a conversion sees them, with what MLX cannot hold widened. Building a model from
    /// them checks each tensor's shape, and loads none.
    pub fn to_verify(
        folder: &Path,
        config: &Config,
        precision: Precision,
        kernels: KernelChoice,
    ) -> Result<Self> {
        Ok(Self::new(Checkpoint::open_widened(folder, config)?, Access::Verify, precision, kernels))
    }

    /// The tensors of `plan`, whose linear layers get `taps`. They multiply in `bf16` where that is faster.
    pub(crate) fn tapped(plan: &Plan, taps: &Rc<Taps>, kernels: KernelChoice) -> Result<Self> {
        let checkpoint = Checkpoint::of_tensors(plan.tensors.clone(), plan.source_config())?;
        let weights = Self::new(checkpoint, Access::Load, Precision::Auto, kernels);
        Ok(Self { kernels: weights.for_tower().kernels, taps: Some(taps.clone()), ..weights })
    }

    /// The config and the tensors that `plan` would write. Building a model from them measures it.
    pub(crate) fn of_finished(plan: Plan) -> Result<(Config, Self)> {
        let (tensors, config) = plan.finish()?;
        let config = Config::from_value(config);
        let checkpoint = Checkpoint::of_tensors(tensors.into_iter().collect(), &config)?;
        Ok((config, Self::new(checkpoint, Access::Verify, Precision::Auto, KernelChoice::Mlx)))
    }

    fn new(
        checkpoint: Checkpoint,
        access: Access,
        precision: Precision,
        kernels: KernelChoice,
    ) -> Self {
        let kernels = kernels.kernels_for(precision);
        let dtype = precision.dtype(kernels, checkpoint.stored_dtype);
        Self {
            dtype,
            kv_dtype: kernels.kv_dtype(dtype, checkpoint.stored_dtype),
            precision,
            matrix_dtype: None,
            checkpoint: Rc::new(checkpoint),
            scope: Scope::default(),
            access,
            kernels,
            cache_bits: None,
            wants_prediction_layers: false,
            drafter: None,
            channels_last: false,
            usually_dense: false,
            adapters: None,
            stage: PipelineStage::WHOLE,
            streamer: Rc::default(),
            role: Role::Other,
            taps: None,
        }
    }
}

/// Views, and their settings.
impl Weights {
    /// A view of the tensors under `name`.
    pub fn at(&self, name: impl Display) -> Self {
        Self { scope: self.scope.at(name), ..self.clone() }
    }

    /// A view for a checkpoint with other module names. Each pair is the name that layers ask for,
    /// and the name that the checkpoint has in its place.
    pub fn renamed(&self, names: &[(&'static str, &str)]) -> Self {
        Self { scope: self.scope.renamed(names), ..self.clone() }
    }

    /// A view in which `model` and `lm_head` are the text model's, whichever wrapper they are stored in.
    pub fn text_model(&self) -> Self {
        const STACKS: [&str; 5] = [
            "model",
            "language_model.model",
            "model.language_model",
            "model.text_model",
            "language_model",
        ];
        let embeds = |stack: &&str| {
            ["embed_tokens", "word_embeddings"]
                .iter()
                .any(|table| self.at(stack).at(table).has("weight"))
        };
        let stack = STACKS.into_iter().find(embeds).unwrap_or(STACKS[0]);
        let head = self.find(&["lm_head", "language_model.lm_head"], "weight");
        self.renamed(&[("model", stack), ("lm_head", head)])
    }

    /// A view whose attention layers quantise their KV caches.
    pub fn with_cache_bits(&self, cache_bits: Option<i32>) -> Self {
        Self { cache_bits, ..self.clone() }
    }

    /// A view that says whether to load the multi-token prediction layers, if there are any.
    pub fn with_prediction_layers(&self, wants_prediction_layers: bool) -> Self {
        Self { wants_prediction_layers, ..self.clone() }
    }

    /// A view whose model takes in a drafter from another checkpoint.
    pub fn with_drafter(&self, config: Config, weights: Self) -> Self {
        Self { drafter: Some(Rc::new((config, weights))), ..self.clone() }
    }

    /// A view whose linear layers `adapters` can change.
    pub fn with_adapters(&self, adapters: &Adapters) -> Self {
        Self { adapters: Some(adapters.clone()), ..self.clone() }
    }

    /// A view whose modules no adapter can change.
    pub(crate) fn without_adapters(&self) -> Self {
        Self { adapters: None, ..self.clone() }
    }

    /// A view from which a decoder loads only what `stage` runs.
    pub fn for_stage(&self, stage: PipelineStage) -> Self {
        Self { stage, ..self.clone() }
    }

    /// A view that leaves on the disk what `streamer` says.
    pub fn with_streamer(&self, streamer: &Rc<Streamer>) -> Self {
        Self { streamer: streamer.clone(), ..self.clone() }
    }

    /// A view of a layer's routed `experts`, of which `route` gives a token `active`. Each of those
    /// computes `row_values` for it. Also returns their cache, if they are streamed.
    pub(crate) fn for_experts(
        &self,
        experts: i32,
        active: i32,
        row_values: i32,
        route: impl Fn(&Array, &Step) -> Result<Array> + 'static,
    ) -> Result<(Self, Option<Rc<ExpertCache>>)> {
        if !self.checkpoint.can_stream() {
            return Ok((self.clone(), None));
        }
        let row_bytes =
            active as u64 * row_values as u64 * if self.dtype == Dtype::Float32 { 4 } else { 2 };
        let mixture =
            Mixture { experts: experts as u64, active: active as u64, row_bytes, bytes: 0 };
        self.checkpoint.tally.streamable.borrow_mut().mixtures.push(mixture);
        let cache = match self.access {
            Access::Load => self.streamer.cache_for(mixture, self.kernels, route)?,
            _ => None,
        };
        Ok((Self { role: Role::Experts(cache.clone()), ..self.clone() }, cache))
    }

    /// A view that says whether convolutions are stored in MLX's layout, for shapes that fit both.
    pub fn with_channels_last(&self, channels_last: bool) -> Self {
        Self { channels_last, ..self.clone() }
    }

    /// A view of modules that converters leave unquantised. A config does not list those, so a
    /// blueprint must be told.
    pub fn usually_dense(&self) -> Self {
        Self { usually_dense: true, ..self.clone() }
    }

    /// A view of a vision or an audio tower, which may multiply in the checkpoint's `bf16` where that is faster.
    pub fn for_tower(&self) -> Self {
        let kernels = self.kernels.for_tower(self.checkpoint.stored_dtype);
        Self { kernels: kernels.unwrap_or(self.kernels), role: Role::Tower, ..self.usually_dense() }
    }

    /// Whether [`Self::for_tower`] rounds more than this view does.
    pub fn rounds_in_tower(&self) -> bool {
        self.kernels.for_tower(self.checkpoint.stored_dtype).is_some()
    }

    /// Whether some linear layers compute in `f32` for want of range in this view's `f16`.
    pub fn widens_linear_layers(&self) -> bool {
        self.dtype == Dtype::Float16 && self.checkpoint.store.has_global_scales()
    }

    /// A view of a model that was trained in `f16`. If it is stored in `f32`, [`Precision::Auto`] runs it as if
    /// it were not, which halves its memory.
    pub fn trained_in_f16(&self) -> Self {
        if self.precision != Precision::Auto || self.checkpoint.stored_dtype != Dtype::Float32 {
            return self.clone();
        }
        let dtype = self.kernels.fastest_dtype(Dtype::Float16);
        let kv_dtype = self.kernels.kv_dtype(dtype, Dtype::Float16);
        Self { dtype, kv_dtype, matrix_dtype: Some(Dtype::Float16), ..self.clone() }
    }

    /// A view of modules that take many rows at once, and multiply in `bf16` where that is faster.
    pub fn tolerating_bf16(&self) -> Self {
        match self.kernels.for_tower(Dtype::Bfloat16) {
            Some(kernels) => Self { kernels, matrix_dtype: Some(Dtype::Bfloat16), ..self.clone() },
            None => self.clone(),
        }
    }

    /// A view of modules that will never run. They count as parameters, and take no memory.
    pub fn skipped(&self) -> Self {
        Self { access: Access::Skip, ..self.clone() }
    }

    /// A view of modules that only the first host runs.
    pub(crate) fn on_first_host(&self) -> Self {
        if self.stage.is_first() { self.clone() } else { self.skipped() }
    }

    /// The type of activations.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The type of keys and values in a KV cache that is not quantised.
    pub fn kv_dtype(&self) -> Dtype {
        self.kv_dtype
    }

    /// Whether the multi-token prediction layers are to be loaded.
    pub fn wants_prediction_layers(&self) -> bool {
        self.wants_prediction_layers
    }

    /// The checkpoint that [`Self::with_drafter`] was given. Its layers share this model's
    /// activations and cache, so they get this view's types and kernels.
    pub fn drafter(&self) -> Option<(&Config, Self)> {
        let (config, weights) = self.drafter.as_deref()?;
        let Self { kernels, dtype, kv_dtype, cache_bits, .. } = *self;
        Some((config, Self { kernels, dtype, kv_dtype, cache_bits, ..weights.clone() }))
    }

    pub(crate) fn kernels(&self) -> &'static dyn Kernels {
        self.kernels
    }

    pub(crate) fn streamer(&self) -> &Streamer {
        &self.streamer
    }

    pub(crate) fn cache_bits(&self) -> Option<i32> {
        self.cache_bits
    }

    pub(crate) fn has_channels_last(&self) -> bool {
        self.channels_last
    }

    pub(crate) fn stage(&self) -> &PipelineStage {
        &self.stage
    }

    /// The module's name in the checkpoint.
    pub(crate) fn path(&self) -> &str {
        self.scope.path()
    }

    /// Whether tensors are placeholders.
    pub fn is_blueprint(&self) -> bool {
        self.access.makes_placeholders()
    }

    /// Registers a linear layer with the LoRA adapters. `None` if this view has none, or is skipped.
    pub(crate) fn lora_target(
        &self,
        origin: Origin,
        weight: Option<&Rc<dyn Projection>>,
        bias: Option<&Array>,
    ) -> Option<Rc<LoraTarget>> {
        let adapters = self.adapters.as_ref().filter(|_| self.access != Access::Skip)?;
        Some(adapters.register(
            origin,
            weight.cloned(),
            bias.cloned(),
            self.kernels(),
            self.dtype(),
        ))
    }
}

/// Finding and taking tensors.
impl Weights {
    /// Gives every tensor of the checkpoint a new name, for a family whose publishers agree on few. Returns
    /// the [text model](Self::text_model) under the new names.
    pub fn rename_tensors(&self, new_name: impl Fn(&str) -> String) -> Result<Self> {
        self.checkpoint.store.rename(new_name)?;
        Ok(Self { scope: Scope::default(), ..self.clone() }.text_model())
    }

    /// The name that [`Self::rename_tensors`] has given to each stored one.
    pub fn new_names(&self) -> HashMap<String, String> {
        self.checkpoint.store.new_names.borrow().clone()
    }

    /// Whether the files hold `name`.
    pub fn has(&self, name: &str) -> bool {
        self.module().peek(name).is_some()
    }

    /// The shape of the tensor `name`, if the files hold it.
    pub fn shape_of(&self, name: &str) -> Option<Vec<i32>> {
        Some(self.module().peek(name)?.shape().to_vec())
    }

    /// The mean of the small tensor `name`, if the files hold it and its values are to be loaded.
    pub fn mean_of(&self, name: &str) -> Result<Option<f32>> {
        let Some(tensor) = self.module().peek(name).filter(|_| self.access == Access::Load) else {
            return Ok(None);
        };
        tensor.eval()?;
        Ok(Some(tensor.as_dtype(Dtype::Float32)?.mean(false)?.try_item_exact()?))
    }

    /// The first of `modules` that holds the tensor `witness`, or `modules[0]` if none does.
    pub fn find<'a>(&self, modules: &[&'a str], witness: &str) -> &'a str {
        modules.iter().find(|module| self.at(module).has(witness)).unwrap_or(&modules[0])
    }

    /// Whether any unused tensor has `part` in its name. Always true of a blueprint.
    pub fn mentions(&self, part: &str) -> bool {
        self.is_blueprint() || self.unused_tensors().iter().any(|name| name.contains(part))
    }

    /// Declares that `module` has no part in this model's predictions. It stays on the disk, and is
    /// neither counted nor reported as unused.
    pub fn ignore(&self, module: impl Display) {
        self.checkpoint.store.skip_module(&self.scope.full_name(&module.to_string()));
    }

    /// Takes the unquantised tensor `name`, which must have `shape`, in the type of activations.
    pub fn tensor(&self, name: &str, shape: &[i32]) -> Result<Array> {
        self.tensor_as(name, shape, self.dtype())
    }

    /// Like [`Self::tensor`], in `dtype`.
    pub fn tensor_as(&self, name: &str, shape: &[i32], dtype: Dtype) -> Result<Array> {
        let tensor = cast(&self.module().take(name, shape, &FLOATS)?, dtype)?;
        self.module().count(shape, byte_size(&tensor));
        self.evaluate([&tensor])?;
        Ok(tensor)
    }

    /// Takes a tensor that must hold each number below `count` once, as `u32`.
    pub(crate) fn permutation(&self, name: &str, count: i32) -> Result<Array> {
        let stored =
            self.module().take(name, &[count], &[Dtype::Int64, Dtype::Int32, Dtype::Uint32])?;
        let indices = cast(&stored, Dtype::Uint32)?;
        self.module().count(&[0], byte_size(&indices));
        self.evaluate([&indices])?;
        if self.access == Access::Load
            && !mlx_rs::ops::sort(&indices)?.eq_values(count_to(count))?
        {
            return Err(self.invalid(name, format!("does not hold each number below {count} once")));
        }
        Ok(indices)
    }

    /// Takes a small tensor of integers. `None` if its values are not to be loaded.
    pub fn integers(&self, name: &str, shape: &[i32]) -> Result<Option<Vec<i64>>> {
        let stored =
            self.module().take(name, shape, &[Dtype::Int64, Dtype::Int32, Dtype::Uint32])?;
        if self.access != Access::Load {
            return Ok(None);
        }
        let wide = cast(&stored, Dtype::Int64)?;
        self.evaluate([&wide])?;
        Ok(Some(wide.to_vec_exact()?))
    }

    /// Takes a large tensor that is never quantised, in the type of matrices. It stays lazy.
    pub(crate) fn lazy_floats(&self, name: &str, shape: &[i32]) -> Result<Array> {
        let floats = self.module().take_dense(name, shape)?;
        self.module().count(shape, byte_size(&floats));
        Ok(floats)
    }

    /// This module's small matrix in the type of activations, unpacked if it is quantised.
    pub fn table(&self, shape: &[i32]) -> Result<Array> {
        let table = self.matrix(shape)?.to_floats(self.dtype())?;
        self.evaluate([&table])?;
        Ok(table)
    }

    /// This module's `weight`, quantised if it has `scales`. It stays lazy, so that matrices can be
    /// joined without holding the whole model twice.
    pub(crate) fn matrix(&self, shape: &[i32]) -> Result<Matrix> {
        self.module().matrix(shape)
    }

    /// gpt-oss's stack of experts `name`, which is stored as `_blocks` and `_scales`. It stays lazy.
    pub(crate) fn mxfp4_blocks(&self, name: &str, shape: [i32; 3]) -> Result<Matrix> {
        self.module().mxfp4_blocks(name, shape)
    }

    /// Whether this module stores a matrix that differs from `matrix`. An equal copy is discarded.
    pub(crate) fn differs_from(&self, matrix: &Matrix) -> Result<bool> {
        self.module().differs_from(matrix)
    }

    /// The matrix of a linear layer that `take` takes from this checkpoint, with its place if it may stay
    /// on the disk.
    pub(crate) fn locate(&self, take: impl FnOnce() -> Result<Matrix>) -> Result<StoredMatrix> {
        if let Some(taps) = &self.taps {
            let first = self.checkpoint.store.queue_len();
            let lazy = take()?;
            let tensors = taps.defer(self.checkpoint.store.unqueue_from(first));
            return Ok(StoredMatrix { lazy, place: None, tensors });
        }
        let stays = match &self.role {
            Role::Other => return Ok(take()?.into()),
            Role::Tower => self.streamer.streaming.tower,
            Role::Experts(cache) => cache.is_some(),
        };
        self.locate_if(take, |_| stays)
    }

    /// A model that is only measured gets an empty place, so that the matrix is counted as streamable.
    fn locate_if(
        &self,
        take: impl FnOnce() -> Result<Matrix>,
        stays: impl FnOnce(&Matrix) -> bool,
    ) -> Result<StoredMatrix> {
        let store = &self.checkpoint.store;
        let first = store.queue_len();
        let lazy = take()?;
        let place = match self.access {
            _ if lazy.packing.is_some() && !self.checkpoint.can_stream() => None,
            Access::Load if stays(&lazy) => {
                let tensors = store.leave_on_disk(first..first + lazy.planes().count());
                Some(Place::new(&lazy, tensors)?)
            }
            Access::Load | Access::Skip => None,
            Access::Verify | Access::Blueprint => Some(Place::default()),
        };
        Ok(StoredMatrix { lazy, place, tensors: Vec::new() })
    }

    /// Loads `matrix` into the form that the kernels multiply, unless it stays on the disk.
    pub(crate) fn arrange(&self, matrix: impl Into<StoredMatrix>) -> Result<Rc<dyn Projection>> {
        let StoredMatrix { lazy, place, tensors } = matrix.into();
        if let Some(taps) = self.taps.as_ref().filter(|_| !tensors.is_empty()) {
            let tapped = |matrix: Matrix| {
                Ok(taps.install(tensors, matrix.clone(), self.kernels.arrange(matrix)?))
            };
            return self.load_with(lazy, tapped);
        }
        let Some(place) = place else {
            return self.load_with(lazy, |matrix| self.kernels.arrange(matrix));
        };
        let mut streamable = self.checkpoint.tally.streamable.borrow_mut();
        let Streamable { tower_bytes, mixtures, .. } = &mut *streamable;
        let total = match (&self.role, mixtures.last_mut()) {
            (Role::Experts(_), Some(mixture)) => &mut mixture.bytes,
            _ => tower_bytes,
        };
        *total = total.saturating_add(plane_bytes(&lazy));
        self.load_with(lazy, |matrix| match &self.role {
            Role::Experts(Some(cache)) => cache.add_stack(place, &matrix),
            _ => Ok(Rc::new(OnDisk::new(place, &matrix, self.kernels))),
        })
    }

    /// Loads `matrix` in its stored form, for an embedding whose rows are only looked up.
    pub(crate) fn keep_as_stored(&self, matrix: Matrix) -> Result<Rc<dyn Projection>> {
        self.load_with(matrix, |matrix| Ok(Rc::new(matrix)))
    }

    /// Takes a part of a table that is only ever read by row, and has so many `rows` in all.
    pub(super) fn table_part(&self, shape: [i32; 2], rows: i32) -> Result<StoredMatrix> {
        let bytes_of_table = |part: &Matrix| plane_bytes(part) / shape[0] as u64 * rows as u64;
        self.locate_if(
            || self.matrix(&shape),
            |part| self.streamer.streaming.has_table_of(bytes_of_table(part)),
        )
    }

    /// Leaves such a `table` at its `place` on the disk.
    pub(super) fn leave_table(&self, table: Matrix, place: Place) -> Result<Rc<dyn Projection>> {
        self.checkpoint.tally.streamable.borrow_mut().tables.push(plane_bytes(&table));
        self.load_with(table, |table| Ok(Rc::new(OnDisk::new(place, &table, &MlxKernels::DEFAULT))))
    }

    /// `load` gets `matrix` without its row scales and its rotation, which are then put around it.
    fn load_with(
        &self,
        mut matrix: Matrix,
        load: impl FnOnce(Matrix) -> Result<Rc<dyn Projection>>,
    ) -> Result<Rc<dyn Projection>> {
        let row_scales = matrix.packing.as_mut().and_then(|packing| packing.row_scales.take());
        let hadamard = matrix.packing.as_mut().and_then(|packing| packing.hadamard.take());
        let mut projection = match self.access {
            Access::Load => load(matrix)?,
            _ => Rc::new(matrix),
        };
        if let Some(scales) = row_scales {
            projection = Rc::new(RowScaled { inner: projection, scales });
        }
        if let Some(hadamard) = hadamard {
            projection = Rc::new(Rotated { inner: projection, hadamard, kernels: self.kernels });
        }
        self.evaluate(projection.arrays())?;
        Ok(projection)
    }

    /// Loads every tensor taken so far from the disk, and only then computes `arrays` from them.
    pub fn evaluate<'a>(&self, arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
        if self.access == Access::Load {
            self.checkpoint.store.load_queued()?;
            mlx_rs::transforms::eval(arrays)?;
        }
        Ok(())
    }

    /// An error about the tensor `name` of this module.
    pub(crate) fn invalid(&self, name: &str, complaint: impl Display) -> Error {
        self.module().invalid(name, complaint)
    }

    fn module(&self) -> StoredModule<'_> {
        let Self { access, kernels, dtype, matrix_dtype, usually_dense, .. } = *self;
        StoredModule {
            checkpoint: &self.checkpoint,
            scope: &self.scope,
            access,
            kernels,
            dtype,
            matrix_dtype,
            usually_dense,
        }
    }
}

/// What a model took from the checkpoint, and what it left.
impl Weights {
    /// How many parameters have been taken. A packed word counts for each weight in it.
    pub fn parameters(&self) -> u64 {
        self.checkpoint.tally.parameters()
    }

    /// The memory that the weights taken so far occupy.
    pub fn bytes(&self) -> u64 {
        self.checkpoint.tally.bytes()
    }

    /// The part of [`Self::bytes`] that could stay on the disk. Of weights that load, it is the part that does.
    pub fn streamable(&self) -> Streamable {
        self.checkpoint.tally.streamable.borrow().clone()
    }

    /// The tensors that a model has asked of a [blueprint](Self::blueprint), as lazy zeros. A checkpoint with
    /// these names, shapes and types loads.
    pub fn placeholders(&self) -> Vec<(String, Array)> {
        self.checkpoint.store.placeholders.borrow().clone()
    }

    /// The names of the tensors that no layer has taken or [skipped](Self::skipped), in order.
    pub fn unused_tensors(&self) -> Vec<String> {
        self.checkpoint.store.unused()
    }

    /// The unused tensors that the model may have been trained to compute with.
    pub fn unused_within_model(&self) -> Vec<String> {
        self.checkpoint.store.unused_of_kind(Unused::Within)
    }

    /// The unused tensors that lie outside the model, and are of no known kind.
    pub fn unused_beside_model(&self) -> Vec<String> {
        self.checkpoint.store.unused_of_kind(Unused::Beside)
    }

    /// The checkpoint's quantisation formats in words, or `None` if it is not quantised.
    pub fn describe_quantization(&self) -> Option<String> {
        self.checkpoint.quantization.describe()
    }

    /// Whether a conversion can read the weights, even if they cannot be loaded.
    pub fn is_convertible(&self) -> bool {
        self.checkpoint.quantization.is_convertible()
    }

    /// The biases that AutoGPTQ has given to layers that have none. They are zero, and no layer took them.
    pub fn needless_biases(&self) -> Vec<String> {
        self.checkpoint.store.needless_biases()
    }

    /// Fails if the weights are in a format that MLX cannot compute with.
    pub fn check_loadable(&self) -> Result<()> {
        self.checkpoint.quantization.check_loadable()
    }
}
