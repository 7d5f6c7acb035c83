//! LoRA adapters: from their files to the rows of a batch that use them.
//!
//! Each product of a model is a site that knows which modules of the checkpoint its outputs came
//! from. An adapter is read and fitted to those on any thread, and then installed on the model's.
//! The base's weights never change.

mod file;
mod fit;
mod merge;
mod module;
mod names;
mod origin;
mod registry;
mod rows;
mod settings;
mod target;
mod tensor;
mod update;

pub(crate) use file::AdapterFile;
pub use fit::{FittedAdapter, Origins};
pub(crate) use merge::{Merged, Merger};
pub(crate) use origin::{Kind, Origin};
pub use registry::Adapters;
pub(crate) use rows::scoped_rows;
pub use rows::{LoraRows, LoraRun, NO_LORA, with_rows};
pub(crate) use target::{ActiveLora, Choices, LoraTarget};
