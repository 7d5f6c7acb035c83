//! What an adapter holds for one module, and the layouts of its two factors.

use super::config::Library;
use super::origin::TargetKind;
use super::tensor::Tensor;
use crate::Result;

#[derive(Default)]
pub(super) struct Module {
    pub rank: usize,
    pub scale: f32,
    pub a: Option<Tensor>,
    pub b: Option<Tensor>,
    /// DoRA's length of each row.
    pub magnitude: Option<Tensor>,
    /// A weight that replaces the base's, as PEFT's `modules_to_save` stores.
    pub weight: Option<Tensor>,
    /// A bias that replaces the base's.
    pub bias: Option<Tensor>,
    /// PEFT's `lora_bias`.
    pub b_bias: Option<Tensor>,
}

/// The update `upᵀ · down` to each of `count` matrices, where `count` is 1 except for experts. The
/// scale is multiplied into one of the two.
pub(super) struct Factors {
    pub rank: usize,
    /// `[count, rank, in]`.
    pub down: Vec<f32>,
    /// `[count, rank, out]`.
    pub up: Vec<f32>,
}

impl Module {
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.a, &self.b, &self.magnitude, &self.weight, &self.bias, &self.b_bias]
            .into_iter()
            .flatten()
    }

    /// Whether one factor is still zero, as at the start of training, so that the module changes
    /// nothing.
    pub fn is_untrained(&self) -> bool {
        let is_zero = |tensor: &Tensor| tensor.floats().iter().all(|value| *value == 0.0);
        self.a.iter().chain(&self.b).any(is_zero) && self.b_bias.iter().all(is_zero)
    }

    /// The factors for matrices of `outputs` by `inputs`. An embedding has an output for each token.
    pub fn factors(
        &self,
        library: Library,
        kind: TargetKind,
        [outputs, inputs]: [usize; 2],
    ) -> Result<Option<Factors>> {
        let (Some(a), Some(b)) = (&self.a, &self.b) else {
            return Ok(None);
        };
        let rank = self.rank;
        let by_rows = |tensor: &Tensor, width| Ok(tensor.expect(&[rank, width])?.floats());
        let by_columns = |tensor: &Tensor, width| -> Result<_> {
            Ok(gather(tensor.expect(&[width, rank])?, [1, rank, width], [0, 1, rank]))
        };
        let (down, mut up): (Result<_>, _) = match (library, kind) {
            (Library::Peft, TargetKind::Experts { count, .. }) => {
                let all = count * rank;
                let down = a.expect(&[all, inputs])?.floats();
                let up = b.expect(&[outputs, all])?;
                (Ok(down), gather(up, [count, rank, outputs], [1, count, all]))
            }
            (Library::MlxLm, TargetKind::Experts { count, .. }) => {
                let down = a.expect(&[count, rank, inputs])?.floats();
                let up = b.expect(&[count, outputs, rank])?;
                (Ok(down), gather(up, [count, rank, outputs], [outputs * rank, 1, rank]))
            }
            (Library::Peft, TargetKind::Embedding) => (by_columns(b, inputs), by_rows(a, outputs)?),
            (Library::MlxLm, TargetKind::Embedding) => {
                (by_rows(b, inputs), by_columns(a, outputs)?)
            }
            (Library::Peft, _) => (Ok(by_rows(a, inputs)?), by_columns(b, outputs)?),
            (Library::MlxLm, _) => (Ok(by_columns(a, inputs)?), by_rows(b, outputs)?),
        };
        up.iter_mut().for_each(|value| *value *= self.scale);
        if !up.iter().fold(true, |all, value| all & value.is_finite()) {
            return Err(b.invalid(format!("is not finite at a scale of {}", self.scale)));
        }
        Ok(Some(Factors { rank, down: down?, up }))
    }
}

/// The values of `tensor` as an array of `shape`, whose axes have these `strides` in it.
fn gather(tensor: &Tensor, shape: [usize; 3], strides: [usize; 3]) -> Vec<f32> {
    let stored = tensor.floats();
    let mut values = Vec::with_capacity(stored.len());
    for matrix in 0..shape[0] {
        for row in 0..shape[1] {
            let start = matrix * strides[0] + row * strides[1];
            values.extend((0..shape[2]).map(|column| stored[start + column * strides[2]]));
        }
    }
    values
}
