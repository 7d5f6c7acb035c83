//! Changing what a loaded model computes, and forgetting what it has computed.

use std::path::Path;

use mlxcel_core::Result;

use crate::{Adapter, Model};

impl Model {
    /// Loads the LoRA or DoRA adapter that PEFT or mlx-lm saved in `folder`, for requests to name in
    /// [`GenerateOptions::adapter`](crate::GenerateOptions::adapter). One that does not fit this model
    /// is refused. If the folder holds a chat template, the adapter's requests are rendered with it.
    ///
    /// This blocks, while running answers go on. Once it returns, the folder is no longer needed.
    pub fn load_adapter(&self, folder: impl AsRef<Path>) -> Result<Adapter> {
        let templates = self.tokenizer().templates_for_adapter(folder.as_ref())?;
        let mut adapter = self.engine.load_adapter(folder.as_ref(), false)?;
        adapter.templates = Some(templates);
        Ok(adapter)
    }

    /// Forgets every cached prefix, and removes this model's files from the prefix cache on disk.
    /// Running answers go on, and no later request starts from what they have read.
    pub fn reset_prefix_cache(&self) -> Result<()> {
        self.engine.forget_prefixes(None)
    }

    /// The same for the prefixes of one adapter. Requests that are submitted later cache theirs again.
    #[doc(hidden)]
    pub fn forget_prefixes_of(&self, adapter: &Adapter) -> Result<()> {
        self.engine.forget_prefixes(Some(adapter.digest()))
    }
}
