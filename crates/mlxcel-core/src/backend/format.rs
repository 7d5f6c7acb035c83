//! The ways in which MLX quantises a matrix.

use std::ffi::CStr;
use std::fmt;

use mlx_rs::Array;

use super::Hadamard;
use crate::{Config, Result};

/// MLX's quantisation modes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Mode {
    Affine,
    Mxfp4,
    Mxfp8,
    Nvfp4,
}

impl Mode {
    const ALL: [Self; 4] = [Self::Affine, Self::Mxfp4, Self::Mxfp8, Self::Nvfp4];

    pub fn name(self) -> &'static CStr {
        match self {
            Self::Affine => c"affine",
            Self::Mxfp4 => c"mxfp4",
            Self::Mxfp8 => c"mxfp8",
            Self::Nvfp4 => c"nvfp4",
        }
    }

    /// The bit widths and group sizes of this mode, the default first.
    fn choices(self) -> (&'static [i32], &'static [i32]) {
        match self {
            Self::Affine => (&[4, 2, 3, 5, 6, 8], &[64, 32, 128]),
            Self::Mxfp4 => (&[4], &[32]),
            Self::Mxfp8 => (&[8], &[32]),
            Self::Nvfp4 => (&[4], &[16]),
        }
    }
}

/// A quantisation format. `group` is the number of weights that share a scale.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Format {
    pub mode: Mode,
    pub bits: i32,
    pub group: i32,
}

impl Format {
    pub const MXFP4: Self = Self { mode: Mode::Mxfp4, bits: 4, group: 32 };
    pub const MXFP8: Self = Self { mode: Mode::Mxfp8, bits: 8, group: 32 };
    pub const NVFP4: Self = Self { mode: Mode::Nvfp4, bits: 4, group: 16 };
    /// The affine mode's group sizes, the largest first.
    pub const AFFINE_GROUPS: [i32; 3] = [128, 64, 32];

    pub fn read(config: &Config) -> Result<Self> {
        let name = config.optional::<String>("mode")?.unwrap_or_else(|| "affine".into());
        let mode = Mode::ALL.into_iter().find(|mode| mode.name().to_bytes() == name.as_bytes());
        let mode = mode.ok_or_else(|| config.unsupported("mode"))?;
        let one_of = |key: &str, choices: &[i32]| match config.optional(key)?.unwrap_or(choices[0])
        {
            value if choices.contains(&value) => Ok(value),
            _ => Err(config.unsupported(key)),
        };
        let (bits, groups) = mode.choices();
        Ok(Self { mode, bits: one_of("bits", bits)?, group: one_of("group_size", groups)? })
    }

    /// Every format that MLX has.
    pub fn all() -> impl Iterator<Item = Self> {
        Mode::ALL.into_iter().flat_map(|mode| {
            let (bits, groups) = mode.choices();
            let with_group = move |&group| bits.iter().map(move |&bits| Self { mode, bits, group });
            groups.iter().flat_map(with_group)
        })
    }

    /// This format with the largest group size, up to its present one, that divides rows of
    /// `inputs` weights.
    pub fn fitted_to(self, inputs: i32) -> Option<Self> {
        let smaller = self.mode.choices().1.iter().filter(|&&group| group <= self.group);
        let formats = smaller.map(|&group| Self { group, ..self });
        formats.filter(|format| format.widths(inputs).is_some()).max_by_key(|format| format.group)
    }

    /// The widths of the packed values and of the scales, for rows of `inputs` weights.
    pub fn widths(self, inputs: i32) -> Option<[i32; 2]> {
        let bits = i64::from(inputs) * i64::from(self.bits);
        (inputs % self.group == 0 && bits % 32 == 0)
            .then_some([(bits / 32) as i32, inputs / self.group])
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{}-bit {}, group {}",
            self.bits,
            self.mode.name().to_string_lossy(),
            self.group
        )
    }
}

/// The scales and biases that dequantise packed codes.
#[derive(Clone)]
pub(crate) struct Packing {
    pub scales: Array,
    /// Present in the affine mode only.
    pub biases: Option<Array>,
    /// A second level of scales, as nvfp4 has: a factor for each row, `[.., out, 1]`. Kernels ignore it.
    pub row_scales: Option<Array>,
    /// The rotation that inputs need before they meet the codes. Kernels ignore it.
    pub hadamard: Option<Hadamard>,
    pub format: Format,
}

impl Packing {
    pub fn affine(scales: Array, biases: Array, format: Format) -> Self {
        Self { scales, biases: Some(biases), row_scales: None, hadamard: None, format }
    }
}
