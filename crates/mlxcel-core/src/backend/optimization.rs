//! The choices that only a Mac can settle, and the one switch that turns them off.

use std::sync::LazyLock;

use crate::{Error, Result};

const VARIABLE: &str = "MLXCEL_DISABLE";

/// A way of running that should be quicker on Metal. Each is on unless `MLXCEL_DISABLE` names it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Optimization {
    /// A decode pass is queued behind the one before, and writes its KV cache in place.
    Pipelining,
    /// Such a pass goes in few, large command buffers.
    LargeCommandBuffers,
    /// MLX's attention is told of a sliding window, in place of a mask.
    WindowSize,
    /// Heads are a batch axis in the product with a quantised cache's values.
    BatchedHeads,
    /// MLX keeps spare buffers in what a memory limit leaves.
    SpareBuffers,
    /// A long pass runs in slices, between which another model gets the device.
    TimeSlices,
    /// One product weighs and sums the outputs of a token's experts.
    ExpertProduct,
    /// A layer does more or wider launches where that spares it a copy of a slice.
    UncopiedSlices,
    /// In a decode step, a short convolution sums its state before the new token's input is there.
    EarlyConvolution,
}

const NAMES: [(&str, Optimization); 9] = [
    ("pipelining", Optimization::Pipelining),
    ("large-command-buffers", Optimization::LargeCommandBuffers),
    ("window-size", Optimization::WindowSize),
    ("batched-heads", Optimization::BatchedHeads),
    ("spare-buffers", Optimization::SpareBuffers),
    ("time-slices", Optimization::TimeSlices),
    ("expert-product", Optimization::ExpertProduct),
    ("uncopied-slices", Optimization::UncopiedSlices),
    ("early-convolution", Optimization::EarlyConvolution),
];

static DISABLED: LazyLock<Result<Vec<Optimization>>> =
    LazyLock::new(|| parse(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy()));

impl Optimization {
    /// Refuses a value of `MLXCEL_DISABLE` that names anything else.
    pub fn check_env() -> Result<()> {
        DISABLED.clone().map(drop)
    }

    /// Whether this process uses it.
    pub fn is_on(self) -> bool {
        !DISABLED.as_ref().is_ok_and(|disabled| disabled.contains(&self))
    }
}

fn parse(list: &str) -> Result<Vec<Optimization>> {
    let find = |name: &str| match NAMES.iter().find(|(known, _)| *known == name) {
        Some(&(_, optimization)) => Ok(optimization),
        None => Err(Error::input(format!(
            "{VARIABLE} names `{name}`, but takes these, with commas between: {}",
            NAMES.map(|(name, _)| name).join(", ")
        ))),
    };
    list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(find).collect()
}
