//! Rounding to 16-bit floats.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use half::f16;
use mlx_rs::{Array, Dtype};

use crate::buffer::Buffer;
use crate::{Cpu, Result, pool};

impl Cpu {
    /// `x` in `dtype`. MLX rounds to a 16-bit float in software, and this does it with vectors.
    pub fn convert(self, x: &Array, dtype: Dtype) -> Result<Array> {
        match (x.dtype(), dtype) {
            (from, to) if from == to => Ok(x.clone()),
            (Dtype::Float32, Dtype::Float16 | Dtype::Bfloat16) if x.ndim() > 0 => {
                let outputs = [(x.shape(), dtype)];
                self.launch_typed(c"Convert", kernel, dtype, &[x], outputs).map(|[rounded]| rounded)
            }
            _ => x.as_dtype(dtype),
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn kernel(&dtype: &Dtype, inputs: &[Buffer], outputs: &mut [&mut [u8]]) {
    let (x, width) = (inputs[0].rows(), inputs[0].width());
    pool::for_each_costly_row(outputs[0], 2 * width, width, |row, out| {
        store(dtype, x.row(row), out)
    });
}

/// Writes `values` to `out` in `dtype`, each rounded to the nearest.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub(crate) fn store(dtype: Dtype, values: &[f32], out: &mut [u8]) {
    match dtype {
        Dtype::Float16 => {
            let (blocks, rest) = values.as_chunks::<8>();
            let (out, out_rest) = out.split_at_mut(16 * blocks.len());
            for (block, out) in blocks.iter().zip(out.as_chunks_mut::<16>().0) {
                // SAFETY: the block has 8 floats, and `out` has room for 8 halves.
                unsafe {
                    let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_loadu_ps(
                        block.as_ptr(),
                    ));
                    _mm_storeu_si128(out.as_mut_ptr().cast(), halves);
                }
            }
            for (&value, out) in rest.iter().zip(out_rest.as_chunks_mut().0) {
                *out = f16::from_f32(value).to_le_bytes();
            }
        }
        Dtype::Bfloat16 => {
            for (&value, out) in values.iter().zip(out.as_chunks_mut().0) {
                // Without the branch of `bf16::from_f32`, this is vectorised.
                let bits = value.to_bits();
                let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
                let rounded = if value.is_nan() { bits | 1 << 22 } else { nearest };
                *out = ((rounded >> 16) as u16).to_le_bytes();
            }
        }
        _ => out.copy_from_slice(bytemuck::cast_slice(values)),
    }
}

/// Rounds `values` to `bf16`, two to a word of `out`. An odd last value is paired with zero.
#[inline]
pub(crate) fn round_to_pairs(cpu: Cpu, values: &[f32], out: &mut [f32]) {
    assert!(cpu.has_bf16() && out.len() >= values.len().div_ceil(2));
    // SAFETY: by the assertion.
    unsafe { round_to_pairs_with_avx512(values, out) }
}

/// # Safety
/// The processor has the features, and `out` has a word for every two values.
#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn round_to_pairs_with_avx512(values: &[f32], out: &mut [f32]) {
    let first = |count: usize| ((1_u32 << count.min(16)) - 1) as u16;
    for (index, block) in values.chunks(32).enumerate() {
        // SAFETY: by the contract, and the masks keep each access within its slice.
        unsafe {
            let low = _mm512_maskz_loadu_ps(first(block.len()), block.as_ptr());
            let high = _mm512_maskz_loadu_ps(
                first(block.len().saturating_sub(16)),
                block.as_ptr().wrapping_add(16),
            );
            let pairs = std::mem::transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(high, low));
            _mm512_mask_storeu_ps(
                out.as_mut_ptr().add(16 * index),
                first(block.len().div_ceil(2)),
                pairs,
            );
        }
    }
}
