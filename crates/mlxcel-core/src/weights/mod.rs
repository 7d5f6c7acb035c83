//! The loader that hands a checkpoint's tensors to layers, checking each shape.

mod files;
mod matrix;
mod quantization;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::rc::Rc;

pub use files::shard_names;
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

    fn new(
        files: Option<Files>,
        quantization: Quantization,
        stored_dtype: Dtype,
        precision: Precision,
        kernels: KernelChoice,
    ) -> Self {
        let kernels = kernels.kernels();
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
        Self { store: Rc::new(store), path: String::new() }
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

    /// The type of activations.
    pub fn dtype(&self) -> Dtype {
        self.store.dtype
    }

    /// A view of the tensors under `name`.
    pub fn at(&self, name: impl Display) -> Self {
        Self { store: self.store.clone(), path: self.name_of(name) }
    }

    /// Whether the files hold `name`. A blueprint has no files.
    pub fn has(&self, name: &str) -> bool {
        self.shape_of(name).is_some()
    }

    /// A small tensor, in the type of activations.
    pub fn tensor(&self, name: &str, shape: &[i32]) -> Result<Array> {
        self.tensor_as(name, shape, self.dtype())
    }

    pub fn tensor_as(&self, name: &str, shape: &[i32], dtype: Dtype) -> Result<Array> {
        let tensor = cast(&self.take(name, shape, &FLOATS, self.store.stored_dtype)?, dtype)?;
        self.count(shape, byte_size(&tensor));
        self.read([&tensor])?;
        Ok(tensor)
    }

    pub(crate) fn is_blueprint(&self) -> bool {
        self.store.files.is_none()
    }

    pub(crate) fn kernels(&self) -> &'static dyn Kernels {
        self.store.kernels
    }

    pub(crate) fn shape_of(&self, name: &str) -> Option<Vec<i32>> {
        Some(self.store.files.as_ref()?.tensors.borrow().get(&self.name_of(name))?.shape().to_vec())
    }

    /// This module's `weight`, quantised if it has `scales`. It is not read yet, so that matrices
    /// can be joined without holding the whole model twice.
    pub(crate) fn matrix(&self, shape: &[i32]) -> Result<Matrix> {
        let (leading, inputs) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
        let floats = |name: &str, shape: &[i32]| {
            let stored = self.take(name, shape, &FLOATS, self.store.stored_dtype)?;
            cast(&stored, self.kernels().weight_dtype(stored.dtype(), self.dtype()))
        };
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
        if !self.is_blueprint() {
            mlx_rs::transforms::eval(arrays)?;
        }
        Ok(())
    }

    pub(crate) fn invalid(&self, name: &str, complaint: impl Display) -> Error {
        let folder = self.store.files.as_ref().map_or(Path::new(""), |files| &files.folder);
        Error::model(format!("{}: tensor {} {complaint}", folder.display(), self.name_of(name)))
    }

    fn name_of(&self, name: impl Display) -> String {
        if self.path.is_empty() { name.to_string() } else { format!("{}.{name}", self.path) }
    }

    /// This module's format, with the widths of its values and scales. In files the tensors' shapes
    /// pick it from those that the config mentions, whatever name the config gives the module.
    fn format(&self, inputs: i32) -> Result<Option<(Format, [i32; 2])>> {
        let with_widths = |format: Format| Some((format, format.widths(inputs)?));
        let declared = self.store.quantization.of(&self.path);
        let Some(files) = &self.store.files else {
            return Ok(declared.and_then(with_widths));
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
            self.invalid("weight", format!("has shape {values:?} and scales {scales:?}, but the config gives it {inputs} inputs and {declared}"))
        })
    }

    fn take(
        &self,
        name: &str,
        shape: &[i32],
        allowed: &[Dtype],
        placeholder: Dtype,
    ) -> Result<Array> {
        let Some(files) = &self.store.files else {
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
        self.store.bytes.update(|total| total.saturating_add(bytes));
    }
}

fn element_count(shape: &[i32]) -> u64 {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size as u64))
}

fn byte_size(array: &Array) -> u64 {
    element_count(array.shape()).saturating_mul(array.item_size() as u64)
}
