//! [`Kernels`] on top of MLX's operations.

use std::rc::Rc;

use mlx_rs::{Array, Dtype, fast, ops};

use super::{activation, attention, scan, sinkhorn, sparse};
use crate::Result;
use crate::backend::ops::{cast, merge_heads};
use crate::backend::{
    Activation, AttentionOptions, Device, Filter, Hadamard, Kernels, Matrix, Positions, Projection,
    Rotation, Scan, Visible,
};

pub(crate) struct MlxKernels {
    compiles: bool,
}

impl MlxKernels {
    /// Compiles on Metal only. On a CPU, MLX needs a C++ compiler at run time for that.
    pub const DEFAULT: Self = Self { compiles: Device::CURRENT.is_metal() };
    pub const COMPILED: Self = Self { compiles: true };
}

impl Kernels for MlxKernels {
    fn name(&self) -> &'static str {
        "mlx"
    }

    fn threads(&self) -> Option<usize> {
        None
    }

    fn is_mlx(&self) -> bool {
        true
    }

    fn compiles(&self) -> bool {
        self.compiles
    }

    fn fastest_dtype(&self, checkpoint: Dtype) -> Dtype {
        checkpoint
    }

    fn weight_dtype(&self, _stored: Dtype, activations: Dtype) -> Dtype {
        activations
    }

    fn arrange(&self, matrix: Matrix) -> Result<Rc<dyn Projection>> {
        Ok(Rc::new(matrix))
    }

    fn rms_norm(&self, x: &Array, weight: Option<&Array>, epsilon: f32) -> Result<Array> {
        Ok(fast::rms_norm(x, weight, epsilon)?)
    }

    fn layer_norm(
        &self,
        x: &Array,
        weight: &Array,
        bias: Option<&Array>,
        epsilon: f32,
    ) -> Result<Array> {
        Ok(fast::layer_norm(x, weight, bias, epsilon)?)
    }

    fn hadamard(&self, x: &Array, hadamard: &Hadamard) -> Result<Array> {
        let [signed] = <dyn Kernels>::elementwise(
            self,
            (),
            [x, &hadamard.signs],
            [],
            |(), [x, signs], []| Ok([x.multiply(signs)?]),
        )?;
        cast(&hadamard.transform(&signed)?, x.dtype())
    }

    fn activate(&self, activation: Activation, x: &Array, factor: Option<&Array>) -> Result<Array> {
        let [y] = <dyn Kernels>::elementwise(self, activation, [x], [factor], activation::times)?;
        Ok(y)
    }

    fn rope(&self, x: &Array, rotation: &Rotation, positions: &Positions) -> Result<Array> {
        let Rotation { periods, interleaved, .. } = rotation;
        let width = 2 * periods.dim(0);
        let Some(offsets) = &positions.offsets else {
            return Ok(fast::rope(
                x,
                width,
                *interleaved,
                None,
                1.0,
                positions.values[0],
                periods,
            )?);
        };
        // MLX takes an offset for each batch row, so each token becomes a batch row.
        let by_token = x.swap_axes(0, 2)?;
        let rotated =
            fast::rope_dynamic(by_token, width, *interleaved, None, 1.0, offsets, periods)?;
        Ok(rotated.swap_axes(0, 2)?)
    }

    fn attention(
        &self,
        queries: &Array,
        kv: &[Matrix; 2],
        options: &AttentionOptions,
        visible: Visible,
    ) -> Result<Array> {
        merge_heads(&match visible {
            Visible::Chosen(chosen) => sparse::attend(queries, kv, options, chosen)?,
            _ => attention::run(queries, kv, options, visible)?,
        })
    }

    fn top_keys(
        &self,
        queries_and_keys: [&Array; 2],
        weights: Option<&Array>,
        counts: &[i32],
        budget: i32,
    ) -> Result<Array> {
        sparse::top_keys(self, queries_and_keys, weights, counts, budget)
    }

    fn sinkhorn(&self, logits: &Array, rounds: i32, epsilon: f32) -> Result<Array> {
        sinkhorn::run(self, logits, rounds, epsilon)
    }

    fn conv2d(&self, x: &Array, weight: &Array, stride: i32) -> Result<Array> {
        let mut x = x.clone();
        let mut padding = weight.dim(1) / 2;
        // MLX's CPU build writes out of bounds where the padding is wider than the picture.
        if x.dim(1).min(x.dim(2)) <= padding {
            let edges = (padding, padding);
            (x, padding) = (ops::pad(&x, &[(0, 0), edges, edges, (0, 0)], None, None)?, 0);
        }
        Ok(ops::conv2d(
            &x,
            weight,
            (stride, stride),
            (padding, padding),
            (1, 1),
            x.dim(3) / weight.dim(3),
        )?)
    }

    fn depthwise_conv(&self, x: &Array, taps: &Array) -> Result<Array> {
        Ok(ops::conv1d(x, taps, 1, 0, 1, x.dim(2))?)
    }

    fn selective_scan(&self, scan: &Scan, state: &Array) -> Result<[Array; 2]> {
        scan::run(self, scan, state)
    }

    fn log_sum_exp(&self, x: &Array) -> Result<Array> {
        Ok(cast(x, Dtype::Float32)?.logsumexp_axis(-1, true)?)
    }

    fn argmax(&self, x: &Array) -> Result<Array> {
        Ok(ops::indexing::argmax_axis(x, -1, true)?)
    }

    fn max(&self, x: &Array) -> Result<Array> {
        cast(&x.max_axis(-1, true)?, Dtype::Float32)
    }

    fn mask(&self, logits: &Array, allowed: &Array) -> Result<Array> {
        super::filter::mask(logits, allowed)
    }

    fn temper(&self, logits: &Array, best: &Array, filters: &[Filter]) -> Result<Array> {
        super::filter::temper(self, logits, best, filters)
    }
}
