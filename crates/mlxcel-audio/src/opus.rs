//! Opus, which browsers record and Symphonia has no decoder for.

use ropus::OpusMSDecoder;
use symphonia::core::codecs::audio::AudioCodecParameters;
use symphonia::core::errors::{Error, Result};

use crate::resample::SAMPLE_RATE;

/// The rate that Opus's headers and containers count samples in.
pub(crate) const OPUS_RATE: usize = 48_000;
/// A packet holds 120 ms at most.
const LONGEST_PACKET: usize = SAMPLE_RATE * 120 / 1000;

/// Decodes straight to [`SAMPLE_RATE`], as Opus can.
pub(crate) struct Opus {
    decoder: OpusMSDecoder,
    pub channels: usize,
    /// The samples of the encoder's delay that are still to be dropped.
    delay: usize,
    samples: Vec<i16>,
}

impl Opus {
    /// Reads the identification header of RFC 7845. MP4 stores its numbers big-endian, as version 0.
    pub fn new(parameters: &AudioCodecParameters) -> Result<Self> {
        let invalid = || Error::DecodeError("the Opus header is not valid");
        // CAF, in which Apple's Messages keeps voice notes, states only the channels.
        let channels = parameters.channels.as_ref().map_or(0, |channels| channels.count() as u8);
        let plain = [1, channels, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let header =
            parameters.extra_data.as_deref().and_then(|data| data.strip_prefix(b"OpusHead"));
        let header = header.unwrap_or(&plain);
        let &[version, channels, first, second, _, _, _, _, _, _, ref table @ ..] = header else {
            return Err(invalid());
        };
        let read = if version == 0 { u16::from_be_bytes } else { u16::from_le_bytes };
        let (streams, coupled, mapping) = match table {
            [0, ..] if (1..=2).contains(&channels) => (1, channels - 1, &[0, 1][..]),
            [1..=255, streams, coupled, mapping @ ..] => (*streams, *coupled, mapping),
            _ => return Err(invalid()),
        };
        let mapping = mapping.get(..channels.into()).ok_or_else(invalid)?;
        let [count, streams, coupled] = [channels, streams, coupled].map(i32::from);
        let decoder = OpusMSDecoder::new(SAMPLE_RATE as i32, count, streams, coupled, mapping)
            .map_err(|_| invalid())?;
        let delay = usize::from(read([first, second])) * SAMPLE_RATE / OPUS_RATE;
        Ok(Self { decoder, channels: channels.into(), delay, samples: Vec::new() })
    }

    /// Replaces `interleaved` with the packet's samples, less `padding` samples at [`OPUS_RATE`].
    pub fn decode(
        &mut self,
        packet: &[u8],
        padding: u64,
        interleaved: &mut Vec<f32>,
    ) -> Result<()> {
        self.samples.resize(LONGEST_PACKET * self.channels, 0);
        let (bytes, room) = (packet.len() as i32, LONGEST_PACKET as i32);
        let frames = (self.decoder.decode(Some(packet), bytes, &mut self.samples, room, false))
            .map_err(|_| Error::DecodeError("an Opus packet is not valid"))?;
        let frames = (frames as usize).saturating_sub(padding as usize / (OPUS_RATE / SAMPLE_RATE));
        let skipped = self.delay.min(frames);
        self.delay -= skipped;
        let kept = &self.samples[skipped * self.channels..frames * self.channels];
        interleaved.clear();
        interleaved.extend(kept.iter().map(|&sample| f32::from(sample) / 32_768.0));
        Ok(())
    }
}
