//! The loader that hands a checkpoint's tensors to layers, checking each shape.

mod convert;
mod files;
mod matrix;
mod quantization;
mod writer;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::rc::Rc;

pub use convert::Conversion;
pub use files::{foreign_weights_hint, shard_names};
pub(crate) use matrix::{Matrix, Packing};
use mlx_rs::{Array, Dtype};
use quantization::Quantization;
pub(crate) use quantization::{Format, Mode};

use crate::kernels::Kernels;
use crate::ops::cast;
use crate::{Config, Error, KernelChoice, Precision, Result};

/// The tensors of a checkpoint. Loading a model takes them out, so one `Weights` makes one model.
#[derive(Clone)]
pub struct Weights {
    store: Rc<Store>,
    /// The module that this view is scoped to.
    path: String,
    /// What this checkpoint calls the modules that layers ask for.
    names: Rc<[(&'static str, String)]>,
    view: View,
}

/// Settings that a view hands down to the views under it.
#[derive(Clone, Copy, Default)]
struct View {
    cache_bits: Option<i32>,
    channels_last: bool,
    /// A blueprint then assumes that nothing is quantised.
    usually_dense: bool,
    /// Tensors are then checked, and left on the disk.
    unread: bool,
    /// Tensors are then counted, and not read.
    skipped: bool,
}

struct Store {
    /// `None` in a blueprint.
    files: Option<Files>,
    quantization: Quantization,
    kernels: &'static dyn Kernels,
    stored_dtype: Dtype,
    dtype: Dtype,
    parameters: Cell<u64>,
    bytes: Cell<u64>,
}

struct Files {
    folder: PathBuf,
    tensors: RefCell<HashMap<String, Array>>,
}

impl Weights {
    /// Opens the safetensors files in `folder`, which `config` describes.
    pub fn open(
        folder: impl AsRef<Path>,
        config: &Config,
        precision: Precision,
        kernels: KernelChoice,
    ) -> Result<Self> {
        let (folder, quantization) = (folder.as_ref(), Quantization::read(config)?);
        quantization.check_loadable()?;
        let tensors = files::open(folder)?;
        // By size, since checkpoints keep a few small tensors in f32.
        let values_in = |dtype: &Dtype| {
            tensors
                .values()
                .filter(|tensor| tensor.dtype() == *dtype)
                .map(Array::size)
                .sum::<usize>()
        };
        let stored_dtype = FLOATS.into_iter().max_by_key(values_in).unwrap_or(Dtype::Float32);
        let files = Files { folder: folder.to_owned(), tensors: RefCell::new(tensors) };
        Ok(Self::new(Some(files), quantization, stored_dtype, precision, kernels))
    }

    /// The type of activations.
    pub fn dtype(&self) -> Dtype {
        self.store.dtype
    }

    /// A view of the tensors under `name`.
    pub fn at(&self, name: impl Display) -> Self {
        Self { path: self.name_of(name), ..self.clone() }
    }

    /// Whether the files hold `name`.
    pub fn has(&self, name: &str) -> bool {
        self.shape_of(name).is_some()
    }

    /// Takes the unquantised tensor `name`, which must have `shape`, in the type of activations.
    pub fn tensor(&self, name: &str, shape: &[i32]) -> Result<Array> {
        self.tensor_as(name, shape, self.dtype())
    }

    fn new(
        files: Option<Files>,
        quantization: Quantization,
        stored_dtype: Dtype,
        precision: Precision,
        kernels: KernelChoice,
    ) -> Self {
        let kernels = kernels.kernels_for(precision);
        let dtype = precision.dtype(kernels, stored_dtype);
        let store = Store {
            files,
            quantization,
            kernels,
            stored_dtype,
            dtype,
            parameters: Cell::new(0),
            bytes: Cell::new(0),
        };
        Self {
            store: Rc::new(store),
            path: String::new(),
            names: Rc::default(),
            view: View::default(),
        }
    }
}

const FLOATS: [Dtype; 3] = [Dtype::Float32, Dtype::Float16, Dtype::Bfloat16];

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
        Ok(Self::new(None, Quantization::read(config)?, stored_dtype, precision, kernels))
    }

    /// How many weights have been taken, counting packed ones singly.
    pub fn parameters(&self) -> u64 {
        self.store.parameters.get()
    }

    /// The memory that the weights taken so far occupy.
    pub fn bytes(&self) -> u64 {
        self.store.bytes.get()
    }

    pub fn describe_quantization(&self) -> Option<String> {
        self.store.quantization.describe()
    }

    pub fn check_loadable(&self) -> Result<()> {
        self.store.quantization.check_loadable()
    }

    /// The first of `modules` that holds the tensor `witness`; if none does, the first of all.
    pub fn find<'a>(&self, modules: &[&'a str], witness: &str) -> &'a str {
        modules.iter().find(|module| self.at(module).has(witness)).unwrap_or(&modules[0])
    }

    /// A view in which a name that starts with the first of a pair starts with the second instead.
    pub fn renamed(&self, names: &[(&'static str, &str)]) -> Self {
        Self {
            names: names.iter().map(|&(usual, own)| (usual, own.into())).collect(),
            ..self.clone()
        }
    }

    /// A view whose attention layers quantise their caches.
    pub fn with_cache_bits(&self, cache_bits: Option<i32>) -> Self {
        self.with(View { cache_bits, ..self.view })
    }

    /// A view whose convolutions are known to be in MLX's layout, for where shapes cannot tell.
    pub fn with_channels_last(&self, channels_last: bool) -> Self {
        self.with(View { channels_last, ..self.view })
    }

    /// A view of modules that converters leave unquantised, which a config does not say.
    pub fn usually_dense(&self) -> Self {
        self.with(View { usually_dense: true, ..self.view })
    }

    /// A view of modules that will never run. They count as parameters, and take no memory.
    pub fn skipped(&self) -> Self {
        self.with(View { skipped: true, ..self.view })
    }

    /// A view that checks each tensor's shape and reads none.
    pub fn unread(&self) -> Self {
        self.with(View { unread: true, ..self.view })
    }

    fn with(&self, view: View) -> Self {
        Self { view, ..self.clone() }
    }

    fn files(&self) -> Option<&Files> {
        self.store.files.as_ref().filter(|_| !self.view.skipped)
    }

    pub(crate) fn cache_bits(&self) -> Option<i32> {
        self.view.cache_bits
    }

    pub(crate) fn has_channels_last(&self) -> bool {
        self.view.channels_last
    }

    /// A large tensor that is never quantised, in the type that matrices are kept in.
    pub(crate) fn unread_floats(&self, name: &str, shape: &[i32]) -> Result<Array> {
        let floats = self.take_floats(name, shape)?;
        self.count(shape, byte_size(&floats));
        Ok(floats)
    }

    fn take_floats(&self, name: &str, shape: &[i32]) -> Result<Array> {
        let stored = self.take(name, shape, &FLOATS, self.store.stored_dtype)?;
        cast(&stored, self.kernels().weight_dtype(stored.dtype(), self.dtype()))
    }

    pub fn tensor_as(&self, name: &str, shape: &[i32], dtype: Dtype) -> Result<Array> {
        let tensor = cast(&self.take(name, shape, &FLOATS, self.store.stored_dtype)?, dtype)?;
        self.count(shape, byte_size(&tensor));
        self.read([&tensor])?;
        Ok(tensor)
    }

    /// This module's small matrix in the type of activations, unpacked if it is quantised.
    pub fn table(&self, shape: &[i32]) -> Result<Array> {
        let table = self.matrix(shape)?.to_floats(self.dtype())?;
        self.read([&table])?;
        Ok(table)
    }

    pub(crate) fn is_blueprint(&self) -> bool {
        self.files().is_none()
    }

    pub(crate) fn kernels(&self) -> &'static dyn Kernels {
        self.store.kernels
    }

    pub fn shape_of(&self, name: &str) -> Option<Vec<i32>> {
        Some(self.files()?.tensors.borrow().get(&self.name_of(name))?.shape().to_vec())
    }

    /// This module's `weight`, quantised if it has `scales`. It is not read yet, so that matrices
    /// can be joined without holding the whole model twice.
    pub(crate) fn matrix(&self, shape: &[i32]) -> Result<Matrix> {
        let (leading, inputs) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
        let floats = |name: &str, shape: &[i32]| self.take_floats(name, shape);
        let matrix = match self.format(inputs)? {
            None => Matrix::dense(floats("weight", shape)?),
            Some((format, widths)) => {
                let [packed, grouped] = widths.map(|width| [leading, &[width]].concat());
                let values = self.take("weight", &packed, &[Dtype::Uint32], Dtype::Uint32)?;
                let (scales, biases) = match format.mode {
                    Mode::Affine => {
                        (floats("scales", &grouped)?, Some(floats("biases", &grouped)?))
                    }
                    _ => (self.take("scales", &grouped, &[Dtype::Uint8], Dtype::Uint8)?, None),
                };
                Matrix { values, packing: Some(Packing { scales, biases, format }) }
            }
        };
        self.count(
            shape,
            match self.store.quantization {
                Quantization::Foreign { bits, .. } => {
                    element_count(shape).saturating_mul(bits as u64) / 8
                }
                _ => matrix.arrays().map(byte_size).fold(0, u64::saturating_add),
            },
        );
        Ok(matrix)
    }

    /// Reads `arrays` from the disk now.
    pub(crate) fn read<'a>(&self, arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
        if !self.is_blueprint() && !self.view.unread {
            mlx_rs::transforms::eval(arrays)?;
        }
        Ok(())
    }

    pub(crate) fn invalid(&self, name: &str, complaint: impl Display) -> Error {
        let folder = self.store.files.as_ref().map_or(Path::new(""), |files| &files.folder);
        Error::model(format!("{}: tensor {} {complaint}", folder.display(), self.name_of(name)))
    }

    fn name_of(&self, name: impl Display) -> String {
        let name = name.to_string();
        let own = self.names.iter().find_map(|(usual, own)| {
            let rest =
                name.strip_prefix(usual).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
            Some(format!("{own}{rest}"))
        });
        let name = own.unwrap_or(name);
        if self.path.is_empty() { name } else { format!("{}.{name}", self.path) }
    }

    /// This module's format, with the widths of its values and scales. In files the tensors' shapes
    /// pick it from those that the config mentions, whatever name the config gives the module.
    fn format(&self, inputs: i32) -> Result<Option<(Format, [i32; 2])>> {
        let with_widths = |format: Format| Some((format, format.widths(inputs)?));
        let declared = self.store.quantization.of(&self.path);
        let Some(files) = self.files() else {
            return Ok(declared.filter(|_| !self.view.usually_dense).and_then(with_widths));
        };
        let tensors = files.tensors.borrow();
        let Some(scales) = tensors.get(&self.name_of("scales")) else {
            return Ok(None);
        };
        let values = tensors
            .get(&self.name_of("weight"))
            .ok_or_else(|| self.invalid("weight", "is missing"))?;
        let stored = [values, scales].map(|tensor| tensor.shape().last().copied().unwrap_or(0));
        let fits = |(format, widths): &(Format, [i32; 2])| {
            *widths == stored && (format.mode == Mode::Affine) == scales.dtype().is_float()
        };
        let found =
            self.store.quantization.formats().into_iter().filter_map(with_widths).find(fits);
        found.map(Some).ok_or_else(|| {
            let declared = declared.map_or("no quantization".into(), |format| format.to_string());
            let (values, scales) = (values.shape(), scales.shape());
            let stored = format!("shape {values:?} and scales {scales:?}");
            self.invalid(
                "weight",
                format!("has {stored}, but the config gives it {inputs} inputs and {declared}"),
            )
        })
    }

    fn take(
        &self,
        name: &str,
        shape: &[i32],
        allowed: &[Dtype],
        placeholder: Dtype,
    ) -> Result<Array> {
        let Some(files) = self.files() else {
            return Ok(mlx_rs::ops::zeros_dtype(shape, placeholder)?);
        };
        match files.tensors.borrow_mut().remove(&self.name_of(name)) {
            None => Err(self.invalid(name, "is missing")),
            Some(tensor) if !allowed.contains(&tensor.dtype()) => Err(self.invalid(
                name,
                format!("has type {:?}, but must be one of {allowed:?}", tensor.dtype()),
            )),
            Some(tensor) if tensor.shape() != shape => Err(self.invalid(
                name,
                format!("has shape {:?}, but the config implies {shape:?}", tensor.shape()),
            )),
            Some(tensor) => Ok(tensor),
        }
    }

    fn count(&self, shape: &[i32], bytes: u64) {
        self.store.parameters.update(|total| total.saturating_add(element_count(shape)));
        if !self.view.skipped {
            self.store.bytes.update(|total| total.saturating_add(bytes));
        }
    }
}

fn element_count(shape: &[i32]) -> u64 {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size as u64))
}

fn byte_size(array: &Array) -> u64 {
    element_count(array.shape()).saturating_mul(array.item_size() as u64)
}
