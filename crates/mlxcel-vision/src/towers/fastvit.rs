//! FastViTHD in its reparameterised form: three stages of convolutions, then two of attention.

use mlx_rs::{Array, Dtype, ops};
use mlxcel_core::backend::ops::{cast, split, split_heads};
use mlxcel_core::layers::{Activation, Conv2d, Conv2dSpec, Functions, Linear, NO_LORA, Norm};
use mlxcel_core::{Config, Result, Weights};

const STAGES: usize = 5;
const FIRST_ATTENTION_STAGE: usize = 3;
const HEAD_WIDTH: i32 = 32;
const EPSILON: f32 = 1e-5;

/// Maps features `[N, H, W, C]` to features of the same or a smaller height and width.
type Layer = Box<dyn Fn(&Array) -> Result<Array>>;

pub(crate) struct FastVit {
    layers: Vec<Layer>,
    /// The width of the output features.
    pub width: i32,
}

/// Builds layers by timm's tensor names. For Apple's checkpoints, [`Self::open`] maps these to
/// Apple's names.
struct Builder {
    weights: Weights,
    is_timm: bool,
    functions: Functions,
}

impl FastVit {
    /// The side in pixels of the square that one output feature covers.
    pub const PATCH: i32 = 64;

    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        config.only("architecture", "fastvit_mci3")?;
        let builder = Builder::open(weights);
        let (depths, widths) = builder.sizes(config)?;
        let stem = |index: usize| builder.weights.at("stem").at(index).at("reparam_conv");
        let first = Conv2dSpec {
            inputs: 3,
            outputs: widths[0],
            size: 3,
            stride: 2,
            depthwise: false,
            bias: true,
        };
        let first = Conv2d::load(&first, &stem(0))?;
        let mut layers = vec![
            builder.with_gelu(Box::new(move |x| first.forward(x))),
            builder.with_gelu(depthwise(&stem(1), [widths[0]; 2], 3, 2, true)?),
            builder.with_gelu(pointwise(&stem(2), [widths[0]; 2])?),
        ];
        for (stage, &width) in widths.iter().enumerate() {
            let [downsample, positions, blocks] = builder.stage(stage);
            if stage > 0 {
                let large =
                    if builder.is_timm { "proj.0.reparam_conv" } else { "proj.0.lkb_reparam" };
                layers.push(builder.with_gelu(depthwise(
                    &downsample.at(large),
                    [widths[stage - 1], width],
                    7,
                    2,
                    true,
                )?));
                layers.push(
                    builder
                        .with_gelu(pointwise(&downsample.at("proj.1.reparam_conv"), [width; 2])?),
                );
            }
            if stage >= FIRST_ATTENTION_STAGE {
                layers.push(depthwise(&positions.at("reparam_conv"), [width; 2], 7, 1, true)?);
            }
            for block in (0..depths[stage]).map(|index| blocks.at(index)) {
                layers.extend(if stage < FIRST_ATTENTION_STAGE {
                    [
                        depthwise(&block.at("token_mixer.reparam_conv"), [width; 2], 3, 1, true)?,
                        builder.mlp(&block, "layer_scale", width)?,
                    ]
                } else {
                    [
                        builder.attention(&block, width)?,
                        builder.mlp(&block, "layer_scale_2", width)?,
                    ]
                });
            }
        }
        let last = builder.weights.at("final_conv");
        let width = 2 * widths[STAGES - 1];
        layers.push(depthwise(&last.at("reparam_conv"), [width / 2, width], 3, 1, true)?);
        layers.push(builder.with_gelu(builder.excitation(&last, width)?));
        Ok(Self { layers, width })
    }

    /// `[N, side, side, 3]` to `[N, patches, width]`.
    pub fn forward(&self, pixels: &Array) -> Result<Array> {
        let mut x = pixels.clone();
        for layer in &self.layers {
            x = layer(&x)?;
        }
        Ok(x.flatten(1, 2)?)
    }
}

impl Builder {
    fn open(weights: &Weights) -> Self {
        let timm = weights.at(weights.find(
            &["model.vision_tower.timm_model", "vision_tower.timm_model"],
            "stem.0.reparam_conv.weight",
        ));
        let places = ["model.vision_tower.vision_tower.model", "vision_tower.vision_model"];
        let apple = weights.at(weights.find(&places, "conv_exp.reparam_conv.weight"));
        let functions = Functions::of(weights);
        let is_timm = !apple.has("conv_exp.reparam_conv.weight");
        let stem = apple.find(&["patch_embed", "patch_embed.blocks"], "0.reparam_conv.weight");
        let names = [
            ("stem", stem),
            ("final_conv", "conv_exp"),
            ("mlp", "convffn"),
            ("se.fc1", "se.reduce"),
            ("se.fc2", "se.expand"),
        ];
        let weights = if is_timm { timm } else { apple.renamed(&names) };
        // The first convolution is 3 × 3 × 3 whether channels come first or last, so the second
        // shows the layout.
        let channels_last = weights
            .shape_of("stem.1.reparam_conv.weight")
            .is_some_and(|shape| shape.last() == Some(&1));
        Self { weights: weights.with_channels_last(channels_last), is_timm, functions }
    }

    /// The weights of a stage's downsampling, position encoding and blocks. Apple's checkpoints
    /// number these in one list.
    fn stage(&self, stage: usize) -> [Weights; 3] {
        if self.is_timm {
            return ["downsample", "pos_emb", "blocks"]
                .map(|name| self.weights.at("stages").at(stage).at(name));
        }
        let blocks = 2 * stage + (stage + 1).saturating_sub(FIRST_ATTENTION_STAGE);
        let downsample = blocks.saturating_sub(1 + usize::from(stage >= FIRST_ATTENTION_STAGE));
        [downsample, blocks.saturating_sub(1), blocks]
            .map(|index| self.weights.at("network").at(index))
    }

    /// Each stage's depth and width. Apple's config states neither, so they are taken from its
    /// tensors.
    fn sizes(&self, config: &Config) -> Result<([i32; STAGES], [i32; STAGES])> {
        let (mut depths, mut widths) = ([2, 12, 24, 4, 2], [96, 192, 384, 768, 1536]);
        let arguments = config.maybe("model_args", Config::section)?;
        if let Some(arguments) = &arguments {
            if let Some(key) = arguments
                .keys()
                .find(|key| !["layers", "embed_dims", "inference_mode"].contains(key))
            {
                return Err(arguments.unsupported(key));
            }
            arguments.only("inference_mode", true)?;
            depths = arguments.optional("layers")?.unwrap_or(depths);
            widths = arguments.optional("embed_dims")?.unwrap_or(widths);
        }
        if !self.is_timm {
            for stage in 0..STAGES {
                let [.., blocks] = self.stage(stage);
                let bias =
                    |index: i32| blocks.at(index).at("mlp").shape_of("fc2.bias")?.first().copied();
                widths[stage] = bias(0).unwrap_or(widths[stage]);
                depths[stage] = (1..).find(|&index| bias(index).is_none()).unwrap_or(1);
            }
        }
        let is_sane = depths.iter().chain(&widths).all(|size| (1..=4096).contains(size))
            && widths.windows(2).all(|pair| pair[1] % pair[0] == 0)
            && widths[FIRST_ATTENTION_STAGE] % HEAD_WIDTH == 0;
        if !is_sane {
            return Err(config.invalid(
                "model_args",
                format!("gives depths {depths:?} and widths {widths:?}, which make no FastViT"),
            ));
        }
        Ok((depths, widths))
    }

    fn with_gelu(&self, layer: Layer) -> Layer {
        let functions = self.functions;
        Box::new(move |x| functions.activate(Activation::Gelu, &layer(x)?))
    }

    /// `x + gain · body(x)`.
    fn residual(&self, block: &Weights, gain: &str, width: i32, body: Layer) -> Result<Layer> {
        let name = if self.is_timm { format!("{gain}.gamma") } else { gain.into() };
        let shape = block
            .shape_of(&name)
            .filter(|shape| *shape == [1, 1, width])
            .unwrap_or(vec![width, 1, 1]);
        let gain = block.tensor(&name, &shape)?.reshape(&[width])?;
        Ok(Box::new(move |x| Ok(x.add(body(x)?.multiply(&gain)?)?)))
    }

    fn mlp(&self, block: &Weights, gain: &str, width: i32) -> Result<Layer> {
        let weights = block.at("mlp");
        let mix = depthwise(&weights.at("conv.conv"), [width; 2], 7, 1, false)?;
        let norm = batch_norm(&weights.at("conv.bn"), width)?;
        let up = self.with_gelu(pointwise(&weights.at("fc1"), [width, 4 * width])?);
        let down = pointwise(&weights.at("fc2"), [4 * width, width])?;
        self.residual(block, gain, width, Box::new(move |x| down(&up(&norm(&mix(x)?)?)?)))
    }

    fn attention(&self, block: &Weights, width: i32) -> Result<Layer> {
        let norm = Norm::layer(&block.at("norm"), width, EPSILON, true)?;
        let functions = self.functions;
        let qkv = Linear::load(&block.at("token_mixer.qkv"), width, 3 * width, false)?;
        let output = Linear::load(&block.at("token_mixer.proj"), width, width, true)?;
        let body = move |x: &Array| {
            let heads = width / HEAD_WIDTH;
            let rows = norm.forward(&x.flatten(1, 2)?)?;
            let qkv =
                split(&split_heads(&qkv.forward(&rows, NO_LORA)?, 3 * heads)?, 1, [heads; 3])?;
            Ok(output
                .forward(&functions.full_attention(qkv.each_ref())?, NO_LORA)?
                .reshape(x.shape())?)
        };
        self.residual(block, "layer_scale_1", width, Box::new(body))
    }

    /// Squeeze and excitation: each channel is gated by the whole picture.
    fn excitation(&self, weights: &Weights, width: i32) -> Result<Layer> {
        let squeezed = width / 16;
        let functions = self.functions;
        let down = pointwise(&weights.at("se.fc1"), [width, squeezed])?;
        let up = pointwise(&weights.at("se.fc2"), [squeezed, width])?;
        Ok(Box::new(move |x| {
            let summary =
                functions.activate(Activation::Relu, &down(&x.mean_axes(&[1, 2], true)?)?)?;
            Ok(x.multiply(ops::sigmoid(up(&summary)?)?)?)
        }))
    }
}

fn depthwise(
    weights: &Weights,
    [inputs, outputs]: [i32; 2],
    size: i32,
    stride: i32,
    bias: bool,
) -> Result<Layer> {
    let conv = Conv2d::load(
        &Conv2dSpec { inputs, outputs, size, stride, depthwise: true, bias },
        weights,
    )?;
    Ok(Box::new(move |x| conv.forward(x)))
}

fn pointwise(weights: &Weights, [inputs, outputs]: [i32; 2]) -> Result<Layer> {
    let linear = Conv2dSpec { inputs, outputs, size: 1, stride: 1, depthwise: false, bias: true }
        .load_as_linear(weights)?;
    Ok(Box::new(move |x| linear.forward(x, NO_LORA)))
}

fn batch_norm(weights: &Weights, width: i32) -> Result<Layer> {
    let vector = |name: &str| weights.tensor_as(name, &[width], Dtype::Float32);
    let gain =
        vector("weight")?.divide(vector("running_var")?.add(Array::from_f32(EPSILON))?.sqrt()?)?;
    let shift = vector("bias")?.subtract(vector("running_mean")?.multiply(&gain)?)?;
    let gain = cast(&gain, weights.dtype())?;
    let shift = cast(&shift, weights.dtype())?;
    Ok(Box::new(move |x| Ok(x.multiply(&gain)?.add(&shift)?)))
}
