//! Inkling's attention. It has no RoPE: each query brings a bias for each distance, and a sink of its own.

use std::rc::Rc;

use mlx_rs::{Array, Dtype, ops};

use super::kv_format::KvFormat;
use super::{AttentionSpec, OutputGate};
use crate::backend::ops::{cast, join, scalar, split};
use crate::backend::{AttentionOptions, Matrix, Projection};
use crate::cache::MlxAttention;
use crate::layers::basic::{FusedLinear, Linear, Norm, UnloadedLinear, normed_heads};
use crate::layers::recurrent::TokenMixer;
use crate::step::{Side, View};
use crate::{Config, Result, StateSize, Step, Weights};

/// Attention with a learnt bias by distance, and short convolutions on its keys and values.
pub struct RelativeAttention {
    spec: AttentionSpec,
    /// The queries, the coefficients of the biases, the sinks, and the logits of the output's gate.
    of_query: FusedLinear,
    /// For keys and for values.
    projections: [(Linear, TokenMixer); 2],
    /// `[H, _]` in `f32`: the factors on each head's query and coefficients, before they are clipped.
    scales: [Array; 2],
    /// The longest that queries and keys, and that coefficients, may be.
    limits: [f32; 2],
    /// A global layer's queries and biases grow with the log of the position: its weight, and the position
    /// from which they do.
    growth: Option<[f32; 2]>,
    /// From a query's coefficients and its sink to its [biases](AttentionOptions::age_bias).
    biases: Rc<dyn Projection>,
    value_norm: Norm,
    output: Linear,
    options: AttentionOptions,
    format: KvFormat,
    /// The type of activations.
    dtype: Dtype,
    scores: Option<MlxAttention>,
}

impl RelativeAttention {
    /// Loads the layer under `weights`. It is a global one unless `spec` has a window.
    pub fn load(config: &Config, spec: &AttentionSpec, weights: &Weights) -> Result<Self> {
        let AttentionSpec { width, heads, kv_heads, head_dim, .. } = *spec;
        let (window, rank) = (spec.pattern.limit(), config.count("d_rel")?);
        let parts = [
            ("q_proj", heads * head_dim),
            ("r_proj", heads * rank),
            ("sink_proj", heads),
            ("gate_proj", heads * head_dim),
        ];
        let parts = parts
            .iter()
            .map(|&(name, outputs)| UnloadedLinear::find(&weights.at(name), width, outputs, false));
        let of_query = FusedLinear::join(parts.collect::<Result<Vec<_>>>()?, weights)?;
        let (features, taps) = (kv_heads * head_dim, config.count("conv_kernel_size")?);
        let projection = |name: &str| -> Result<_> {
            let conv = weights.at(format!("{name}_sconv"));
            let mixer = match window {
                Some(_) => TokenMixer::load(&conv, features, taps)?,
                None => TokenMixer::load_dynamic(&conv, [width, features, kv_heads], taps)?,
            };
            Ok((Linear::load(&weights.at(format!("{name}_proj")), width, features, false)?, mixer))
        };
        let scale = |name: &str, width| weights.tensor_as(name, &[heads, width], Dtype::Float32);
        let extent = window.map_or_else(|| config.size("rel_extent"), Ok)?;
        let growth =
            [config.get("log_scaling_alpha")?, config.length("log_scaling_n_floor")? as f32];
        let sinks = Some(ops::zeros_dtype(&[heads], weights.dtype())?);
        Ok(Self {
            spec: spec.clone(),
            of_query,
            projections: [projection("k")?, projection("v")?],
            scales: [scale("q_scale", head_dim)?, scale("rel_scale", rank)?],
            limits: [
                config.positive("qk_l2_clip_threshold")?,
                config.positive("rel_l2_clip_threshold")?,
            ],
            growth: window.is_none().then_some(growth),
            biases: weights.arrange(bias_matrix(&weights.tensor("rel_proj", &[rank, extent])?)?)?,
            value_norm: Norm::weightless(weights, config.positive("rms_norm_eps")?),
            output: Linear::load(&weights.at("o_proj"), heads * head_dim, width, false)?,
            options: AttentionOptions { sinks, ..AttentionOptions::scaled(spec.scale) },
            format: KvFormat::new(head_dim, weights),
            dtype: weights.dtype(),
            // The biases are as large as the scores, even where a fused kernel runs.
            scores: weights
                .kernels()
                .is_mlx()
                .then(|| MlxAttention { fused: Default::default(), ..spec.on_metal(weights) }),
        })
    }

    /// The KV cache, and the convolutions of keys and of values.
    pub(crate) fn states(&self) -> [StateSize; 3] {
        let kv = StateSize {
            bytes_per_token: 2 * self.spec.kv_heads as u64 * self.format.entry_bytes,
            pattern: self.spec.pattern,
            mlx_attention: self.scores,
            ..StateSize::default()
        };
        [kv, self.projections[0].1.state(), self.projections[1].1.state()]
    }

    /// Takes the inputs of the queries, the keys and the values. The step must want every row.
    pub(crate) fn forward(&self, inputs: &[Array; 3], step: &mut Step) -> Result<Array> {
        let AttentionSpec { heads, kv_heads, head_dim, .. } = self.spec;
        let lora = &step.lora();
        let mut mixed = |side: usize| {
            let ((linear, mixer), x) = (&self.projections[side], &inputs[1 + side]);
            step.at_state(1 + side, |step| mixer.forward(&linear.forward(x, lora)?, x, step))
        };
        let keys = self.clipped(&mixed(0)?, kv_heads, self.limits[0], [None; 2])?;
        let values =
            cast(&normed_heads(&mixed(1)?, kv_heads, Some(&self.value_norm))?, self.dtype)?;
        let entries = [self.format.encode(&keys)?, self.format.encode(&values)?].concat();
        step.append_kv(&entries, self.spec.pattern, self.format.kernels)?;

        let [queries, coefficients, sinks, gate] =
            self.of_query.apply(|linear| linear.forward(&inputs[0], lora))?;
        let positions = &step.positions_of(Side::Output).values;
        let gains = self.growth.map(|[weight, first]| {
            let gain =
                |position: &i32| 1.0 + weight * ((position + 1) as f32 / first).max(1.0).ln();
            Array::from_iter(positions.iter().map(gain), &[positions.len() as i32, 1, 1])
        });
        let clipped = |x: &Array, part: usize| {
            self.clipped(x, heads, self.limits[part], [Some(&self.scales[part]), gains.as_ref()])
        };
        // They go together, so that the step hands each sequence its own.
        let all = join(
            &[
                clipped(&queries, 0)?,
                clipped(&coefficients, 1)?,
                sinks.swap_axes(1, 2)?.expand_dims(3)?,
            ],
            3,
        )?;
        let attended = step.attend_to(View::default(), &all, &|all, kv, visible| {
            let [queries, of_biases] = split(all, 3, [head_dim, all.dim(3) - head_dim])?;
            let options = AttentionOptions {
                age_bias: Some(self.biases.multiply(&of_biases, None)?),
                ..self.options.clone()
            };
            self.format.attend(&queries, kv.split_at(kv.len() / 2).into(), &options, visible)
        })?;
        self.output
            .forward(&OutputGate::WithQueries.apply(&attended, &gate, self.format.kernels)?, lora)
    }

    /// `[B, L, H · D]` as `[B, H, L, D]`, with each head times `scales`, cut to a length of at most `limit`, and
    /// times its row's gain.
    fn clipped(
        &self,
        x: &Array,
        heads: i32,
        limit: f32,
        [scales, gains]: [Option<&Array>; 2],
    ) -> Result<Array> {
        let (kernels, dtype) = (self.format.kernels, self.dtype);
        let x = x.reshape(&[x.dim(0), x.dim(1), heads, -1])?;
        let [scaled, squares] = kernels.elementwise((), [&x], [scales], |(), [x], [scales]| {
            let x = cast(x, Dtype::Float32)?;
            let scaled = scales.map_or(Ok(x.clone()), |scales| x.multiply(scales))?;
            Ok([scaled.clone(), scaled.square()?])
        })?;
        let operands = [&scaled, &squares.sum_axis(3, true)?];
        let [clipped] = kernels.elementwise(
            (limit, dtype),
            operands,
            [gains],
            |(limit, dtype), [x, squares], [gains]| {
                let room =
                    Array::from_f32(limit).divide(squares.sqrt()?.add(Array::from_f32(1e-6))?)?;
                let x = gains.map_or(Ok(x.clone()), |gains| x.multiply(gains))?;
                Ok([cast(&x.multiply(ops::minimum(room, Array::from_f32(1.0))?)?, dtype)?])
            },
        )?;
        Ok(clipped.swap_axes(1, 2)?)
    }
}

/// The matrix for `table`, `[rank, extent]`, with one more output for all greater distances and one more input
/// for the sink. Lowering every score by the sink gives the softmax that it would beside a sink of 0.
fn bias_matrix(table: &Array) -> Result<Matrix> {
    let filled = |value, shape: [i32; 2]| -> Result<Array> {
        Ok(ops::broadcast_to(scalar(value, table)?, &shape)?)
    };
    let by_distance = join(&[table.t(), filled(0.0, [1, table.dim(0)])?], 0)?;
    Ok(Matrix::dense(join(&[by_distance, filled(-1.0, [table.dim(1) + 1, 1])?], 1)?.contiguous()?))
}
