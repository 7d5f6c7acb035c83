//! [`Kernels`] on top of `mlxcel-cpu`.

use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use mlx_rs::{Array, Dtype};
use mlxcel_cpu::{Cpu, Operands, Scoring, Tiled, Tiler, Weight};

use super::{
    Activation, AttentionOptions, Before, Chosen, DeltaLayer, EmptyStack, Filter, Fusion,
    HeadsSpec, Kernels, LowRank, MlxKernels, Positions, Projection, Rotation, Scan, TILE_ROWS,
    Tiling, Visible,
};
use crate::Result;
use crate::backend::ops::{cast, count_to};
use crate::backend::{Hadamard, Matrix, Mode};

pub(super) struct CpuKernels {
    pub cpu: Cpu,
    pub rounding: Rounding,
}

/// What may be rounded for speed. Each level includes those before it.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Rounding {
    Nothing,
    /// Activations go to 8 bits for a matmul with quantised weights, and to 16 for the KV cache of a
    /// model whose weights have no more.
    LanguageModel,
    /// Both operands of attention's matmuls go to `bf16`, as do activations for weights of that type.
    Tower,
}

pub(super) fn detect(may_round: bool) -> Option<&'static CpuKernels> {
    with_rounding(if may_round { Rounding::LanguageModel } else { Rounding::Nothing })
}

fn with_rounding(rounding: Rounding) -> Option<&'static CpuKernels> {
    static DETECTED: LazyLock<Option<[CpuKernels; 3]>> = LazyLock::new(|| {
        let levels = [Rounding::Nothing, Rounding::LanguageModel, Rounding::Tower];
        Cpu::detect().map(|cpu| levels.map(|rounding| CpuKernels { cpu, rounding }))
    });
    Some(&DETECTED.as_ref()?[rounding as usize])
}

fn as_weight(matrix: &Matrix) -> Weight<'_> {
    let packing = matrix.packing.as_ref().map(|packing| mlxcel_cpu::Packing {
        mode: match packing.format.mode {
            Mode::Affine => mlxcel_cpu::Mode::Affine,
            Mode::Mxfp4 => mlxcel_cpu::Mode::Mxfp4,
            Mode::Mxfp8 => mlxcel_cpu::Mode::Mxfp8,
            Mode::Nvfp4 => mlxcel_cpu::Mode::Nvfp4,
        },
        scales: &packing.scales,
        biases: packing.biases.as_ref(),
        bits: packing.format.bits,
        group: packing.format.group,
    });
    Weight { values: &matrix.values, packing }
}

fn as_low_rank(adapter: &LowRank) -> mlxcel_cpu::LowRank<&Array> {
    let blocks = adapter.blocks.iter().map(|block| [block.ranks.clone(), block.outputs.clone()]);
    mlxcel_cpu::LowRank {
        down: &adapter.down,
        up: &adapter.up,
        blocks: blocks.collect(),
        affine: adapter.affine.as_ref().map(<[Array; 2]>::each_ref),
    }
}

struct TiledMatrix {
    tiled: Tiled,
    rounding: Rounding,
}

impl TiledMatrix {
    fn operands(&self) -> Operands<'_> {
        Operands {
            may_round: self.rounding > Rounding::Nothing,
            may_use_bf16: self.rounding == Rounding::Tower,
            ..Operands::default()
        }
    }
}

impl Projection for TiledMatrix {
    fn multiply(&self, x: &Array, bias: Option<&Array>) -> Result<Array> {
        let mut heads = None;
        if let Some(count) = self.tiled.stack() {
            let column = count_to(count as i32).expand_dims(1)?;
            heads = Some(mlx_rs::ops::broadcast_to(column, &x.shape()[..x.ndim() - 1])?);
        }
        Ok(self.tiled.multiply(x, Operands { bias, choices: heads.as_ref(), ..self.operands() })?)
    }

    fn multiply_fused(
        &self,
        x: &Array,
        bias: Option<&Array>,
        fusion: Fusion,
    ) -> Option<Result<Array>> {
        // Types narrower than `f32` round between operations, so fusing would change their results.
        let gains = x.dtype() == Dtype::Float32;
        let before = match fusion.before {
            Before::Nothing => mlxcel_cpu::Before::Nothing,
            Before::RmsNorm(weight, epsilon) => mlxcel_cpu::Before::RmsNorm(weight, epsilon),
            Before::Gate(activation) => mlxcel_cpu::Before::Gate(activation),
        };
        let operands = Operands { before, bias, residual: fusion.residual, ..self.operands() };
        gains.then(|| Ok(self.tiled.multiply(x, operands)?))
    }

    fn multiply_chosen(&self, x: &Array, chosen: Chosen) -> Result<Array> {
        Ok(self
            .tiled
            .multiply(x, Operands { choices: Some(chosen.matrices()), ..self.operands() })?)
    }

    fn rows(&self, ids: &Array, dtype: Dtype) -> Result<Array> {
        cast(&self.tiled.rows(&cast(ids, Dtype::Uint32)?)?, dtype)
    }

    fn outputs(&self, range: Range<i32>) -> Result<Rc<dyn Projection>> {
        let tiled = self.tiled.outputs(range.start as usize..range.end as usize)?;
        Ok(Rc::new(Self { tiled, ..*self }))
    }

    fn arrays(&self) -> Vec<&Array> {
        vec![self.tiled.array()]
    }
}

const _: () = assert!(TILE_ROWS.is_multiple_of(Tiler::ROWS));

impl Tiling for Tiler {
    fn bytes_of(&self, address: usize, matrix: usize, rows: Range<usize>) -> Range<usize> {
        self.bytes_of(address, matrix, rows)
    }

    fn fill(&self, stored: &[&[u8]], rows: usize, tiles: &mut [u8]) {
        self.fill(stored, rows, tiles);
    }
}

impl CpuKernels {
    fn rounds_for(&self, checkpoint: Dtype) -> bool {
        self.rounding > Rounding::Nothing && checkpoint != Dtype::Float32
    }
}

impl Kernels for CpuKernels {
    fn name(&self) -> &'static str {
        self.cpu.name()
    }

    fn threads(&self) -> Option<usize> {
        Some(mlxcel_cpu::threads())
    }

    fn is_mlx(&self) -> bool {
        false
    }

    fn fastest_dtype(&self, _checkpoint: Dtype) -> Dtype {
        Dtype::Float32
    }

    fn weight_dtype(&self, stored: Dtype, _activations: Dtype) -> Dtype {
        stored
    }

    fn for_tower(&self, checkpoint: Dtype) -> Option<&'static dyn Kernels> {
        let gains =
            self.rounds_for(checkpoint) && checkpoint == Dtype::Bfloat16 && self.cpu.has_bf16();
        Some(with_rounding(Rounding::Tower).filter(|_| gains)?)
    }

    fn kv_dtype(&self, activations: Dtype, checkpoint: Dtype) -> Dtype {
        // `f16` keeps three more bits than `bf16`, and keys and values come from normed inputs.
        if self.rounds_for(checkpoint) { Dtype::Float16 } else { activations }
    }

    fn cast(&self, x: &Array, dtype: Dtype) -> Result<Array> {
        Ok(self.cpu.convert(x, dtype)?)
    }

    fn write_entries(
        &self,
        buffers: &[Array],
        entries: &[Array],
        start: i32,
    ) -> Result<Vec<Array>> {
        Ok(self.cpu.write_entries(buffers, entries, start)?)
    }

    fn join_entries(&self, parts: &[Array], room: i32) -> Option<Result<Array>> {
        Some(self.cpu.join_entries(parts, room).map_err(Into::into))
    }

    fn arrange(&self, matrix: Matrix) -> Result<Rc<dyn Projection>> {
        let tiled = self.cpu.tile(as_weight(&matrix))?;
        Ok(Rc::new(TiledMatrix { tiled, rounding: self.rounding }))
    }

    fn empty_stack(&self, zeros: Matrix) -> Result<EmptyStack> {
        let (tiled, tiler) = self.cpu.empty_tiles(as_weight(&zeros))?;
        Ok((Rc::new(TiledMatrix { tiled, rounding: self.rounding }), Some(Box::new(tiler))))
    }

    fn add_low_rank(
        &self,
        base: &Array,
        x: &Array,
        adapters: &[Option<&LowRank>],
        row_adapters: Arc<[Option<usize>]>,
        outputs: &Range<i32>,
    ) -> Option<Result<Array>> {
        let adapters = adapters.iter().map(|adapter| adapter.map(as_low_rank)).collect();
        let adapted =
            self.cpu.add_low_rank(base, x, adapters, row_adapters, outputs.start as usize);
        Some(adapted.map_err(Into::into))
    }

    fn rms_norm(&self, x: &Array, weight: Option<&Array>, epsilon: f32) -> Result<Array> {
        Ok(self.cpu.rms_norm(x, weight, epsilon)?)
    }

    fn layer_norm(
        &self,
        x: &Array,
        weight: &Array,
        bias: Option<&Array>,
        epsilon: f32,
    ) -> Result<Array> {
        Ok(self.cpu.layer_norm(x, weight, bias, epsilon)?)
    }

    fn hadamard(&self, x: &Array, hadamard: &Hadamard) -> Result<Array> {
        Ok(self.cpu.hadamard(x, &hadamard.signs, hadamard.block as usize)?)
    }

    fn activate(&self, activation: Activation, x: &Array, factor: Option<&Array>) -> Result<Array> {
        Ok(self.cpu.activate(activation, x, factor)?)
    }

    fn rope(&self, x: &Array, rotation: &Rotation, positions: &Positions) -> Result<Array> {
        Ok(self.cpu.rope(
            x,
            rotation.frequencies.clone(),
            rotation.interleaved,
            positions.values.clone(),
        )?)
    }

    fn rotated_heads(
        &self,
        x: &Array,
        HeadsSpec { counts, norms, kv_dtype }: HeadsSpec,
        rotation: &Rotation,
        positions: &Positions,
    ) -> Option<Result<[Array; 3]>> {
        let (frequencies, positions) = (rotation.frequencies.clone(), positions.values.clone());
        (x.dtype() == Dtype::Float32).then(|| {
            Ok(self.cpu.rotated_heads(
                x,
                mlxcel_cpu::Heads { counts, norms, kv_dtype },
                frequencies,
                rotation.interleaved,
                positions,
            )?)
        })
    }

    fn attention(
        &self,
        queries: &Array,
        kv: &[Matrix; 2],
        options: &AttentionOptions,
        visible: Visible,
    ) -> Result<Array> {
        let AttentionOptions { scale, soft_cap, sinks, distance_bias, age_bias } = options;
        let visible = match visible {
            Visible::Ranges(ranges, origin) => mlxcel_cpu::Visible::Ranges(ranges, origin as usize),
            Visible::Chosen(chosen) => mlxcel_cpu::Visible::Chosen(chosen),
            Visible::Mask(..) => {
                return MlxKernels::DEFAULT.attention(queries, kv, options, visible);
            }
        };
        let may_use_bf16 = self.rounding == Rounding::Tower;
        let round = |x: &Matrix| x.map(|x| self.cast(x, Dtype::Bfloat16));
        let rounded = if may_use_bf16 { Some([round(&kv[0])?, round(&kv[1])?]) } else { None };
        let kv = rounded.as_ref().unwrap_or(kv).each_ref().map(as_weight);
        let scoring = Scoring { scale: *scale, soft_cap: *soft_cap, may_use_bf16 };
        let added = [sinks, distance_bias, age_bias].map(Option::as_ref);
        Ok(self.cpu.attention(queries, kv, scoring, added, visible)?)
    }

    fn top_keys(
        &self,
        [queries, keys]: [&Array; 2],
        weights: Option<&Array>,
        counts: &[i32],
        budget: i32,
    ) -> Result<Array> {
        Ok(self.cpu.top_keys(queries, keys, weights, counts, budget)?)
    }

    fn sinkhorn(&self, logits: &Array, rounds: i32, epsilon: f32) -> Result<Array> {
        Ok(self.cpu.sinkhorn(logits, rounds as usize, epsilon)?)
    }

    fn conv2d(&self, x: &Array, weight: &Array, stride: i32) -> Result<Array> {
        Ok(self.cpu.conv2d(x, weight, stride)?)
    }

    fn argmax(&self, x: &Array) -> Result<Array> {
        Ok(self.cpu.argmax(x)?)
    }

    fn depthwise_conv(&self, x: &Array, taps: &Array) -> Result<Array> {
        Ok(self.cpu.depthwise_conv(x, taps)?)
    }

    fn selective_scan(&self, Scan { x, dt, a, b, c }: &Scan, state: &Array) -> Result<[Array; 2]> {
        Ok(self.cpu.selective_scan([x, dt, a, b, c, state])?)
    }

    fn fused_delta(
        &self,
        layer: DeltaLayer,
        inputs: &[Array],
        state: &[Array],
    ) -> Option<Result<[Array; 3]>> {
        let DeltaLayer { taps, activation, length_epsilon, rates, dt_bias, decay_bound, norm } =
            layer;
        let layer = mlxcel_cpu::DeltaLayer {
            taps,
            activation,
            length_epsilon,
            rates,
            dt_bias,
            decay_bound,
            norm,
        };
        let ([x, beta, decay], [recent, memory]) = (inputs, state) else { return None };
        let run = || {
            let [y, next, memory] =
                self.cpu.gated_delta(layer, [x, beta, decay], [recent, memory])?;
            Ok([cast(&y, x.dtype())?, cast(&next, recent.dtype())?, memory])
        };
        // A convolution with one tap has an empty state, and the kernels take no empty array.
        (recent.size() > 0).then(run)
    }

    fn log_sum_exp(&self, x: &Array) -> Result<Array> {
        Ok(self.cpu.log_sum_exp(x)?)
    }

    fn max(&self, x: &Array) -> Result<Array> {
        Ok(self.cpu.max(x)?)
    }

    fn mask(&self, logits: &Array, allowed: &Array) -> Result<Array> {
        Ok(self.cpu.mask(logits, allowed)?)
    }

    fn temper(&self, logits: &Array, best: &Array, filters: &[Filter]) -> Result<Array> {
        let filter = |&Filter { top_k, top_p, min_p, temperature }| mlxcel_cpu::Filter {
            top_k,
            top_p,
            min_p,
            temperature,
        };
        Ok(self.cpu.temper(logits, best, filters.iter().map(filter).collect())?)
    }
}
