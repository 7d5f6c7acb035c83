//! One channel of sound, from any rate to [`SAMPLE_RATE`].

use mlxcel_base::{Error, Result};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _, WindowFunction};

/// The samples a second that every speech model takes.
pub const SAMPLE_RATE: usize = 16_000;
/// Longer blocks give a steeper filter, which keeps more of the sound just below 8 kHz.
const BLOCKS_PER_SECOND: usize = 10;

pub(crate) struct Resampler {
    pub rate: usize,
    /// `None` if the rate is right already.
    filter: Option<Fft<f32>>,
    /// Less than a block of input.
    waiting: Vec<f32>,
    /// The samples of the filter's delay that are still to be dropped.
    delay: usize,
    taken: u64,
    given: u64,
}

impl Resampler {
    pub fn new(rate: usize) -> Result<Self> {
        let filter = (rate != SAMPLE_RATE).then(|| {
            // A block is whole at both rates. With an even length, so is the filter's delay.
            let unit = (1..rate).find(|count| (count * SAMPLE_RATE).is_multiple_of(rate));
            let block = (rate / BLOCKS_PER_SECOND).next_multiple_of(2 * unit.unwrap_or(rate));
            let window = WindowFunction::BlackmanHarris2;
            Fft::new_custom(rate, SAMPLE_RATE, block, 1, 1, window, FixedSync::Both)
        });
        let filter = filter.transpose().map_err(Error::input)?;
        let delay = filter.as_ref().map_or(0, |filter| filter.output_delay());
        Ok(Self { rate, filter, waiting: Vec::new(), delay, taken: 0, given: 0 })
    }

    /// Appends to `output` the samples that `input` completes.
    pub fn push(&mut self, input: &[f32], output: &mut Vec<f32>) -> Result<()> {
        let Some(filter) = &mut self.filter else {
            output.extend_from_slice(input);
            return Ok(());
        };
        self.taken += input.len() as u64;
        self.waiting.extend_from_slice(input);
        let (block, made) = (filter.input_frames_next(), filter.output_frames_next());
        for samples in self.waiting.chunks_exact(block) {
            let start = output.len();
            output.resize(start + made, 0.0);
            let from = InterleavedSlice::new(samples, 1, block).map_err(Error::input)?;
            let mut to =
                InterleavedSlice::new_mut(&mut output[start..], 1, made).map_err(Error::input)?;
            filter.process_into_buffer(&from, &mut to, None).map_err(Error::input)?;
            let skipped = self.delay.min(made);
            output.drain(start..start + skipped);
            self.delay -= skipped;
            self.given += (made - skipped) as u64;
        }
        self.waiting.drain(..self.waiting.len() / block * block);
        Ok(())
    }

    /// Appends to `output` what the filter still holds.
    pub fn finish(mut self, output: &mut Vec<f32>) -> Result<()> {
        let Some(filter) = &self.filter else { return Ok(()) };
        let owed = (self.taken * SAMPLE_RATE as u64).div_ceil(self.rate as u64) - self.given;
        let end = output.len() + owed as usize;
        self.push(&vec![0.0; 2 * filter.input_frames_next()], output)?;
        output.truncate(end);
        Ok(())
    }
}
