//! The vision transformer of CLIP, SigLIP and SigLIP 2.

use mlx_rs::{Array, ops};
use mlxcel_core::backend::ops::join;
use mlxcel_core::layers::{Conv2dSpec, Linear, NO_LORA, Norm, named_activation};
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::positions::{Filter, PositionGrid};
use super::{Block, BlockSpec, TowerShape, patch_grid, squares};

const SIGLIP2: &str = "siglip2_vision_model";

/// Where checkpoints keep the tower.
const PLACES: [&str; 6] = [
    "vision_tower.vision_model",
    "vision_tower",
    "model.vision_tower.vision_model",
    "model.vision_tower",
    "model.vision_model",
    "vision_model",
];

const NAMES: [(&str, &str); 5] = [
    ("input_layernorm", "layer_norm1"),
    ("post_attention_layernorm", "layer_norm2"),
    ("o_proj", "out_proj"),
    ("up_proj", "fc1"),
    ("down_proj", "fc2"),
];

pub(crate) struct Vit {
    pub shape: TowerShape,
    patches: Linear,
    positions: Positions,
    /// CLIP's class token, and its norm before the first layer.
    class: Option<(Array, Norm)>,
    blocks: Vec<Block>,
    /// The depths whose hidden states are joined into the output.
    taps: Vec<usize>,
    last_norm: Option<Norm>,
}

enum Positions {
    /// One embedding for each patch of a tile, after that of any class token.
    Fixed(Array),
    /// SigLIP 2 takes a picture of any size.
    Resampled(PositionGrid),
}

impl Vit {
    /// Fills in transformers' defaults for the tower's `model_type`.
    pub fn with_defaults(config: &Config) -> Result<Config> {
        let of_family = match config.model_type()?.as_str() {
            "clip_vision_model" => json!({"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}),
            "siglip_vision_model" => json!({"patch_size": 16}),
            "idefics3" | "idefics3_vision" | "smolvlm" | "smolvlm_vision" => {
                json!({"hidden_size": 1152, "num_attention_heads": 16})
            }
            _ => return Err(config.unsupported("model_type")),
        };
        Ok(config.with_defaults(of_family).with_defaults(json!({
            "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
            "num_attention_heads": 12,
            "image_size": 224, "patch_size": 32, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6,
        })))
    }

    /// Like [`Self::with_defaults`], for SigLIP 2. Its `image_size` becomes the size at which
    /// positions need no resampling.
    pub fn with_siglip2_defaults(config: &Config) -> Result<Config> {
        config.only("model_type", SIGLIP2)?;
        let siglip = config.with_fields(json!({"model_type": "siglip_vision_model"}));
        let config = Self::with_defaults(&siglip)?.with_defaults(json!({"num_patches": 256}));
        let count = config.size("num_patches")?;
        if count.isqrt().pow(2) != count {
            return Err(config.invalid("num_patches", format!("is {count}, which is not a square")));
        }
        let side = count.isqrt() * config.count("patch_size")?;
        Ok(config.with_fields(json!({"model_type": SIGLIP2, "image_size": side})))
    }

    /// Whether the checkpoint holds the tower's layer `index`.
    pub fn has_layer(weights: &Weights, index: i32) -> bool {
        let witness = format!("encoder.layers.{index}.layer_norm1.weight");
        PLACES.iter().any(|place| weights.at(place).has(&witness))
    }

    pub fn has_class_token(config: &Config) -> Result<bool> {
        Ok(config.model_type()? == "clip_vision_model")
    }

    /// Loads a tower whose output is its hidden states at the depths in `taps`, or else its
    /// normalised last hidden state. Layers after the deepest tap are not loaded.
    pub fn load(config: &Config, weights: &Weights, taps: Option<Vec<usize>>) -> Result<Self> {
        let weights = weights.at(weights.find(&PLACES, "embeddings.patch_embedding.weight"));
        let shape @ TowerShape { width, patch, .. } = TowerShape::read(config)?;
        let is_clip = Self::has_class_token(config)?;
        let epsilon = config.positive("layer_norm_eps")?;
        let norm = |weights: Weights| Norm::layer(&weights, width, epsilon, true);
        let only_if = |is_used: bool| if is_used { weights.clone() } else { weights.skipped() };

        let last_norm = norm(only_if(taps.is_none()).at("post_layernorm"))?;
        let last_norm = taps.is_none().then_some(last_norm);
        let taps = taps.unwrap_or(vec![shape.layers as usize]);
        let depth = taps.iter().copied().max().unwrap_or(0);
        let spec = BlockSpec::read(config, named_activation(config, "hidden_act")?, epsilon)?;
        let block = |index: usize| {
            Block::load(
                &spec,
                &only_if(index < depth).at("encoder.layers").at(index).renamed(&NAMES),
            )
        };
        let mut blocks = (0..shape.layers as usize).map(block).collect::<Result<Vec<_>>>()?;
        blocks.truncate(depth);

        let embeddings = weights.at("embeddings");
        let patches = embeddings.at("patch_embedding");
        let table = embeddings
            .at("position_embedding")
            .table(&[shape.grid().pow(2) + i32::from(is_clip), width])?;
        let (patches, positions) = if config.model_type()? == SIGLIP2 {
            let grid = PositionGrid::new(&table, [shape.grid(); 2], Filter::Antialiased)?;
            (Linear::load(&patches, 3 * patch * patch, width, true)?, Positions::Resampled(grid))
        } else {
            let convolution = Conv2dSpec::of_patches(patch, width, !is_clip);
            (convolution.load_as_linear(&patches)?, Positions::Fixed(table))
        };
        let class = if is_clip {
            let token = embeddings.tensor("class_embedding", &[width])?;
            Some((token, norm(weights.at("pre_layrnorm"))?))
        } else {
            None
        };
        Ok(Self { shape, patches, positions, class, blocks, taps, last_norm })
    }

    /// `[N, H, W, 3]` to `[N, patches, width · taps]`, with any class token first.
    pub fn forward(&self, pixels: &Array) -> Result<Array> {
        let patches = self.patches.forward(&squares(pixels, self.shape.patch)?, NO_LORA)?;
        let placed = |x: Array| match &self.positions {
            Positions::Fixed(table) => Ok(x.add(table)?),
            Positions::Resampled(grid) => grid.add_to(&x, patch_grid(pixels, self.shape.patch)),
        };
        let mut states = vec![match &self.class {
            Some((token, norm)) => {
                let tokens = ops::broadcast_to(token, &[pixels.dim(0), 1, self.shape.width])?;
                norm.forward(&placed(join(&[tokens, patches], 1)?)?)?
            }
            None => placed(patches)?,
        }];
        for (depth, block) in self.blocks.iter().enumerate() {
            states.push(block.forward(&states[depth], Ok)?);
        }
        let tapped =
            join(&self.taps.iter().map(|&depth| states[depth].clone()).collect::<Vec<_>>(), -1)?;
        match &self.last_norm {
            Some(norm) => norm.forward(&tapped),
            None => Ok(tapped),
        }
    }
}
