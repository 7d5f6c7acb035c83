//! The networks that turn pixels into patch features, and the parts that they share.

mod fastvit;
mod vit;

pub(crate) use fastvit::FastVit;
use mlx_rs::Array;
use mlxcel_core::layers::{Activation, Functions, Linear, Mlp, MlpSpec, Norm};
use mlxcel_core::ops::split_heads;
use mlxcel_core::{Config, Result, Weights};
pub(crate) use vit::Vit;

/// The sizes that every vision transformer's config states.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub width: i32,
    pub heads: i32,
    pub layers: i32,
    /// Pixels along a tile and along a patch.
    pub side: i32,
    pub patch: i32,
}

impl Shape {
    pub fn read(config: &Config) -> Result<Self> {
        config.only("num_channels", 3)?;
        let shape = Self {
            width: config.size("hidden_size")?,
            heads: config.count("num_attention_heads")?,
            layers: config.count("num_hidden_layers")?,
            side: config.count("image_size")?,
            patch: config.count("patch_size")?,
        };
        if shape.width % shape.heads != 0 {
            return Err(config.invalid("num_attention_heads", "does not divide the hidden size"));
        }
        if !(1..=256).contains(&shape.grid()) {
            return Err(
                config.invalid("patch_size", "must cut the image into 1 to 256 patches a side")
            );
        }
        Ok(shape)
    }

    /// Patches along a tile.
    pub fn grid(self) -> i32 {
        self.side / self.patch
    }
}

/// A pre-norm transformer layer in which every patch sees every other.
pub(crate) struct Block {
    norms: [Norm; 2],
    /// Query, key, value and output.
    projections: [Linear; 4],
    mlp: Mlp,
    heads: i32,
    functions: Functions,
}

impl Block {
    /// `names` are those of the two norms and of the attention's output.
    pub fn load(
        config: &Config,
        weights: &Weights,
        names: [&str; 3],
        activation: Activation,
        epsilon: f32,
    ) -> Result<Self> {
        let Shape { width, heads, .. } = Shape::read(config)?;
        let norm = |name: &str| Norm::layer(&weights.at(name), width, epsilon, true);
        let linear =
            |name: &str| Linear::load(&weights.at("self_attn").at(name), width, width, true);
        let mlp = MlpSpec {
            width,
            hidden: config.size("intermediate_size")?,
            activation,
            gated: false,
            bias: true,
        };
        Ok(Self {
            norms: [norm(names[0])?, norm(names[1])?],
            projections: [
                linear("q_proj")?,
                linear("k_proj")?,
                linear("v_proj")?,
                linear(names[2])?,
            ],
            mlp: Mlp::load(
                &mlp,
                &weights.at("mlp").renamed(&[("up_proj", "fc1"), ("down_proj", "fc2")]),
            )?,
            heads,
            functions: Functions::of(weights),
        })
    }

    /// `rotate` gives queries and keys their positions, if the tower does that here.
    pub fn forward(&self, x: &Array, rotate: impl Fn(Array) -> Result<Array>) -> Result<Array> {
        let ([query, key, value, output], normed) = (&self.projections, self.norms[0].forward(x)?);
        let heads = |linear: &Linear| split_heads(&linear.forward(&normed)?, self.heads);
        let attended = self.functions.full_attention([
            &rotate(heads(query)?)?,
            &rotate(heads(key)?)?,
            &heads(value)?,
        ])?;
        let x = x.add(output.forward(&attended)?)?;
        Ok(x.add(self.mlp.run(&self.norms[1].forward(&x)?)?)?)
    }
}

/// Two projections with an activation between them.
pub(crate) struct Projector {
    layers: [Linear; 2],
    activation: Activation,
    functions: Functions,
}

impl Projector {
    /// `widths` are those of the input, the middle and the output.
    pub fn load(
        weights: &Weights,
        names: [&str; 2],
        widths: [i32; 3],
        activation: Activation,
        bias: bool,
    ) -> Result<Self> {
        let layer = |index: usize| {
            Linear::load(&weights.at(names[index]), widths[index], widths[index + 1], bias)
        };
        Ok(Self { layers: [layer(0)?, layer(1)?], activation, functions: Functions::of(weights) })
    }

    pub fn forward(&self, x: &Array) -> Result<Array> {
        self.layers[1]
            .forward(&self.functions.activate(self.activation, &self.layers[0].forward(x)?)?)
    }
}

/// Cuts `[N, side, side, C]` into squares of `size`, and flattens each: `[N, squares, size² · C]`.
/// On pixels that makes patches; on features it is the pixel shuffle.
pub(crate) fn squares(x: &Array, size: i32) -> Result<Array> {
    let (count, grid, channels) = (x.dim(0), x.dim(1) / size, x.dim(3));
    let whole = |x: &Array, axis| mlxcel_core::ops::narrow(x, axis, 0..grid * size);
    let by_square =
        whole(&whole(x, 1)?, 2)?.reshape(&[count, grid, size, grid, size * channels])?;
    Ok(by_square.swap_axes(2, 3)?.reshape(&[count, grid * grid, -1])?)
}
