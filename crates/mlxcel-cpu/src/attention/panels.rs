//! One block of keys and values, as the panels that the register tile multiplies.

use crate::lanes::Scalar;
use crate::panel::{COLUMNS, Panel, pair_rows_into};
use crate::tile::Products;

/// Keys are transposed in the type that they are stored in, a panel at a time as they are first needed.
pub(super) struct KeyPanels<'a> {
    pub keys: Panel<'a>,
    /// The number of keys, and their width.
    pub size: [usize; 2],
    pub room: &'a mut [f32],
    /// If not, each panel is written over the last, and so stays in the L1 cache.
    pub is_read_again: bool,
    pub prefetches: bool,
    /// How many keys have been transposed.
    pub transposed: usize,
}

impl KeyPanels<'_> {
    /// The keys from `first` on, as `[width, COLUMNS]`. Panels are first asked for in order.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    pub fn from(&mut self, first: usize) -> Panel<'_> {
        let ([count, width], scalar) = (self.size, self.keys.scalar);
        let start = if self.is_read_again { first * width * scalar.bytes() / 4 } else { 0 };
        let panel = &mut self.room[start..];
        if first == self.transposed {
            self.transposed += COLUMNS;
            if self.prefetches {
                self.keys.prefetch(self.transposed..self.transposed + COLUMNS, width);
            }
            self.keys.from(first, 0).transpose_into(panel, COLUMNS.min(count - first), width);
        }
        Panel::packed(panel, COLUMNS, scalar)
    }
}

/// Values are multiplied where they lie, but for columns that need padding or pairing.
pub(super) struct ValuePanels<'a> {
    values: Panel<'a>,
    /// The first column that is in `copies`.
    first_copied: usize,
    /// A panel for each [`COLUMNS`] columns, one after another.
    copies: Panel<'a>,
    rows_per_copy: usize,
}

impl<'a> ValuePanels<'a> {
    /// `room` must hold the values with their width padded, as `f32`.
    #[inline(always)]
    pub fn new(
        values: Panel<'a>,
        [count, width]: [usize; 2],
        products: Products,
        room: &'a mut [f32],
    ) -> Self {
        let (whole, size) = (width / COLUMNS * COLUMNS, values.scalar.bytes());
        let (padded, pairs) = room.split_at_mut(count * COLUMNS * size / 4);
        if whole < width {
            let used = (width - whole) * size;
            for (row, out) in
                bytemuck::cast_slice_mut(padded).chunks_exact_mut(COLUMNS * size).enumerate()
            {
                out[..used].copy_from_slice(&values.from(row, whole).bytes.values[..used]);
            }
        }
        let copies = Panel::packed(padded, COLUMNS, values.scalar);
        let single = Self { values, first_copied: whole, copies, rows_per_copy: count };
        if products == Products::Single {
            return single;
        }
        let rows_per_copy = count.div_ceil(2);
        for column in (0..width).step_by(COLUMNS) {
            pair_rows_into(&mut pairs[column * rows_per_copy..], single.from(column).bytes, count);
        }
        Self {
            values,
            first_copied: 0,
            copies: Panel::packed(pairs, COLUMNS, Scalar::F32),
            rows_per_copy,
        }
    }

    /// The values from column `first` on, as `[keys, COLUMNS]`.
    #[inline(always)]
    pub fn from(&self, first: usize) -> Panel<'a> {
        match first.checked_sub(self.first_copied) {
            Some(copied) => self.copies.from(copied / COLUMNS * self.rows_per_copy, 0),
            None => self.values.from(0, first),
        }
    }
}
