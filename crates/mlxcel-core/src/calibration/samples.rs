//! The rows that went into each matrix of a linear layer.

use mlx_rs::{Array, Dtype};

use crate::backend::ops::{cast, join, narrow, select_rows};
use crate::backend::sharing;
use crate::weights::Input;
use crate::{Error, Result};

/// An expert's rows from several passes are joined up to this many, since small products are slow.
const PIECE_ROWS: i32 = 2048;

/// The inputs of a linear layer, which has one matrix or a stack of them.
pub(super) struct Samples {
    /// For each matrix, the passes in which it had rows.
    by_matrix: Vec<Vec<Rows>>,
}

struct Rows {
    /// `[rows, in]`.
    of_pass: Array,
    /// The rows that chose this expert. `None` is all of them.
    chosen: Option<Vec<i32>>,
}

impl Samples {
    /// Computes `inputs`, a pass at a time, for a layer of so many `matrices`.
    pub fn new(inputs: Vec<Input>, matrices: i32) -> Result<Self> {
        let mut by_matrix = Vec::from_iter((0..matrices).map(|_| Vec::new()));
        for Input { x, experts } in inputs {
            sharing::eval([&x].into_iter().chain(&experts), 0)?;
            let as_rows = |x: &Array| x.reshape(&[-1, x.dim(-1)]);
            let Some(experts) = experts else {
                for (matrix, passes) in (0..).zip(&mut by_matrix) {
                    // A stack without experts has a matrix for each head, and heads may share their input.
                    let has_heads = matrices > 1 && x.dim(-3) > 1;
                    let own = if has_heads { &narrow(&x, -3, matrix..matrix + 1)? } else { &x };
                    passes.push(Rows { of_pass: as_rows(own)?, chosen: None });
                }
                continue;
            };
            let mut chosen = vec![Vec::new(); matrices as usize];
            let experts = cast(&experts, Dtype::Uint32)?.contiguous()?.to_vec_exact::<u32>()?;
            for (row, expert) in (0..).zip(experts) {
                chosen[expert as usize].push(row);
            }
            let of_pass = as_rows(&x)?;
            for (passes, rows) in by_matrix.iter_mut().zip(chosen) {
                if !rows.is_empty() {
                    passes.push(Rows { of_pass: of_pass.clone(), chosen: Some(rows) });
                }
            }
        }
        Ok(Self { by_matrix })
    }

    pub fn matrices(&self) -> usize {
        self.by_matrix.len()
    }

    /// The rows of one matrix, in lazy pieces of `[rows, in]`.
    pub fn of(&self, matrix: usize) -> Result<Vec<Array>> {
        let mut pieces: Vec<Vec<Array>> = Vec::new();
        let mut room = 0;
        for Rows { of_pass, chosen } in &self.by_matrix[matrix] {
            let rows = match chosen {
                Some(chosen) => select_rows(of_pass, 0, chosen)?,
                None => of_pass.clone(),
            };
            room -= rows.dim(0);
            match pieces.last_mut().filter(|_| room >= 0) {
                Some(piece) => piece.push(rows),
                None => {
                    room = PIECE_ROWS - rows.dim(0);
                    pieces.push(vec![rows]);
                }
            }
        }
        pieces.iter().map(|parts| join(parts, 0)).collect()
    }
}

/// Computes `x`, and hands its values to `read` as `f32`, row by row.
pub(super) fn with_floats<T>(x: &Array, read: impl FnOnce(&[f32]) -> T) -> Result<T> {
    let floats = cast(x, Dtype::Float32)?.contiguous()?;
    floats.eval()?;
    Ok(read(floats.try_as_slice().map_err(Error::model)?))
}
