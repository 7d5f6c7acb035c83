//! mlx-lm's mixed recipes, which give more bits to the modules that usually need them.

use super::packing::Formats;
use crate::{Config, Error, Result};

/// Each recipe's name, with its fewer and its more bits.
const RECIPES: [(&str, [i32; 2]); 4] =
    [("mixed_2_6", [2, 6]), ("mixed_3_4", [3, 4]), ("mixed_3_6", [3, 6]), ("mixed_4_6", [4, 6])];
/// Parts of the names of the modules that compute attention's values.
const VALUES: [&str; 3] = ["v_proj", "v_a_proj", "v_b_proj"];
/// The names of an MLP's last module. mlx-lm knows only the first, and refuses a model without it.
const DOWN: [&str; 5] = ["down_proj", ".w2", ".fc2", ".output_linear", ".ff_out"];

#[derive(Clone, Copy)]
pub(super) struct Recipe {
    pub fewer_bits: i32,
    more_bits: i32,
}

impl Recipe {
    pub fn named(name: &str) -> Result<Self> {
        let Some(&(_, [fewer_bits, more_bits])) = RECIPES.iter().find(|(known, _)| *known == name)
        else {
            let known = RECIPES.map(|(name, _)| name).join(", ");
            return Err(Error::input(format!("there is no recipe `{name}`; choose from {known}")));
        };
        Ok(Self { fewer_bits, more_bits })
    }

    /// Raises the LM head, and the values and the down projection of the first and the last eighth of the
    /// layers and of every third layer between them.
    pub fn apply(self, formats: &mut Formats, config: &Config) -> Result<()> {
        let text = config.maybe("text_config", Config::section)?.unwrap_or_else(|| config.clone());
        let layers = match text.optional("num_hidden_layers")? {
            Some(layers) => layers,
            None => formats.keys().map(|module| layer_of(module) + 1).max().unwrap_or(1),
        };
        let down = DOWN.into_iter().find(|name| formats.keys().any(|module| module.contains(name)));
        for (module, format) in formats {
            let layer = layer_of(module);
            let is_favoured =
                layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
            let is_sensitive = VALUES.iter().chain(&down).any(|name| module.contains(name));
            if is_favoured && is_sensitive || module.contains("lm_head") {
                format.bits = self.more_bits;
            }
        }
        Ok(())
    }
}

fn layer_of(module: &str) -> u64 {
    module.split('.').find_map(|part| part.parse::<u32>().ok()).map_or(0, u64::from)
}
