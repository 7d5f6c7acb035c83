//! Codes of 2 to 8 bits, which come out of a tile as bytes, four inputs a step.
//!
//! A code is cut into planes of 8, 4, 2 and 1 bits. A run of 32 codes takes one [`LINE`] for each
//! bit, the widest plane first. Byte `i` of a word holds parts of input `i` of several steps, so a
//! shift and a mask give a whole step, whatever the width.

use super::layout::{LINE, Layout, Mode};
use crate::lanes::Lanes;
use crate::panel::COLUMNS;

pub(super) const PLANES: [usize; 4] = [8, 4, 2, 1];
/// Steps of four inputs that fill a run's lines.
pub(super) const RUN_STEPS: usize = 8;

/// Where one plane of one step lies.
pub(super) struct Place {
    /// The lowest bit of a code that the plane holds.
    pub first_bit: usize,
    pub line: usize,
    /// Within each byte.
    pub shift: usize,
}

impl Place {
    #[inline(always)]
    pub const fn of(bits: usize, plane: usize, step: usize) -> Self {
        let first_bit = bits & !(2 * plane - 1);
        let line = step / RUN_STEPS * bits + first_bit + step % RUN_STEPS * plane / 8;
        Self { first_bit, line, shift: step * plane % 8 }
    }
}

/// A format whose weights are `scale · byte + bias`.
///
/// # Safety
/// Each method needs the features of `L`, and the addressed bytes for `L::COUNT` outputs.
pub(super) trait Codes {
    /// The width of a stored code.
    const BITS: usize;
    /// The width by which [`Lanes::dot_bytes`] must multiply its bytes.
    const DOT_BITS: usize = Self::BITS;
    /// The fewest steps in a group.
    const STEPS: usize = RUN_STEPS;
    const RUN_BYTES: usize = Self::STEPS * Self::BITS * LINE / RUN_STEPS;
    /// The middle of the bytes' range.
    const CENTRE: u8 = 1 << (Self::BITS - 1);
    /// Whether the codes come from memory, and not from the L1 cache.
    const IS_STREAMED: bool = true;

    /// One step of the run at `run`, which points at the first output's word.
    #[inline(always)]
    unsafe fn bytes<L: Lanes>(run: *const u8, step: usize) -> L::Integers {
        // SAFETY: by the contract.
        unsafe { join_planes::<L>(Self::BITS, run, step) }
    }

    /// The scales and biases of the group at `group`, from output `column` on.
    #[inline(always)]
    unsafe fn factors<L: Lanes>(
        layout: &Layout,
        group: *const u8,
        column: usize,
    ) -> [L::Floats; 2] {
        let scalar = layout.scalar;
        // SAFETY: by the contract.
        unsafe {
            let scales = group.add(column * scalar.bytes());
            [L::load_as(scalar, scales), L::load_as(scalar, scales.add(COLUMNS * scalar.bytes()))]
        }
    }
}

/// # Safety
/// As for [`Codes`].
#[inline(always)]
unsafe fn join_planes<L: Lanes>(bits: usize, run: *const u8, step: usize) -> L::Integers {
    // SAFETY: by the contract.
    unsafe {
        // Written out, since the compiler would not unroll a loop.
        let wide = L::or(plane::<L, 8>(bits, run, step), plane::<L, 4>(bits, run, step));
        L::or(wide, L::or(plane::<L, 2>(bits, run, step), plane::<L, 1>(bits, run, step)))
    }
}

/// The bits that one plane gives to each byte, if the codes have that plane.
///
/// # Safety
/// As for [`Codes`].
#[inline(always)]
unsafe fn plane<L: Lanes, const WIDTH: usize>(
    bits: usize,
    run: *const u8,
    step: usize,
) -> L::Integers {
    let Place { first_bit, line, shift } = Place::of(bits, WIDTH, step);
    // SAFETY: by the contract.
    unsafe {
        if bits & WIDTH == 0 {
            return L::splat_word(0);
        }
        let words = L::load_words(run.add(line * LINE));
        let moved = match shift.checked_sub(first_bit) {
            Some(down) => L::shift_right(words, down),
            None => L::shift_left(words, first_bit - shift),
        };
        L::and(moved, L::splat_word((((1 << WIDTH) - 1) << first_bit) * 0x0101_0101))
    }
}

pub(super) struct Affine<const BITS: usize>;

impl<const BITS: usize> Codes for Affine<BITS> {
    const BITS: usize = BITS;
}

/// E2M1 floats. Twice each value is a small integer.
pub(super) struct Fp4;

impl Codes for Fp4 {
    const BITS: usize = 4;
    const STEPS: usize = 4;
    const CENTRE: u8 = 12;

    #[inline(always)]
    unsafe fn bytes<L: Lanes>(run: *const u8, step: usize) -> L::Integers {
        const DOUBLED: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];
        // SAFETY: by the contract.
        unsafe { L::look_up(&DOUBLED, join_planes::<L>(4, run, step)) }
    }

    #[inline(always)]
    unsafe fn factors<L: Lanes>(
        layout: &Layout,
        group: *const u8,
        column: usize,
    ) -> [L::Floats; 2] {
        // SAFETY: by the contract.
        unsafe {
            let half = L::splat(0.5 * layout.scalar.gain());
            let scale = L::multiply(L::load_as(layout.scalar, group.add(column)), half);
            [scale, L::multiply(scale, L::splat(-f32::from(Self::CENTRE)))]
        }
    }
}

/// Work that is generic over a [`Codes`] type, which [`with_codes`] picks at run time.
pub(super) trait WithCodes {
    type Output;

    fn with<C: Codes>(self) -> Self::Output;
}

/// Runs `work` with the codes of `layout`. `None` for plain floats and mxfp8, which have no byte codes.
pub(super) fn with_codes<W: WithCodes>(layout: &Layout, work: W) -> Option<W::Output> {
    Some(match (layout.mode?, layout.bits) {
        (Mode::Mxfp8, _) => return None,
        (Mode::Mxfp4 | Mode::Nvfp4, _) => work.with::<Fp4>(),
        (Mode::Affine, 2) => work.with::<Affine<2>>(),
        (Mode::Affine, 3) => work.with::<Affine<3>>(),
        (Mode::Affine, 4) => work.with::<Affine<4>>(),
        (Mode::Affine, 5) => work.with::<Affine<5>>(),
        (Mode::Affine, 6) => work.with::<Affine<6>>(),
        (Mode::Affine, _) => work.with::<Affine<8>>(),
    })
}

/// Repeats `$body` for each step of a run of `$codes`, so that every shift is a constant.
macro_rules! for_each_step {
    ($step:ident in $codes:ty => $body:block) => {
        for_each_step!($step in $codes => $body 0 1 2 3 4 5 6 7)
    };
    ($step:ident in $codes:ty => $body:block $($number:literal)+) => {{$(
        let $step: usize = $number;
        if $step < <$codes>::STEPS $body
    )+}};
}
pub(super) use for_each_step;
