//! Whisper's log-mel frames, which Qwen3-ASR takes too.
//!
//! Each value is clipped against the loudest of the whole recording, so no frame is known before the
//! last has been computed. A long recording's frames wait in a temporary file that has no name.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use mlxcel_base::{Error, ErrorKind, Result};
use tempfile::SpooledTempFile;

use crate::mel::{MelBank, MelScale, MelSpec};
use crate::resample::SAMPLE_RATE;

/// The frames of a [`Spectrogram`] for each second of sound.
pub const FRAMES_PER_SECOND: usize = 100;
const HOP: usize = SAMPLE_RATE / FRAMES_PER_SECOND;
const FRAME: usize = 400;
/// Frames are centred on their times, so they reach this far beyond the sound, where it is mirrored.
const MARGIN: usize = FRAME / 2;
/// The powers of ten that are kept below the loudest value.
const DYNAMIC_RANGE: f32 = 8.0;
const LEAST_ENERGY: f32 = 1e-10;
/// Speech lifts the level of some part of the spectrum this far above its lower quartile: 6 dB, in the model's
/// units of 40. Noise stays within 4 dB, and a word that stands out less is not understood.
const SPEECH_RISE: f32 = 6.0 / 40.0;
const SPECTRUM_PARTS: usize = 8;
/// Levels are medians of this many frames, which a click is too short to move.
const SOUND_FRAMES: usize = 9;
/// About a minute of frames stays in memory.
const MEMORY_BYTES: usize = 2 << 20;
/// Frames are written out when this many samples wait.
const BLOCK: usize = 2 * SAMPLE_RATE;

/// Makes a [`Spectrogram`] of samples that arrive piece by piece.
pub struct SpectrogramWriter {
    bank: MelBank,
    /// The samples from the next frame's start on, once `has_margin` is set.
    waiting: Vec<f32>,
    has_margin: bool,
    samples: usize,
    spectrogram: Spectrogram,
}

impl SpectrogramWriter {
    /// Starts a spectrogram of so many mel `bands`.
    pub fn new(bands: usize) -> Self {
        let (range, scale) = ([0.0, 8000.0], MelScale::Slaney);
        let spec =
            MelSpec { frame: FRAME, transform: FRAME, bands, range, scale, sums_power: true };
        let file = SpooledTempFile::new(MEMORY_BYTES);
        let spectrogram = Spectrogram { file, bands, frames: 0, peak: LEAST_ENERGY.log10() };
        let bank = MelBank::new(spec);
        Self { bank, waiting: Vec::new(), has_margin: false, samples: 0, spectrogram }
    }

    /// The samples so far.
    pub fn samples(&self) -> usize {
        self.samples
    }

    /// Adds the next samples.
    pub fn push(&mut self, samples: &[f32]) -> Result<()> {
        self.samples += samples.len();
        self.waiting.extend_from_slice(samples);
        if self.waiting.len() < BLOCK { Ok(()) } else { self.write_frames() }
    }

    /// Ends the sound, after filling it up with silence to `least_samples`.
    pub fn finish(mut self, least_samples: usize) -> Result<Spectrogram> {
        self.push(&vec![0.0; least_samples.max(FRAME).saturating_sub(self.samples)])?;
        self.write_frames()?;
        let mirrored = Vec::from_iter(self.waiting.iter().rev().skip(1).take(MARGIN).copied());
        self.waiting.extend(mirrored);
        self.write_frames()?;
        Ok(self.spectrogram)
    }

    fn write_frames(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.has_margin, true) {
            let mirrored = Vec::from_iter(self.waiting[1..=MARGIN].iter().rev().copied());
            self.waiting.splice(..0, mirrored);
        }
        let Spectrogram { file, frames, peak, .. } = &mut self.spectrogram;
        let (mut bytes, first) = (Vec::new(), *frames);
        for frame in self.waiting.windows(FRAME).step_by(HOP).take(self.samples / HOP - first) {
            for energy in self.bank.energies(frame) {
                let value = energy.max(LEAST_ENERGY).log10();
                *peak = peak.max(value);
                bytes.extend(value.to_ne_bytes());
            }
            *frames += 1;
        }
        self.waiting.drain(..(*frames - first) * HOP);
        file.write_all(&bytes).map_err(spool_error)
    }
}

/// The log-mel frames of a whole recording.
pub struct Spectrogram {
    file: SpooledTempFile,
    bands: usize,
    frames: usize,
    /// The logarithm of the greatest energy.
    peak: f32,
}

impl Spectrogram {
    /// The number of frames.
    pub fn frames(&self) -> usize {
        self.frames
    }

    /// The values of `frames` as the model takes them, frame after frame.
    pub fn read(&mut self, frames: Range<usize>) -> Result<Vec<f32>> {
        let frame_bytes = self.bands * size_of::<f32>();
        let mut bytes = vec![0; frames.len() * frame_bytes];
        let start = SeekFrom::Start((frames.start * frame_bytes) as u64);
        self.file
            .seek(start)
            .and_then(|_| self.file.read_exact(&mut bytes))
            .map_err(spool_error)?;
        let floor = self.peak - DYNAMIC_RANGE;
        let scaled = |bytes: &[u8; 4]| (f32::from_ne_bytes(*bytes).max(floor) + 4.0) / 4.0;
        Ok(bytes.as_chunks().0.iter().map(scaled).collect())
    }

    /// Whether the sound in `frames` keeps its level in every part of the spectrum, as silence, a hum or a hiss
    /// does, however loud. Speech never does, however quiet.
    pub fn is_steady(&mut self, frames: Range<usize>) -> Result<bool> {
        let (values, bands) = (self.read(frames)?, self.bands);
        let rank =
            |levels: &mut [f32], at: usize| *levels.select_nth_unstable_by(at, f32::total_cmp).1;
        let width = bands.div_ceil(SPECTRUM_PARTS);
        Ok((0..bands).step_by(width).all(|first| {
            let mean =
                |frame: &[f32]| frame[first..].iter().take(width).sum::<f32>() / width as f32;
            let mut levels = Vec::from_iter(values.chunks_exact(bands).map(mean));
            let medians =
                levels.chunks_exact_mut(SOUND_FRAMES).map(|run| rank(run, SOUND_FRAMES / 2));
            let mut levels = Vec::from_iter(medians);
            let count = levels.len();
            count == 0 || rank(&mut levels, count - 1) - rank(&mut levels, count / 4) < SPEECH_RISE
        }))
    }
}

fn spool_error(error: io::Error) -> Error {
    let folder = std::env::temp_dir();
    let message = format!("cannot keep a recording's frames in {}: {error}", folder.display());
    Error::new(ErrorKind::Io, message)
}
