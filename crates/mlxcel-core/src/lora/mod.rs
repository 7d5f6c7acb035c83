//! LoRA and DoRA adapters, from their files to the rows of a batch that use them.
//!
//! As a model loads, each linear layer and embedding registers with [`Adapters`] as a LoRA target.
//! [`Origins`] describes those targets, so that any thread can load an adapter and fit it to them.
//! The model's thread then installs the [`FittedAdapter`]. In a forward pass, [`LoraRows`] tells
//! each layer which adapter each row uses.
//!
//! The base model's weights never change, so rows with different adapters share one batch.

mod config;
mod file;
mod fit;
mod merge;
mod module;
mod origin;
mod registry;
mod rows;
mod target;
mod tensor;
mod update;

pub(crate) use file::AdapterFile;
pub use fit::{FittedAdapter, Origins};
pub(crate) use merge::{Merged, Merger};
pub(crate) use origin::{Origin, TargetKind};
pub use registry::Adapters;
pub use rows::{LoraRows, NO_LORA};
pub(crate) use rows::{LoraRun, scoped_rows, with_rows};
pub(crate) use target::{ActiveLora, ExpertRows, LoraTarget};
