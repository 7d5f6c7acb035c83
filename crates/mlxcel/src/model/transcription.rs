//! A recording on its way through a speech model, a window at a time.

use std::sync::Arc;
use std::time::Duration;

use flume::RecvTimeoutError;
use mlxcel_audio::{FRAMES_PER_SECOND, Recording, SAMPLE_RATE, Spectrogram, SpectrogramWriter};
use mlxcel_core::{Error, Result};
use mlxcel_models::speech::WhisperConfig;
use mlxcel_text::speech::{STEPS_PER_SECOND, Segment, Transcript, WindowOutput};

use crate::engine::{Engine, SpeechWorker, Window, WindowSettings};
use crate::threads::stopped;

/// The longest recording, which bounds the temporary file of its frames.
const MAX_SECONDS: f64 = 24.0 * 3600.0;
const FRAMES_PER_STEP: usize = FRAMES_PER_SECOND / STEPS_PER_SECOND;
/// How often a caller that waits for a window asks whether it still should.
const POLL: Duration = Duration::from_millis(50);

/// The transcription of one recording. Nothing is computed between two calls, so dropping it stops the work.
pub struct Transcription {
    engine: Arc<Engine<SpeechWorker>>,
    settings: WindowSettings,
    spectrogram: Spectrogram,
    /// The steps of a window, and of the whole recording.
    window: usize,
    steps: usize,
    /// The step at which the next window starts.
    seek: usize,
    transcript: Transcript,
    is_abandoned: Box<dyn Fn() -> bool + Send>,
}

impl Transcription {
    pub(super) fn new(
        engine: Arc<Engine<SpeechWorker>>,
        config: &WhisperConfig,
        settings: WindowSettings,
        recording: &Recording,
        is_abandoned: impl Fn() -> bool + Send + 'static,
    ) -> Result<Self> {
        let mut writer = SpectrogramWriter::new(config.bands);
        recording.decode(MAX_SECONDS, |samples| {
            if is_abandoned() { Err(abandoned()) } else { writer.push(samples) }
        })?;
        let (samples, step_samples) = (writer.samples(), SAMPLE_RATE / STEPS_PER_SECOND);
        let mut transcript = Transcript::default();
        transcript.duration = samples as f64 / SAMPLE_RATE as f64;
        transcript.language = settings.language.as_ref().map(|language| language.code.clone());
        Ok(Self {
            engine,
            settings,
            spectrogram: writer.finish(config.steps * step_samples)?,
            window: config.steps,
            steps: samples / step_samples,
            seek: 0,
            transcript,
            is_abandoned: Box::new(is_abandoned),
        })
    }

    /// What has been transcribed so far. Its `duration` is that of the whole recording.
    pub fn transcript(&self) -> &Transcript {
        &self.transcript
    }

    /// How many seconds of the recording are done.
    pub fn position(&self) -> f64 {
        (self.seek as f64 / STEPS_PER_SECOND as f64).min(self.transcript.duration)
    }

    /// Transcribes the next 30 seconds or less, and returns their segments, of which silence has none.
    /// `None` at the end of the recording. This blocks.
    pub fn advance(&mut self) -> Result<Option<&[Segment]>> {
        if self.seek >= self.steps {
            return Ok(None);
        }
        let steps = self.seek..self.steps.min(self.seek + self.window);
        let known = self.transcript.segments.len();
        let mut next = None;
        if let Some(output) = self.hear(steps.len())? {
            let segments;
            (segments, next) = output.segments(&self.settings.vocabulary, steps.clone())?;
            if !segments.is_empty() {
                self.transcript.language = Some(output.language.code.clone());
                self.settings.language = Some(output.language);
            }
            self.transcript.extend(segments);
        }
        self.seek = next.unwrap_or(steps.end);
        Ok(Some(&self.transcript.segments[known..]))
    }

    /// Transcribes the rest. This blocks.
    pub fn finish(mut self) -> Result<Transcript> {
        while self.advance()?.is_some() {}
        Ok(self.transcript)
    }

    /// What the model writes for the next window, of which so many `steps` lie within the recording. `None`
    /// if nobody speaks there.
    fn hear(&mut self, steps: usize) -> Result<Option<WindowOutput>> {
        let first = self.seek * FRAMES_PER_STEP;
        if (self.is_abandoned)() {
            return Err(abandoned());
        }
        if self.spectrogram.is_steady(first..first + steps * FRAMES_PER_STEP)? {
            return Ok(None);
        }
        let end = self.spectrogram.frames().min(first + self.window * FRAMES_PER_STEP);
        let frames = self.spectrogram.read(first..end)?;
        let window = Window { frames, steps, settings: self.settings.clone() };
        let (reply, outcome) = flume::bounded(1);
        self.engine.send(|worker| match worker {
            Ok(worker) => worker.accept(window, reply),
            Err(error) => _ = reply.send(Err(error)),
        })?;
        loop {
            match outcome.recv_timeout(POLL) {
                Ok(output) => return Ok(Some(output?).filter(|output| !output.is_silent())),
                Err(RecvTimeoutError::Disconnected) => return Err(stopped()),
                Err(RecvTimeoutError::Timeout) if (self.is_abandoned)() => return Err(abandoned()),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    }
}

fn abandoned() -> Error {
    Error::input("the request was abandoned")
}
