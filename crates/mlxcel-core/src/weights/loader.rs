//! Hands a checkpoint's tensors to layers, in the types that their kernels want.

use std::fmt::Display;
use std::path::Path;
use std::rc::Rc;

use mlx_rs::{Array, Dtype};

use super::files::FLOATS;
use super::quantization::Quantization;
use super::scope::Scope;
use super::stacks::from_mxfp4_blocks;
use super::store::Store;
use super::tally::{Tally, byte_size, element_count};
use crate::adapter::{Adapters, Origin, Site};
use crate::format::{Format, Mode, Packing};
use crate::kernels::{Kernels, MlxKernels, Projection, RowScaled};
use crate::matrix::{Matrix, row_scales};
use crate::ops::{cast, count_to};
use crate::{Config, Error, KernelChoice, PipelineStage, Precision, Result};

/// The tensors of a checkpoint. Loading a model takes them out, so one `Weights` makes one model.
#[derive(Clone)]
pub struct Weights {
    checkpoint: Rc<Checkpoint>,
    scope: Scope,
    access: Access,
    target: Target,
    hints: Hints,
    /// Where products are entered, if adapters may change them.
    adapters: Option<Adapters>,
    stage: PipelineStage,
}

/// What every view of a checkpoint shares.
struct Checkpoint {
    store: Store,
    tally: Tally,
    quantization: Quantization,
    stored_dtype: Dtype,
}

impl Checkpoint {
    fn new(store: Store, quantization: Quantization) -> Self {
        Self { stored_dtype: store.main_dtype(), store, tally: Tally::default(), quantization }
    }
}

/// What taking a tensor does.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Access {
    /// Checks it and reads it.
    Read,
    /// Checks it and leaves it on the disk.
    Verify,
    /// Makes a placeholder, since there are no files.
    Blueprint,
    /// Makes a placeholder that takes no memory, for a module that will never run.
    Skip,
}

/// How the layers will compute.
#[derive(Clone, Copy)]
struct Target {
    kernels: &'static dyn Kernels,
    dtype: Dtype,
    cache_bits: Option<i32>,
    wants_prediction_layers: bool,
}

/// What a family knows of its tensors, and a config does not say.
#[derive(Clone, Copy, Default)]
struct Hints {
    channels_last: bool,
    /// A placeholder is then not quantised.
    usually_dense: bool,
}

impl Weights {
    /// Opens the safetensors files in `folder`, which `config` describes.
    pub fn open(
        folder: impl AsRef<Path>,
        config: &Config,
        precision: Precision,
        kernels: KernelChoice,
    ) -> Result<Self> {
        let quantization = Quantization::read(config)?;
        quantization.check_loadable()?;
        let checkpoint = Checkpoint::new(Store::open(folder.as_ref())?, quantization);
        Ok(Self::new(checkpoint, Access::Read, precision, kernels))
    }

    /// The type of activations.
    pub fn dtype(&self) -> Dtype {
        self.target.dtype
    }

    /// A view of the tensors under `name`.
    pub fn at(&self, name: impl Display) -> Self {
        Self { scope: self.scope.at(name), ..self.clone() }
    }

    /// Whether the files hold `name`.
    pub fn has(&self, name: &str) -> bool {
        self.peek(name).is_some()
    }

    /// Takes the unquantised tensor `name`, which must have `shape`, in the type of activations.
    pub fn tensor(&self, name: &str, shape: &[i32]) -> Result<Array> {
        self.tensor_as(name, shape, self.dtype())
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
            checkpoint: Rc::new(checkpoint),
            scope: Scope::default(),
            access,
            target: Target { kernels, dtype, cache_bits: None, wants_prediction_layers: false },
            hints: Hints::default(),
            adapters: None,
            stage: PipelineStage::WHOLE,
        }
    }
}

/// Measuring.
#[doc(hidden)]
impl Weights {
    /// Weights that have every tensor asked for, as a placeholder that is never computed. Loading a
    /// model from them measures it without its files.
    pub fn blueprint(config: &Config, precision: Precision, kernels: KernelChoice) -> Result<Self> {
        let named = config.clone().with_alias("dtype", "torch_dtype");
        let stored_dtype = match named.raw("dtype").and_then(|name| name.as_str()) {
            Some("float32") => Dtype::Float32,
            Some("float16") => Dtype::Float16,
            _ => Dtype::Bfloat16,
        };
        let checkpoint = Checkpoint {
            store: Store::default(),
            tally: Tally::default(),
            quantization: Quantization::read(config)?,
            stored_dtype,
        };
        Ok(Self::new(checkpoint, Access::Blueprint, precision, kernels))
    }

    /// The files in `folder` as a conversion sees them, which is with FP8 widened. A model that is
    /// loaded from them checks each tensor's shape and reads none.
    pub fn to_verify(
        folder: &Path,
        config: &Config,
        precision: Precision,
        kernels: KernelChoice,
    ) -> Result<Self> {
        let quantization = Quantization::read(config)?;
        let store = Store::open(folder)?;
        match quantization {
            Quantization::Fp8(fp8) => store.widen(fp8)?,
            _ => quantization.check_loadable()?,
        }
        Ok(Self::new(Checkpoint::new(store, quantization), Access::Verify, precision, kernels))
    }

    /// How many weights have been taken, counting packed ones singly.
    pub fn parameters(&self) -> u64 {
        self.checkpoint.tally.parameters()
    }

    /// The memory that the weights taken so far occupy.
    pub fn bytes(&self) -> u64 {
        self.checkpoint.tally.bytes()
    }

    /// The names of the tensors that no layer has taken or [skipped](Self::skipped), in order.
    pub fn unused_tensors(&self) -> Vec<String> {
        self.checkpoint.store.unused()
    }

    /// Declares that `module` has no part in this model's predictions. It stays on the disk, and is
    /// neither counted nor reported as unused.
    pub fn ignore(&self, module: impl Display) {
        self.checkpoint.store.skip_module(&self.scope.full_name(&module.to_string()));
    }

    /// Whether any tensor that is left has `part` in its name. A blueprint has them all.
    pub fn mentions(&self, part: &str) -> bool {
        self.is_blueprint() || self.unused_tensors().iter().any(|name| name.contains(part))
    }

    pub fn describe_quantization(&self) -> Option<String> {
        self.checkpoint.quantization.describe()
    }

    pub fn is_fp8(&self) -> bool {
        matches!(self.checkpoint.quantization, Quantization::Fp8(_))
    }

    pub fn check_loadable(&self) -> Result<()> {
        self.checkpoint.quantization.check_loadable()
    }
}

/// Views, whose settings hold for the views under them.
#[doc(hidden)]
impl Weights {
    /// A view in which a name that starts with the first of a pair starts with the second instead.
    pub fn renamed(&self, names: &[(&'static str, &str)]) -> Self {
        Self { scope: self.scope.renamed(names), ..self.clone() }
    }

    /// A view whose attention layers quantise their caches.
    pub fn with_cache_bits(&self, cache_bits: Option<i32>) -> Self {
        Self { target: Target { cache_bits, ..self.target }, ..self.clone() }
    }

    /// A view from which a family that has prediction layers loads them, or does not.
    pub fn with_prediction_layers(&self, wants_prediction_layers: bool) -> Self {
        Self { target: Target { wants_prediction_layers, ..self.target }, ..self.clone() }
    }

    /// A view whose products `adapters` can change.
    pub fn with_adapters(&self, adapters: &Adapters) -> Self {
        Self { adapters: Some(adapters.clone()), ..self.clone() }
    }

    /// A view from which a decoder loads only what `stage` runs.
    pub fn for_stage(&self, stage: PipelineStage) -> Self {
        Self { stage, ..self.clone() }
    }

    pub(crate) fn stage(&self) -> &PipelineStage {
        &self.stage
    }

    /// A view of modules that only the first host runs.
    pub(crate) fn on_first_host(&self) -> Self {
        if self.stage.is_first() { self.clone() } else { self.skipped() }
    }

    /// The module's name in the checkpoint.
    pub(crate) fn path(&self) -> &str {
        self.scope.path()
    }

    /// Lets adapters change a product, if this view does.
    pub(crate) fn site(
        &self,
        origin: Origin,
        weight: Option<&Rc<dyn Projection>>,
        bias: Option<&Array>,
    ) -> Option<Rc<Site>> {
        let adapters = self.adapters.as_ref().filter(|_| self.access != Access::Skip)?;
        Some(adapters.enter(origin, weight.cloned(), bias.cloned(), self.kernels(), self.dtype()))
    }

    pub fn wants_prediction_layers(&self) -> bool {
        self.target.wants_prediction_layers
    }

    /// A view whose convolutions are known to be in MLX's layout, for where shapes cannot tell.
    pub fn with_channels_last(&self, channels_last: bool) -> Self {
        Self { hints: Hints { channels_last, ..self.hints }, ..self.clone() }
    }

    /// A view of modules that converters leave unquantised, which a config does not say.
    pub fn usually_dense(&self) -> Self {
        Self { hints: Hints { usually_dense: true, ..self.hints }, ..self.clone() }
    }

    /// A view of modules that will never run. They count as parameters, and take no memory.
    pub fn skipped(&self) -> Self {
        Self { access: Access::Skip, ..self.clone() }
    }

    pub(crate) fn kernels(&self) -> &'static dyn Kernels {
        self.target.kernels
    }

    pub(crate) fn cache_bits(&self) -> Option<i32> {
        self.target.cache_bits
    }

    pub(crate) fn has_channels_last(&self) -> bool {
        self.hints.channels_last
    }

    /// Whether tensors are placeholders.
    pub(crate) fn is_blueprint(&self) -> bool {
        matches!(self.access, Access::Blueprint | Access::Skip)
    }
}

/// Finding tensors and taking them.
#[doc(hidden)]
impl Weights {
    /// The first of `modules` that holds the tensor `witness`; if none does, the first of all.
    pub fn find<'a>(&self, modules: &[&'a str], witness: &str) -> &'a str {
        modules.iter().find(|module| self.at(module).has(witness)).unwrap_or(&modules[0])
    }

    pub fn shape_of(&self, name: &str) -> Option<Vec<i32>> {
        Some(self.peek(name)?.shape().to_vec())
    }

    pub fn tensor_as(&self, name: &str, shape: &[i32], dtype: Dtype) -> Result<Array> {
        let tensor = cast(&self.take(name, shape, &FLOATS)?, dtype)?;
        self.count(shape, byte_size(&tensor));
        self.read([&tensor])?;
        Ok(tensor)
    }

    /// The numbers below `count` in some order, as `u32`.
    pub(crate) fn permutation(&self, name: &str, count: i32) -> Result<Array> {
        let stored = self.take(name, &[count], &[Dtype::Int64, Dtype::Int32, Dtype::Uint32])?;
        let indices = cast(&stored, Dtype::Uint32)?;
        self.count(&[0], byte_size(&indices));
        self.read([&indices])?;
        if self.access == Access::Read
            && !mlx_rs::ops::sort(&indices)?.eq_values(count_to(count))?
        {
            return Err(self.invalid(name, format!("does not hold each number below {count} once")));
        }
        Ok(indices)
    }

    /// This module's small matrix in the type of activations, unpacked if it is quantised.
    pub fn table(&self, shape: &[i32]) -> Result<Array> {
        let table = self.matrix(shape)?.to_floats(self.dtype())?;
        self.read([&table])?;
        Ok(table)
    }

    /// A large tensor that is never quantised, in the type that matrices are kept in.
    pub(crate) fn unread_floats(&self, name: &str, shape: &[i32]) -> Result<Array> {
        let floats = self.take_floats(name, shape)?;
        self.count(shape, byte_size(&floats));
        Ok(floats)
    }

    /// The stack `name`, which is stored as `_blocks` and `_scales`. It is not read yet.
    pub(crate) fn mxfp4_blocks(&self, name: &str, shape: [i32; 3]) -> Result<Matrix> {
        let [count, outputs, inputs] = shape;
        let blocks_name = format!("{name}_blocks");
        let Some([_, groups]) = Format::MXFP4.widths(inputs) else {
            return Err(self.invalid(&blocks_name, format!("cannot hold rows of {inputs} weights")));
        };
        let blocks = self.take(&blocks_name, &[count, outputs, groups, 16], &[Dtype::Uint8])?;
        let scales =
            self.take(&format!("{name}_scales"), &[count, outputs, groups], &[Dtype::Uint8])?;
        self.count(&shape, byte_size(&blocks) + byte_size(&scales));
        from_mxfp4_blocks(&blocks, scales)
    }

    /// This module's `weight`, quantised if it has `scales`. It is not read yet, so that matrices
    /// can be joined without holding the whole model twice.
    pub(crate) fn matrix(&self, shape: &[i32]) -> Result<Matrix> {
        let (leading, inputs) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
        let matrix = match self.format(inputs)? {
            None => Matrix::dense(self.take_floats("weight", shape)?),
            Some((format, widths)) => {
                let [packed, grouped] = widths.map(|width| [leading, &[width]].concat());
                self.take_packed(format, &packed, &grouped)?
            }
        };
        let bytes = match self.checkpoint.quantization {
            Quantization::Fp8(_) => element_count(shape),
            Quantization::Foreign { bits, .. } => {
                element_count(shape).saturating_mul(bits as u64) / 8
            }
            _ => matrix.arrays().map(byte_size).fold(0, u64::saturating_add),
        };
        self.count(shape, bytes);
        Ok(matrix)
    }

    /// Reads every tensor taken so far from the disk, and only then computes `arrays` from them.
    pub(crate) fn read<'a>(&self, arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
        if self.access == Access::Read {
            self.checkpoint.store.read_queued()?;
            mlx_rs::transforms::eval(arrays)?;
        }
        Ok(())
    }

    /// Reads `matrix` into the form that the kernels multiply.
    pub(crate) fn arrange(&self, matrix: Matrix) -> Result<Rc<dyn Projection>> {
        self.read_for(self.kernels(), matrix)
    }

    /// Reads a `matrix` of which only rows are looked up.
    pub(crate) fn keep_as_stored(&self, matrix: Matrix) -> Result<Rc<dyn Projection>> {
        self.read_for(&MlxKernels, matrix)
    }

    fn read_for(&self, kernels: &dyn Kernels, mut matrix: Matrix) -> Result<Rc<dyn Projection>> {
        let row_scales = matrix.packing.as_mut().and_then(|packing| packing.row_scales.take());
        let mut projection = match self.access {
            Access::Read => kernels.arrange(matrix)?,
            _ => Rc::new(matrix),
        };
        if let Some(scales) = row_scales {
            projection = Rc::new(RowScaled { inner: projection, scales });
        }
        self.read(projection.arrays())?;
        Ok(projection)
    }

    /// Whether this module stores a matrix, and another than `matrix`. A mere copy is let go.
    pub(crate) fn differs_from(&self, matrix: &Matrix) -> Result<bool> {
        let store = &self.checkpoint.store;
        let stored: Vec<Array> =
            ["weight", "scales", "biases"].iter().filter_map(|name| self.peek(name)).collect();
        if stored.is_empty() {
            return Ok(false);
        }
        if !stored.iter().map(Array::shape).eq(matrix.arrays().map(Array::shape)) {
            return Ok(true);
        }
        if self.access == Access::Read {
            for (own, other) in stored.iter().zip(matrix.arrays()) {
                store.queue(own.clone());
                store.read_queued()?;
                if !cast(own, other.dtype())?.eq_values(other)? {
                    return Ok(true);
                }
            }
        }
        for name in ["weight", "scales", "biases"] {
            store.discard(&self.scope.full_name(name));
        }
        Ok(false)
    }

    pub(crate) fn invalid(&self, name: &str, complaint: impl Display) -> Error {
        self.checkpoint.store.invalid(&self.scope.full_name(name), complaint)
    }

    fn peek(&self, name: &str) -> Option<Array> {
        if self.is_blueprint() {
            return None;
        }
        self.checkpoint.store.peek(&self.scope.full_name(name))
    }

    /// This module's format, with the widths of its values and scales.
    fn format(&self, inputs: i32) -> Result<Option<(Format, [i32; 2])>> {
        let quantization = &self.checkpoint.quantization;
        let declared = quantization.of(self.scope.path());
        if self.is_blueprint() {
            let format = declared.filter(|_| !self.hints.usually_dense);
            return Ok(format.and_then(|format| Some((format, format.widths(inputs)?))));
        }
        let Some(scales) = self.peek("scales") else {
            return Ok(None);
        };
        let values = self.peek("weight").ok_or_else(|| self.invalid("weight", "is missing"))?;

        // The shapes decide, whatever the config says of this module.
        let widths = [&values, &scales].map(|tensor| tensor.shape().last().copied().unwrap_or(0));
        for format in quantization.candidates(self.scope.path()) {
            if format.widths(inputs) == Some(widths)
                && (format.mode == Mode::Affine) == scales.dtype().is_float()
            {
                return Ok(Some((format, widths)));
            }
        }
        let declared = declared.map_or("no quantization".into(), |format| format.to_string());
        let stored = format!("shape {:?} and scales {:?}", values.shape(), scales.shape());
        let complaint =
            format!("has {stored}, but the config gives it {inputs} inputs and {declared}");
        Err(self.invalid("weight", complaint))
    }

    fn take_packed(&self, format: Format, packed: &[i32], grouped: &[i32]) -> Result<Matrix> {
        let values = self.take("weight", packed, &[Dtype::Uint32])?;
        let packing = match format.mode {
            Mode::Affine => Packing {
                scales: self.take_floats("scales", grouped)?,
                biases: Some(self.take_floats("biases", grouped)?),
                row_scales: None,
                format,
            },
            _ => Packing {
                scales: self.take("scales", grouped, &[Dtype::Uint8])?,
                biases: None,
                row_scales: self.take_row_scales(format, &values)?,
                format,
            },
        };
        Ok(Matrix { values, packing: Some(packing) })
    }

    fn take_row_scales(&self, format: Format, values: &Array) -> Result<Option<Array>> {
        if format.mode != Mode::Nvfp4 || !self.has("global_scale") {
            return Ok(None);
        }
        let matrices = &values.shape()[..values.ndim() - 2];
        row_scales(&self.take("global_scale", matrices, &FLOATS)?, values).map(Some)
    }

    fn take_floats(&self, name: &str, shape: &[i32]) -> Result<Array> {
        let stored = self.take(name, shape, &FLOATS)?;
        cast(&stored, self.kernels().weight_dtype(stored.dtype(), self.dtype()))
    }

    fn take(&self, name: &str, shape: &[i32], allowed: &[Dtype]) -> Result<Array> {
        let Checkpoint { store, stored_dtype, .. } = self.checkpoint.as_ref();
        let name = self.scope.full_name(name);
        let placeholder = || {
            let dtype = if allowed.contains(stored_dtype) { *stored_dtype } else { allowed[0] };
            Ok(mlx_rs::ops::zeros_dtype(shape, dtype)?)
        };
        match self.access {
            Access::Read => {
                let tensor = store.take(&name, shape, allowed)?;
                store.queue(tensor.clone());
                Ok(tensor)
            }
            Access::Verify => store.take(&name, shape, allowed),
            Access::Blueprint => placeholder(),
            Access::Skip => {
                store.skip(&name);
                placeholder()
            }
        }
    }

    fn count(&self, shape: &[i32], bytes: u64) {
        self.checkpoint.tally.add(shape, if self.access == Access::Skip { 0 } else { bytes });
    }
}
