//! The delta rule on some rows of one head's recurrent state, which is called its memory here.

use crate::panel::{self, COLUMNS, Strided, transpose_into};

/// One feature of a key, for [`COLUMNS`] rows. Each row goes through time on its own, so with a lane
/// for each, no sum crosses a vector.
pub(super) type Cells = [f32; COLUMNS];

#[inline(always)]
pub(super) fn recall(state: &[Cells], key: &[f32]) -> Cells {
    let mut recalled = [0.0; COLUMNS];
    for (cells, key) in state.iter().zip(key) {
        for row in 0..COLUMNS {
            recalled[row] = key.mul_add(cells[row], recalled[row]);
        }
    }
    recalled
}

/// Updates the state with one token, given the decay of each feature. Returns what the new state recalls for its query, and for the next key.
#[inline(always)]
pub(super) fn advance(
    state: &mut [Cells],
    decays: impl Iterator<Item = f32>,
    update: Cells,
    vectors: [&[f32]; 3],
) -> [Cells; 2] {
    let [key, query, next_key] = vectors;
    let (mut answer, mut recalled) = ([0.0; COLUMNS], [0.0; COLUMNS]);
    for ((cells, decay), ((&key, &query), &next_key)) in
        state.iter_mut().zip(decays).zip(key.iter().zip(query).zip(next_key))
    {
        for row in 0..COLUMNS {
            cells[row] = key.mul_add(update[row], decay * cells[row]);
            answer[row] = query.mul_add(cells[row], answer[row]);
            recalled[row] = next_key.mul_add(cells[row], recalled[row]);
        }
    }
    [answer, recalled]
}

/// Loads the state from `[rows, size]`, and prefetches the rows that follow.
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn load(state: &mut [Cells], rows: &[f32]) {
    let size = state.len();
    let stored = Strided::new(rows, size);
    stored.prefetch(rows.len() / size, 0, COLUMNS, size);
    transpose_into(state.as_flattened_mut(), stored, rows.len() / size, size);
}

/// Stores the state as `[rows, size]`.
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn store(state: &[Cells], rows: &mut [f32]) {
    let size = state.len();
    Strided::new(rows, size).prefetch(rows.len() / size, 0, COLUMNS, size);
    let mut square = [0.0; COLUMNS * COLUMNS];
    for (first, cells) in (0..).step_by(COLUMNS).zip(state.chunks(COLUMNS)) {
        transpose_into(
            &mut square,
            Strided::new(cells.as_flattened(), COLUMNS),
            cells.len(),
            COLUMNS,
        );
        for (row, part) in rows.chunks_exact_mut(size).zip(square.chunks_exact(COLUMNS)) {
            panel::copy(&mut row[first..first + cells.len()], part);
        }
    }
}
