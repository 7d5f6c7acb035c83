//! Hyper-connections: a block reads a mix of several residual streams, and writes back to all of them.

use mlx_rs::{Array, ops};

use crate::layers::basic::{Layer, Norm, normed};
use crate::layers::decoder::Residual;
use crate::lora::LoraRows;
use crate::{Result, StateSize, Step};

/// How a block is joined to the streams, `[B, L, streams, D]`.
pub(super) trait Connection: Sized + 'static {
    fn streams(&self) -> i32;

    /// The block's input, `[B, L, D]`, and the gates for [`Self::write`], each `[B, L, ..]`.
    fn read(&self, streams: &Array, lora: &LoraRows) -> Result<(Array, Vec<Array>)>;

    /// The streams after the block has made `update`, `[B, L, 1, D]`.
    fn write(&self, streams: &Array, update: &Array, gates: &[Array]) -> Result<Array>;
}

/// A block between the two halves of a connection. Without a body, it only reads, and so ends the streams.
pub(super) struct Connected<C> {
    pub connection: C,
    pub norm: Option<Norm>,
    pub body: Option<Box<dyn Layer>>,
}

impl<C: Connection> Layer for Connected<C> {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let streams = apart(x, self.connection.streams())?;
        let (input, gates) = self.connection.read(&streams, &step.lora())?;
        let Some(body) = &self.body else { return Ok(input) };
        let update = body.forward(&normed(&input, self.norm.as_ref())?, step)?.expand_dims(2)?;
        let gates = gates.iter().map(|gate| step.output_rows(gate)).collect::<Result<Vec<_>>>()?;
        Ok(self.connection.write(&step.output_rows(&streams)?, &update, &gates)?.flatten(2, 3)?)
    }

    fn states(&self) -> Vec<StateSize> {
        self.body.as_ref().map_or(Vec::new(), Layer::states)
    }

    fn source(&self) -> Option<usize> {
        self.body.as_ref()?.source()
    }
}

/// `[B, L, count · D]` as `[B, L, count, D]`.
pub(super) fn apart(x: &Array, count: i32) -> Result<Array> {
    Ok(x.reshape(&[x.dim(0), x.dim(1), count, -1])?)
}

struct Reshaping<F>(F);

impl<F: Fn(&Array) -> Result<Array>> Layer for Reshaping<F> {
    fn forward(&self, x: &Array, _step: &mut Step) -> Result<Array> {
        self.0(x)
    }
}

/// The first block of a model with `count` streams, which all start as the embedding.
pub fn spread_into_streams(count: i32) -> Residual {
    Residual::replacing(Reshaping(move |x: &Array| Ok(ops::tile(x, &[count])?)))
}

/// A last block that takes the mean of `count` streams.
pub fn mean_of_streams(count: i32) -> Residual {
    Residual::replacing(Reshaping(move |x: &Array| Ok(apart(x, count)?.mean_axis(2, false)?)))
}
