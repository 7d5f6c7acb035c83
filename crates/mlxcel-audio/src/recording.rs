//! A recording as people have it, and the errors that name it.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use mlxcel_base::{Error, Result, describe_bytes};
use symphonia::core::errors::Error as DecodeError;

use crate::decode::{Decoder, are_levels};
use crate::resample::Resampler;
use crate::source::Source;

/// The most bytes of a recording that is copied to a temporary file, as from a pipe or an upload.
pub const MAX_RECORDING_BYTES: u64 = 4_000_000_000;
const RATES: RangeInclusive<usize> = 4_000..=384_000;
const FORMATS: &str = "WAV, MP3, M4A, FLAC, Ogg or WebM";
/// Headers round the length, and differ on whether it includes the encoder's delay.
const SLACK_SECONDS: f64 = 0.5;
/// Samples that a program holds are resampled in pieces of this many.
const PIECE: usize = 1 << 16;

/// Sound for a model to listen to. It is decoded when it is used, and clones share its bytes.
#[derive(Clone, PartialEq)]
pub struct Recording {
    name: Arc<str>,
    sound: Sound,
}

#[derive(Clone, PartialEq)]
enum Sound {
    Encoded(Source),
    Samples { samples: Arc<[f32]>, rate: usize },
}

impl Recording {
    /// Opens a WAV, MP3, M4A, AAC, FLAC, Ogg, WebM, AIFF or CAF file, or the sound of an MP4, MOV or
    /// MKV video, whatever its name. Only its headers are read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = File::open(path).and_then(seekable).map_err(|error| Error::reading(path, error));
        Self::from_file(file?, &path.display().to_string())
    }

    /// Takes an open file that [`Self::open`] would take. Errors call it `name`.
    pub fn from_file(file: File, name: &str) -> Result<Self> {
        let source = Source::of_file(file).map_err(|error| Error::reading(name.as_ref(), error))?;
        Self::encoded(source, name)
    }

    /// Takes the content of a file that [`Self::open`] would take.
    pub fn from_bytes(bytes: impl Into<Arc<[u8]>>) -> Result<Self> {
        Self::encoded(Source::Bytes(bytes.into()), "the recording")
    }

    /// Takes one channel of samples between -1 and 1, at `rate` samples a second.
    pub fn from_samples(samples: impl Into<Arc<[f32]>>, rate: u32) -> Result<Self> {
        let (samples, rate) = (samples.into(), rate as usize);
        if !are_levels(&samples) {
            return Err(Error::input("a sample is not a number, or far beyond full scale"));
        }
        let recording =
            Self { name: "the recording".into(), sound: Sound::Samples { samples, rate } };
        recording.check_rate(rate)?;
        Ok(recording)
    }

    /// What errors call this recording: its path, if it has one.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// All the samples, as one channel at [`SAMPLE_RATE`](crate::SAMPLE_RATE). Refuses a recording that is
    /// longer than `max_seconds`.
    pub fn samples(&self, max_seconds: f64) -> Result<Vec<f32>> {
        let mut samples = Vec::new();
        self.decode(max_seconds, |piece| {
            samples.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(samples)
    }

    /// Gives [`Self::samples`] to `take` piece by piece, and stops at its first error.
    pub fn decode(
        &self,
        max_seconds: f64,
        mut take: impl FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        let (mut resampler, mut output, mut seconds) = (None::<Resampler>, Vec::new(), 0.0);
        let mut resample = |samples: &[f32], rate: usize| {
            self.check_rate(rate)?;
            seconds += samples.len() as f64 / rate as f64;
            // The sum is rounded, and a recording of exactly the limit must pass.
            self.check_length(seconds - 1e-6, max_seconds)?;
            output.clear();
            // Files that were joined may differ in their rates.
            if let Some(earlier) = resampler.take_if(|resampler| resampler.rate != rate) {
                earlier.finish(&mut output)?;
            }
            let resampler = match &mut resampler {
                Some(resampler) => resampler,
                none => none.insert(Resampler::new(rate)?),
            };
            resampler.push(samples, &mut output)?;
            take(&output)
        };
        let mut stated_seconds = 0.0;
        match &self.sound {
            Sound::Samples { samples, rate } => {
                self.check_length(samples.len() as f64 / *rate as f64, max_seconds)?;
                samples.chunks(PIECE).try_for_each(|piece| resample(piece, *rate))?;
            }
            Sound::Encoded(source) => {
                let (mut decoder, mut samples) = (self.decoder(source)?, Vec::new());
                stated_seconds = decoder.stated_seconds.unwrap_or(0.0);
                self.check_length(stated_seconds - SLACK_SECONDS, max_seconds)?;
                while let Some(rate) = self.guard(|| decoder.next(&mut samples))? {
                    resample(&samples, rate)?;
                }
            }
        }
        if seconds < stated_seconds - SLACK_SECONDS {
            return Err(self.refuse(format_args!(
                "is damaged: it should last {stated_seconds:.1} seconds, but holds only {seconds:.1}"
            )));
        }
        let resampler = resampler.filter(|_| seconds > 0.0);
        output.clear();
        resampler.ok_or_else(|| self.refuse("holds no sound"))?.finish(&mut output)?;
        take(&output)
    }

    fn encoded(source: Source, name: &str) -> Result<Self> {
        let recording = Self { name: name.into(), sound: Sound::Encoded(source.clone()) };
        if source.length() == 0 {
            return Err(recording.refuse("is empty"));
        }
        recording.decoder(&source)?;
        Ok(recording)
    }

    fn decoder(&self, source: &Source) -> Result<Decoder> {
        self.guard(|| Decoder::open(source))?.ok_or_else(|| self.refuse("has no sound track"))
    }

    /// Runs other people's decoders, which may panic on a damaged file.
    fn guard<T>(&self, decode: impl FnOnce() -> Result<T, DecodeError>) -> Result<T> {
        let outcome = catch_unwind(AssertUnwindSafe(decode));
        outcome.map_err(|_| self.refuse("is damaged"))?.map_err(|error| match error {
            DecodeError::Unsupported(why) if why.contains("no suitable format") => {
                self.refuse(format_args!("is not a {FORMATS} recording"))
            }
            DecodeError::Unsupported(why) if why.contains("missing moov") => {
                self.refuse("is damaged: it ends before its index, as when a recorder was cut off")
            }
            DecodeError::Unsupported(why) => {
                self.refuse(format_args!("cannot be decoded ({why}); save it as WAV, FLAC or MP3"))
            }
            DecodeError::IoError(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                self.refuse("is damaged: it ends early")
            }
            DecodeError::IoError(error) if error.raw_os_error().is_some() => {
                Error::reading(self.name().as_ref(), error)
            }
            other => self.refuse(format_args!("is damaged: {other}")),
        })
    }

    fn check_rate(&self, rate: usize) -> Result<()> {
        if RATES.contains(&rate) {
            return Ok(());
        }
        let (lowest, highest) = RATES.into_inner();
        Err(self.refuse(format_args!(
            "has {rate} samples a second; the rate must be from {lowest} to {highest}"
        )))
    }

    fn check_length(&self, seconds: f64, max_seconds: f64) -> Result<()> {
        if seconds <= max_seconds {
            return Ok(());
        }
        let limit = match max_seconds {
            7200.0.. => format!("{} hours", max_seconds / 3600.0),
            _ => format!("{max_seconds} seconds"),
        };
        Err(self.refuse(format_args!("is longer than the limit of {limit}")))
    }

    fn refuse(&self, complaint: impl fmt::Display) -> Error {
        Error::input(format!("{} {complaint}", self.name))
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Recording({:?})", self.name)
    }
}

/// Copies a pipe to a temporary file, since an M4A's index may come last.
pub fn seekable(file: File) -> io::Result<File> {
    if file.metadata()?.is_file() {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile()?;
    if io::copy(&mut file.take(MAX_RECORDING_BYTES + 1), &mut copy)? > MAX_RECORDING_BYTES {
        let limit = describe_bytes(MAX_RECORDING_BYTES);
        return Err(io::Error::other(format!("a pipe may bring {limit} at most")));
    }
    Ok(copy)
}
