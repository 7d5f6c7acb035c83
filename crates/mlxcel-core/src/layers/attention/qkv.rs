//! From a layer's input to the heads of its queries, keys and values, normed and rotated.

use mlx_rs::{Array, Dtype, ops};

use super::{AttentionSpec, OutputGate};
use crate::backend::ops::{narrow, split, split_heads};
use crate::backend::{HeadsSpec, Kernels, ffi};
use crate::layers::basic::{FusedLinear, Linear, Norm, UnloadedLinear, normed, normed_heads};
use crate::step::Side;
use crate::{Result, Step, Weights};

pub(super) struct Qkv {
    spec: AttentionSpec,
    projections: FusedLinear,
    pub norms: Option<QueryKeyNorms>,
    pub value_norm: Option<Norm>,
    /// The type that the cache takes keys and values in. It quantises those of the activations' type.
    kv_dtype: Dtype,
    kernels: &'static dyn Kernels,
}

pub(super) enum QueryKeyNorms {
    /// A norm for each head.
    EachHead { queries: Norm, keys: Norm },
    /// A norm over all heads at once.
    AllHeads { queries: Norm, keys: Norm },
}

/// The inputs of attention. Keys and values have every row; queries and the gate have only the rows
/// that the layer returns.
pub(super) struct Heads {
    /// `[B, H, L, D]`, as are the keys and the values.
    pub queries: Array,
    pub keys: Array,
    pub values: Array,
    /// The gate's logits, `[B, L, _]`.
    pub gate: Option<Array>,
}

impl Qkv {
    pub fn load(spec: &AttentionSpec, weights: &Weights) -> Result<Self> {
        let projections = load_projections(spec, weights)?;
        let kernels = weights.kernels();
        let kv_dtype =
            if weights.cache_bits().is_some() { weights.dtype() } else { weights.kv_dtype() };
        Ok(Self {
            spec: spec.clone(),
            projections,
            norms: None,
            value_norm: None,
            kv_dtype,
            kernels,
        })
    }

    /// The heads of `norm(x)`.
    pub fn forward(&self, x: &Array, norm: Option<&Norm>, step: &mut Step) -> Result<Heads> {
        if step.is_narrowing() {
            return self.heads_of_parts(self.project_apart(x, norm, step)?, step);
        }
        if let Some(heads) = self.in_one_kernel(x, norm, step)? {
            return Ok(heads);
        }
        let lora = &step.lora();
        let has_norms = self.norms.is_some() || self.value_norm.is_some();
        let parts = match self.projections.whole() {
            _ if self.would_copy_slices(x, has_norms) => self.project_apart(x, norm, step)?,
            Some(whole) if !has_norms => {
                return self.heads_of_fused(&whole.forward_normed(x, norm, lora)?, step);
            }
            _ => self.projections.apply_normed(x, norm, lora)?,
        };
        let mut heads = self.heads_of_parts(parts, step)?;
        if self.kernels.is_mlx() {
            // MLX runs a node as late as it can. Tied to the keys, the queries share their barriers.
            heads.keys = ffi::depends(&heads.keys, &[heads.queries.clone()])?;
        }
        Ok(heads)
    }

    /// The heads of `x`, each kind from its own projection, so that MLX computes only those that are
    /// used.
    pub fn forward_apart(&self, x: &Array, step: &mut Step) -> Result<Heads> {
        let parts = self.projections.parts.iter().map(|part| part.forward(x, &step.lora()));
        self.heads_of_parts(parts.collect::<Result<_>>()?, step)
    }

    /// Whether Metal would copy the queries and keys out of a joined product, and make the next launch
    /// wait for that. Its norms copy a slice of several rows, and a RoPE of part of a head any slice.
    fn would_copy_slices(&self, x: &Array, has_norms: bool) -> bool {
        let AttentionSpec { rope, head_dim, .. } = &self.spec;
        let would_copy = if has_norms {
            x.size() > x.dim(-1) as usize
        } else {
            rope.as_ref().is_some_and(|rope| rope.width() < *head_dim)
        };
        would_copy && self.kernels.avoids_slices()
    }

    /// The heads of `norm(x)`, if the kernels make them from the fused projection in one operation.
    fn in_one_kernel(
        &self,
        x: &Array,
        norm: Option<&Norm>,
        step: &mut Step,
    ) -> Result<Option<Heads>> {
        let whole = self.projections.whole().filter(|_| !self.kernels.is_mlx());
        let (Some(whole), Some(rope), Some(heads)) = (whole, &self.spec.rope, self.heads_spec())
        else {
            return Ok(None);
        };
        let (projected, gate) =
            self.without_gate(&whole.forward_normed(x, norm, &step.lora())?)?;
        let rotated = rope.rotated_heads(&projected, heads, step).transpose()?;
        Ok(rotated.map(|[queries, keys, values]| Heads { queries, keys, values, gate }))
    }

    /// `None` if the heads need more than a [`HeadsSpec`] can say.
    fn heads_spec(&self) -> Option<HeadsSpec<'_>> {
        let [queries, keys] = match &self.norms {
            _ if self.spec.values_are_keys => return None,
            None => [None, None],
            Some(QueryKeyNorms::EachHead { queries, keys }) => {
                [Some(queries.as_rms()?), Some(keys.as_rms()?)]
            }
            Some(QueryKeyNorms::AllHeads { .. }) => return None,
        };
        let values = match &self.value_norm {
            Some(norm) => Some(norm.as_rms()?),
            None => None,
        };
        let counts = [self.spec.heads, self.spec.kv_heads];
        Some(HeadsSpec { counts, norms: [queries, keys, values], kv_dtype: self.kv_dtype })
    }

    /// Cuts the output gate, if there is one, off the output of the fused projection.
    fn without_gate(&self, projected: &Array) -> Result<(Array, Option<Array>)> {
        let Some(gate) = self.spec.output_gate else {
            return Ok((projected.clone(), None));
        };
        let width = gate.width(self.spec.heads, self.spec.head_dim);
        let [rest, gate] = split(projected, -1, [projected.dim(-1) - width, width])?;
        Ok((rest, Some(gate)))
    }

    /// Splits the output of the fused projection. Queries and keys lie side by side in it, so one
    /// launch of RoPE serves both.
    fn heads_of_fused(&self, projected: &Array, step: &mut Step) -> Result<Heads> {
        let AttentionSpec { heads, kv_heads, head_dim, .. } = self.spec;
        let (projected, gate) = self.without_gate(projected)?;
        let all = split_heads(&projected, projected.dim(-1) / head_dim)?;
        let [mut both, values] = if self.spec.values_are_keys {
            [all.clone(), narrow(&all, 1, heads..heads + kv_heads)?]
        } else {
            split(&all, 1, [heads + kv_heads, kv_heads])?
        };
        if let Some(rope) = &self.spec.rope {
            // For rows of several sequences Metal's RoPE would copy a slice first. Turning the values
            // too, and dropping them, spares it that wait.
            both = if self.kernels.avoids_slices()
                && step.positions_of(Side::Input).offsets.is_some()
            {
                narrow(&rope.forward(&all, step, Side::Input)?, 1, 0..heads + kv_heads)?
            } else {
                rope.forward(&both, step, Side::Input)?
            };
        }
        let [queries, keys] = split(&both, 1, [heads, kv_heads])?;
        Ok(Heads { queries, keys, values, gate })
    }

    /// Makes the heads from a separate output of each projection.
    fn heads_of_parts(&self, mut parts: Vec<Array>, step: &mut Step) -> Result<Heads> {
        let AttentionSpec { heads, kv_heads, .. } = self.spec;
        let gate = parts.pop_if(|_| self.spec.output_gate.is_some());
        let values = normed_heads(&parts[parts.len() - 1], kv_heads, self.value_norm.as_ref())?;
        let [mut queries, mut keys] = match &self.norms {
            None => [split_heads(&parts[0], heads)?, split_heads(&parts[1], kv_heads)?],
            Some(QueryKeyNorms::EachHead { queries, keys }) => [
                normed_heads(&parts[0], heads, Some(queries))?,
                normed_heads(&parts[1], kv_heads, Some(keys))?,
            ],
            Some(QueryKeyNorms::AllHeads { queries, keys }) => [
                split_heads(&queries.forward(&parts[0])?, heads)?,
                split_heads(&keys.forward(&parts[1])?, kv_heads)?,
            ],
        };
        if let Some(rope) = &self.spec.rope {
            queries = rope.forward(&queries, step, Side::Output)?;
            keys = rope.forward(&keys, step, Side::Input)?;
        }
        Ok(Heads { queries, keys, values, gate })
    }

    /// Multiplies by each projection alone. If the step narrows here, only keys and values get every
    /// row.
    fn project_apart(&self, x: &Array, norm: Option<&Norm>, step: &Step) -> Result<Vec<Array>> {
        let x = &normed(x, norm)?;
        let output_rows = step.output_rows(x)?;
        let cached = if self.spec.values_are_keys { 1..2 } else { 1..3 };
        let project = |(index, linear): (usize, &Linear)| {
            linear.forward(if cached.contains(&index) { x } else { &output_rows }, &step.lora())
        };
        self.projections.parts.iter().enumerate().map(project).collect()
    }
}

/// Queries and keys, then the values and the output gate if the layer projects those.
pub(crate) fn load_projections(spec: &AttentionSpec, weights: &Weights) -> Result<FusedLinear> {
    let queries = spec.heads * spec.head_dim;
    let keys = spec.kv_heads * spec.head_dim;
    let projection = |name: &str, outputs: i32| {
        UnloadedLinear::find(&weights.at(name), spec.width, outputs, spec.qkv_bias)
    };
    if weights.has("qkv_proj.weight") && spec.output_gate.is_none() && !spec.values_are_keys {
        let whole = projection("qkv_proj", queries + 2 * keys)?.load(weights)?;
        return FusedLinear::split(whole, [queries, keys, keys]);
    }
    let (query, gate) = match spec.output_gate {
        None => (projection("q_proj", queries)?, None),
        Some(OutputGate::WithQueries) => {
            let both = projection("q_proj", 2 * queries)?;
            let [query, gate] = both.deinterleave(spec.heads, [spec.head_dim; 2])?;
            (query, Some(gate))
        }
        Some(gate) => {
            let logits = gate.width(spec.heads, spec.head_dim);
            let gate = UnloadedLinear::find(&weights.at("g_proj"), spec.width, logits, false)?;
            (projection("q_proj", queries)?, Some(gate))
        }
    };
    let mut parts = vec![query, find_keys(spec, weights)?];
    if !spec.values_are_keys {
        parts.push(projection("v_proj", keys)?);
    }
    parts.extend(gate);
    FusedLinear::join(parts, weights)
}

/// The key projection. If it alone lacks a bias it gets one of zeros, so that it can be joined to the others.
pub(super) fn find_keys(spec: &AttentionSpec, weights: &Weights) -> Result<UnloadedLinear> {
    let (outputs, has_bias) = (spec.kv_heads * spec.head_dim, spec.qkv_bias && !spec.unbiased_keys);
    let mut keys = UnloadedLinear::find(&weights.at("k_proj"), spec.width, outputs, has_bias)?;
    if spec.qkv_bias && !has_bias {
        keys.bias = Some(ops::zeros_dtype(&[outputs], weights.dtype())?);
    }
    Ok(keys)
}
