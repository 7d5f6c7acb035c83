//! Typed, bounds-checked views of the memory that MLX hands to a kernel.

#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ffi::c_void;
use std::slice;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use mlx_rs::Dtype;

use crate::lanes::Scalar;

pub(crate) const MAX_RANK: usize = 6;

/// An evaluated, non-empty array. Only `graph/program.cpp` makes these.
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

impl Element for i32 {
    const DTYPE: Dtype = Dtype::Int32;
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

    pub fn item_size(&self) -> usize {
        self.item_size as usize
    }

    /// The type of an array of floats.
    pub fn scalar(&self) -> Scalar {
        match (self.holds::<bf16>(), self.holds::<f16>()) {
            (true, _) => Scalar::Bf16,
            (_, true) => Scalar::F16,
            _ => Scalar::F32,
        }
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
            self.dense::<f16>().to_f32_vec().into()
        } else {
            self.dense()
        }
    }

    /// The values as `f32` with a contiguous last axis. Slices and transposes are not copied.
    pub fn rows(&self) -> Rows<'_> {
        match self.strides_of_rows().filter(|_| self.holds::<f32>()) {
            Some((strides, len)) => Rows::new(Cow::Borrowed(self.span(len)), self, strides),
            None => Rows::new(self.dense_f32(), self, self.packed_strides()),
        }
    }

    /// Like [`Self::rows`], as the bytes that are stored.
    pub fn byte_rows(&self) -> Rows<'_, u8> {
        let size = self.item_size();
        let (bytes, strides) = match self.strides_of_rows() {
            Some((strides, len)) => {
                // SAFETY: `len` is the distance to the end of the array's last element.
                let bytes = unsafe { slice::from_raw_parts(self.data.cast(), len * size) };
                (Cow::Borrowed(bytes), strides)
            }
            None => (self.bytes(), self.packed_strides()),
        };
        Rows {
            width: self.width() * size,
            ..Rows::new(bytes, self, strides.map(|stride| stride * size))
        }
    }

    /// The strides, and how many elements they span, if each row is contiguous.
    fn strides_of_rows(&self) -> Option<([usize; MAX_RANK], usize)> {
        let strides = &self.strides[..self.rank];
        (strides[self.rank - 1] == 1 && strides.iter().all(|&stride| stride >= 0)).then(|| {
            let strides = self.strides.map(|stride| stride as usize);
            let last = self.shape().iter().zip(strides).map(|(size, stride)| (size - 1) * stride);
            (strides, last.sum::<usize>() + 1)
        })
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

/// Values whose last axis is contiguous.
pub(crate) struct Rows<'a, T: Clone = f32> {
    values: Cow<'a, [T]>,
    /// The axes before the last.
    leading: &'a [usize],
    width: usize,
    strides: [usize; MAX_RANK],
}

impl<'a, T: Clone> Rows<'a, T> {
    fn new(values: Cow<'a, [T]>, of: &'a Buffer, strides: [usize; MAX_RANK]) -> Self {
        Self { values, leading: &of.shape[..of.rank - 1], width: of.width(), strides }
    }

    /// A row by its number in row-major order.
    #[inline]
    pub fn row(&self, number: usize) -> &[T] {
        let (mut rest, mut start) = (number, 0);
        for (size, stride) in self.leading.iter().zip(&self.strides).rev() {
            start += rest % size * stride;
            rest /= size;
        }
        &self.values[start..][..self.width]
    }

    /// All the rows, if they follow each other with no gap.
    pub fn as_dense(&self) -> Option<&[T]> {
        let mut len = self.width;
        for (&size, &stride) in self.leading.iter().zip(&self.strides).rev() {
            if size > 1 && stride != len {
                return None;
            }
            len *= size;
        }
        Some(&self.values[..len])
    }

    /// Everything from the element at the leading `index` on.
    #[inline]
    pub fn from(&self, index: &[usize]) -> &[T] {
        &self.values[index.iter().zip(self.strides).map(|(at, stride)| at * stride).sum()..]
    }

    /// The length of a row.
    pub fn width(&self) -> usize {
        self.width
    }

    pub fn stride(&self, axis: usize) -> usize {
        self.strides[axis]
    }
}

impl Rows<'_, u8> {
    /// Whether each row is a whole number of aligned 4-byte words.
    pub fn is_in_words(&self) -> bool {
        let steps = self.strides[..self.leading.len()].iter().chain([&self.width]);
        steps.chain([&self.values.as_ptr().addr()]).all(|bytes| bytes % 4 == 0)
    }
}
