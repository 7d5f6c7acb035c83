//! Three families as types of their own, for programs that wrap one to change a part of it.

use mlx_rs::Array;
use mlxcel_core::layers::Decoder;
use mlxcel_core::{Config, LanguageModel, Layout, Result, Step, Weights};

use crate::families::cohere2;
use crate::families::llama::llama3;
use crate::families::qwen::qwen3;

/// Defines a `LanguageModel` that forwards to the `Decoder` of one family.
macro_rules! named_family {
    ($name:ident, $load:path, $doc:literal) => {
        #[doc = $doc]
        pub struct $name(Decoder);

        impl $name {
            /// Builds the model that `config` describes from `weights`.
            pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
                $load(config, weights).map(Self)
            }
        }

        impl LanguageModel for $name {
            fn layout(&self) -> &Layout {
                self.0.layout()
            }

            fn embed(&self, ids: &Array) -> Result<Array> {
                self.0.embed(ids)
            }

            fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
                self.0.hidden_states(embeddings, step)
            }

            fn head(&self, hidden: &Array) -> Result<Array> {
                self.0.head(hidden)
            }

            fn shares_prompt_ends(&self) -> bool {
                self.0.shares_prompt_ends()
            }
        }
    };
}

named_family!(Cohere2Model, cohere2::load, "Command R7B and Command A.");
named_family!(Llama3Model, llama3::load, "Llama 2 and 3, Mistral, Qwen2 and Qwen2.5.");
named_family!(Qwen3Model, qwen3::load, "The dense Qwen3 models.");
