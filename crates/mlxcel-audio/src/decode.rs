//! From a file's packets to one channel of samples, at the file's own rate.

use std::io;

use symphonia::core::codecs::audio::well_known::{CODEC_ID_AAC, CODEC_ID_OPUS};
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder, AudioDecoderOptions};
use symphonia::core::errors::{Error, Result};
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::well_known::{
    FORMAT_ID_ADTS, FORMAT_ID_MP1, FORMAT_ID_MP2, FORMAT_ID_MP3, FORMAT_ID_WAVE,
};
use symphonia::core::formats::{FormatReader, Track, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;

use crate::opus::Opus;
use crate::resample::SAMPLE_RATE;
use crate::source::Source;

/// A program that writes WAV to a pipe cannot know the length, and states about 2 or 4 GiB.
const WAV_OF_UNKNOWN_LENGTH: u64 = 0x7f00_0000;
/// Full scale is 1. Files of floats may go beyond it, and some hold the values of 16-bit samples.
const LOUDEST: f32 = 65_536.0;

/// Bytes of a tag or a cover picture amid an MP3 can pass for a frame. This many are skipped, which as sound
/// would be half a second.
const MOST_FALSE_FRAMES: usize = 20;

enum Codec {
    Opus(Box<Opus>),
    Other(Box<dyn AudioDecoder>),
}

pub(crate) struct Decoder {
    container: Box<dyn FormatReader>,
    track: u32,
    codec: Codec,
    interleaved: Vec<f32>,
    /// For an MP3, the most that may be trimmed off its end. Symphonia would trim all that follows the length
    /// that it expects, which is too short for files that were joined, and for some of varying bit rate.
    padding: Option<u64>,
    false_frames: usize,
    /// The length that the header states, if it can be trusted.
    pub stated_seconds: Option<f64>,
}

impl Decoder {
    /// `None` if the file has no sound track.
    pub fn open(source: &Source) -> Result<Option<Self>> {
        let stream = MediaSourceStream::new(source.reader(), Default::default());
        let (format, metadata) = Default::default();
        let container =
            symphonia::default::get_probe().probe(&Hint::new(), stream, format, metadata)?;
        let Some(track) = container.default_track(TrackType::Audio) else { return Ok(None) };
        Ok(Some(Self {
            stated_seconds: stated_seconds(&*container, track, source.length()),
            codec: codec_of(track)?,
            track: track.id,
            interleaved: Vec::new(),
            false_frames: 0,
            padding: is_bare_stream(&*container).then(|| track.padding.unwrap_or(0).into()),
            container,
        }))
    }

    /// Replaces `samples` with the mean of the next packet's channels. Returns their rate, or `None`
    /// at the end.
    pub fn next(&mut self, samples: &mut Vec<f32>) -> Result<Option<usize>> {
        let (rate, channels) = loop {
            let Some(packet) = self.next_packet()? else { return Ok(None) };
            let mut decoded = self.decode(&packet);
            if decoded.is_err() && is_bare_stream(&*self.container) {
                // Another rate or other channels need another decoder, as where an advert was put in.
                self.start_track()?;
                decoded = self.decode(&packet);
                self.false_frames += usize::from(decoded.is_err());
                if decoded.is_err() && self.false_frames <= MOST_FALSE_FRAMES {
                    continue;
                }
            }
            break decoded?;
        };
        samples.clear();
        let mean = |frame: &[f32]| frame.iter().sum::<f32>() / channels as f32;
        samples.extend(self.interleaved.chunks_exact(channels).map(mean));
        if !are_levels(samples) {
            return Err(Error::DecodeError("a sample is not a number, or far beyond full scale"));
        }
        Ok(Some(rate))
    }

    fn next_packet(&mut self) -> Result<Option<Packet>> {
        let mut packet = loop {
            match self.container.next_packet() {
                Ok(Some(packet)) if packet.track_id == self.track => break packet,
                Ok(Some(_)) => {}
                Ok(None) => return Ok(None),
                // A live recording just stops. The caller compares the length with the stated one.
                Err(Error::IoError(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    return Ok(None);
                }
                // Ogg files that were joined follow each other, each with headers of its own.
                Err(Error::ResetRequired) => self.start_track()?,
                Err(error) => return Err(error),
            }
        };
        if self.padding.is_some_and(|padding| packet.trim_end.get() > padding) {
            packet.trim_end = Default::default();
        }
        Ok(Some(packet))
    }

    fn start_track(&mut self) -> Result<()> {
        let track = self.container.default_track(TrackType::Audio);
        let track = track.ok_or(Error::DecodeError("a later part has no sound"))?;
        (self.track, self.codec) = (track.id, codec_of(track)?);
        Ok(())
    }

    /// Fills `interleaved`, and returns its rate and its channels.
    fn decode(&mut self, packet: &Packet) -> Result<(usize, usize)> {
        match &mut self.codec {
            Codec::Opus(opus) => {
                opus.decode(&packet.data, packet.trim_end.get(), &mut self.interleaved)?;
                Ok((SAMPLE_RATE, opus.channels))
            }
            Codec::Other(decoder) => {
                let decoded = decoder.decode(packet)?;
                decoded.copy_to_vec_interleaved(&mut self.interleaved);
                Ok((decoded.spec().rate() as usize, decoded.num_planes().max(1)))
            }
        }
    }
}

/// Whether every sample could be the level of a sound.
pub(crate) fn are_levels(samples: &[f32]) -> bool {
    samples.iter().fold(true, |all, sample| all & (sample.abs() <= LOUDEST))
}

fn codec_of(track: &Track) -> Result<Codec> {
    let parameters = track.codec_params.as_ref().and_then(|parameters| parameters.audio());
    let parameters = parameters.ok_or(Error::Unsupported("its codec is not supported"))?;
    if parameters.codec == CODEC_ID_OPUS {
        return Ok(Codec::Opus(Opus::new(parameters)?.into()));
    }
    let (parameters, options) = (core_of_aac(parameters.clone()), AudioDecoderOptions::default());
    let is_surround = parameters.channels.as_ref().is_some_and(|channels| channels.count() > 2);
    match symphonia::default::get_codecs().make_audio_decoder(&parameters, &options) {
        Err(Error::Unsupported(_)) if parameters.codec == CODEC_ID_AAC && is_surround => {
            Err(Error::Unsupported("it is AAC with more than two channels"))
        }
        Err(Error::Unsupported(_)) => Err(Error::Unsupported("its codec is not supported")),
        made => made.map(Codec::Other),
    }
}

/// Describes HE-AAC as the plain AAC at its core, which Symphonia can decode. The rest only adds treble
/// and stereo.
fn core_of_aac(mut parameters: AudioCodecParameters) -> AudioCodecParameters {
    const PLAIN: u16 = 2;
    let config = parameters.extra_data.as_deref().filter(|_| parameters.codec == CODEC_ID_AAC);
    let Some(config) = config.and_then(|config| config.first_chunk().copied()) else {
        return parameters;
    };
    // Five bits for the kind, four for the core's rate, four for the channels, and three flags.
    let config = u16::from_be_bytes(config);
    let (kind, rate, channels) = (config >> 11, config >> 7 & 15, config >> 3 & 15);
    let core = match kind {
        // With these values, more bytes state the rate or the channels.
        _ if rate == 15 || channels == 0 => return parameters,
        PLAIN => config,
        5 | 29 => PLAIN << 11 | rate << 7 | channels << 3,
        _ => return parameters,
    };
    parameters.extra_data = Some(core.to_be_bytes().into());
    parameters
}

/// Whether the file is only a run of frames, whose length may be an estimate from the bit rate of the first.
fn is_bare_stream(container: &dyn FormatReader) -> bool {
    [FORMAT_ID_MP1, FORMAT_ID_MP2, FORMAT_ID_MP3, FORMAT_ID_ADTS]
        .contains(&container.format_info().format)
}

fn stated_seconds(container: &dyn FormatReader, track: &Track, file_bytes: u64) -> Option<f64> {
    let parameters = track.codec_params.as_ref()?.audio()?;
    if is_bare_stream(container) {
        return None;
    }
    if container.format_info().format == FORMAT_ID_WAVE {
        let bits = parameters.bits_per_coded_sample.or(parameters.bits_per_sample).unwrap_or(64);
        let frame_bytes =
            u64::from(bits.div_ceil(8)) * parameters.channels.as_ref()?.count() as u64;
        let bytes = track.num_frames?.saturating_mul(frame_bytes);
        if bytes >= WAV_OF_UNKNOWN_LENGTH && bytes > file_bytes {
            return None;
        }
    }
    let of_track = track.time_base.zip(track.duration);
    // Matroska states only the whole file's length, and a video may outlast its sound.
    let whole = container.media_info();
    let of_file = whole.time_base.zip(whole.duration).filter(|_| container.tracks().len() == 1);
    let (unit, duration) = of_track.or(of_file)?;
    Some(unit.calc_duration(duration)?.as_secs_f64())
}
