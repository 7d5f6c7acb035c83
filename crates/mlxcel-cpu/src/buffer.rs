//! Typed, bounds-checked views of the memory that MLX hands to a kernel.

#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ffi::c_void;
use std::slice;

use half::{bf16, f16};
use mlx_rs::Dtype;

pub(crate) const MAX_RANK: usize = 6;

/// An evaluated, non-empty array. Only `primitive.cpp` makes these.
#[repr(C)]
pub(crate) struct Buffer {
    data: *mut c_void,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
    dtype: u32,
    item_size: u32,
}

/// A type that MLX stores under the given tag.
pub(crate) trait Element: Copy {
    const DTYPE: Dtype;
}

impl Element for f32 {
    const DTYPE: Dtype = Dtype::Float32;
}

impl Element for bf16 {
    const DTYPE: Dtype = Dtype::Bfloat16;
}

impl Element for f16 {
    const DTYPE: Dtype = Dtype::Float16;
}

impl Element for u32 {
    const DTYPE: Dtype = Dtype::Uint32;
}

impl Buffer {
    pub fn address(&self) -> *mut c_void {
        self.data
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub fn dims<const N: usize>(&self) -> [usize; N] {
        self.shape().try_into().expect("the rank was checked at launch")
    }

    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// The length of the last axis.
    pub fn width(&self) -> usize {
        self.shape[self.rank - 1]
    }

    pub fn holds<T: Element>(&self) -> bool {
        self.dtype == T::DTYPE as u32
    }

    /// All elements in row-major order, copied only if they are not stored so.
    pub fn dense<T: Element>(&self) -> Cow<'_, [T]> {
        assert!(self.holds::<T>());
        self.dense_as()
    }

    /// Like [`Self::dense`], whatever the type.
    pub fn bytes(&self) -> Cow<'_, [u8]> {
        fn cast<T: bytemuck::Pod>(values: Cow<[T]>) -> Cow<[u8]> {
            match values {
                Cow::Borrowed(values) => Cow::Borrowed(bytemuck::cast_slice(values)),
                Cow::Owned(values) => Cow::Owned(bytemuck::cast_slice(&values).to_vec()),
            }
        }
        match self.item_size {
            1 => self.dense_as(),
            2 => cast::<u16>(self.dense_as()),
            _ => cast::<u32>(self.dense_as()),
        }
    }

    /// Private, since `T` must be a type for which any bits are valid.
    fn dense_as<T: Copy>(&self) -> Cow<'_, [T]> {
        let packed = self.packed_strides();
        let is_packed = (0..self.rank)
            .all(|axis| self.shape[axis] == 1 || self.strides[axis] == packed[axis] as isize);
        if is_packed { Cow::Borrowed(self.span(self.len())) } else { Cow::Owned(self.gather()) }
    }

    /// Like [`Self::dense`], widening half-precision values.
    pub fn dense_f32(&self) -> Cow<'_, [f32]> {
        if self.holds::<bf16>() {
            self.dense::<bf16>().iter().map(|value| value.to_f32()).collect()
        } else if self.holds::<f16>() {
            self.dense::<f16>().iter().map(|value| value.to_f32()).collect()
        } else {
            self.dense()
        }
    }

    /// The values as `f32` with a contiguous last axis. Slices and transposes are not copied.
    pub fn rows(&self) -> Rows<'_> {
        let strides = &self.strides[..self.rank];
        let in_place = self.holds::<f32>()
            && strides[self.rank - 1] == 1
            && strides.iter().all(|&stride| stride >= 0);
        if !in_place {
            return Rows {
                values: self.dense_f32(),
                shape: self.shape(),
                strides: self.packed_strides(),
            };
        }
        let strides = self.strides.map(|stride| stride as usize);
        let last: usize =
            self.shape().iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum();
        Rows { values: Cow::Borrowed(self.span(last + 1)), shape: self.shape(), strides }
    }

    fn packed_strides(&self) -> [usize; MAX_RANK] {
        let mut strides = [1; MAX_RANK];
        for axis in (1..self.rank).rev() {
            strides[axis - 1] = strides[axis] * self.shape[axis];
        }
        strides
    }

    fn span<T: Copy>(&self, len: usize) -> &[T] {
        assert_eq!(size_of::<T>(), self.item_size as usize);
        // SAFETY: the size is right, and both callers pass the distance to the array's last element.
        unsafe { slice::from_raw_parts(self.data.cast(), len) }
    }

    fn gather<T: Copy>(&self) -> Vec<T> {
        assert_eq!(size_of::<T>(), self.item_size as usize);
        let (width, step) = (self.width(), self.strides[self.rank - 1]);
        let mut values = Vec::with_capacity(self.len());
        for row in 0..self.len() / width {
            let (mut rest, mut start) = (row, 0);
            for axis in (0..self.rank - 1).rev() {
                start += (rest % self.shape[axis]) as isize * self.strides[axis];
                rest /= self.shape[axis];
            }
            // SAFETY: each offset is that of an index within the shape, by MLX's own strides.
            unsafe {
                let first = self.data.cast::<T>().offset(start);
                match step {
                    1 => values.extend_from_slice(slice::from_raw_parts(first, width)),
                    _ => values
                        .extend((0..width as isize).map(|column| *first.offset(column * step))),
                }
            }
        }
        values
    }
}

/// `f32` values whose last axis is contiguous.
pub(crate) struct Rows<'a> {
    values: Cow<'a, [f32]>,
    shape: &'a [usize],
    strides: [usize; MAX_RANK],
}

impl Rows<'_> {
    /// A row by its number in row-major order.
    #[inline]
    pub fn row(&self, number: usize) -> &[f32] {
        let last = self.shape.len() - 1;
        let (mut rest, mut start) = (number, 0);
        for axis in (0..last).rev() {
            start += rest % self.shape[axis] * self.strides[axis];
            rest /= self.shape[axis];
        }
        &self.values[start..][..self.shape[last]]
    }

    /// Everything from the element at the leading `index` on.
    #[inline]
    pub fn from(&self, index: &[usize]) -> &[f32] {
        &self.values[index.iter().zip(self.strides).map(|(at, stride)| at * stride).sum()..]
    }

    pub fn stride(&self, axis: usize) -> usize {
        self.strides[axis]
    }
}
