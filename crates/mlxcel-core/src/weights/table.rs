//! Loads a table that is only ever read by row, and so may stay on the disk.

use std::rc::Rc;

use mlx_rs::{Array, ops};

use super::Weights;
use crate::Result;
use crate::backend::ops::overwrite;
use crate::backend::{Matrix, Projection};
use crate::streaming::StoredMatrix;

/// The table of `module`, whose rows are those of the `parts` in turn: each a module, and its number of rows.
pub(crate) fn lookup_table(
    module: &Weights,
    parts: &[(Weights, i32)],
    width: i32,
) -> Result<Rc<dyn Projection>> {
    let rows: i32 = parts.iter().map(|(_, rows)| rows).sum();
    let unlike = || module.invalid("*", "is not stored in the same way in each of its parts");
    let mut taken = parts.iter().map(|(part, height)| part.table_part([*height, width], rows));
    let first = taken.next().ok_or_else(|| module.invalid("weight", "is missing"))??;
    if first.place.is_some() {
        let all: Result<Vec<_>> = [Ok(first)].into_iter().chain(taken).collect();
        let StoredMatrix { lazy, place, .. } = StoredMatrix::joined(&all?)?.ok_or_else(unlike)?;
        return module.leave_table(lazy, place.ok_or_else(unlike)?);
    }
    if parts.len() == 1 {
        return module.keep_as_stored(first.lazy);
    }
    // Each part is written into its place and freed, since the table may not fit in memory twice.
    let blank = |array: &Array| Ok(ops::zeros_dtype(&[rows, array.dim(1)], array.dtype())?);
    let (mut table, mut start) = (first.lazy.map(blank)?, 0);
    for part in [Ok(first)].into_iter().chain(taken) {
        let pair = [table, part?.lazy];
        let filled = Matrix::combine(&pair, |pair| overwrite(&pair[0], 0, start, &pair[1]))?;
        (table, start) = (filled.ok_or_else(unlike)?, start + pair[1].outputs());
        drop(pair);
        module.evaluate(table.arrays())?;
    }
    module.keep_as_stored(table)
}
