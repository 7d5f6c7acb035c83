//! Views of a checkpoint, whose settings hold for the views under them.

use std::rc::Rc;

use mlx_rs::Array;

use super::{Access, Hints, Target, Weights};
use crate::PipelineStage;
use crate::backend::{Kernels, Projection};
use crate::lora::{Adapters, LoraTarget, Origin};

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
