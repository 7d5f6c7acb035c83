//! What the model wrote for one window, and the segments in it.

use std::io::Write;
use std::ops::Range;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use mlxcel_base::Result;

use super::words::words;
use super::{Language, Segment, SpeechVocabulary, Word};

/// Timestamps, and the encoder's outputs, are a step apart.
pub const STEPS_PER_SECOND: usize = 50;
/// Text that compresses better than this repeats itself. The three thresholds are those of Whisper's paper.
const REPETITIVE: f32 = 2.4;
const UNSURE: f32 = -1.0;
const SILENT: f32 = 0.6;
/// Made to write something for silence, the model is often sure of a few tokens such as "Thank you." A lone
/// word that was really said stays below this probability of no speech.
const SURELY_SILENT: f32 = 0.8;
const STOCK_PHRASE: usize = 12;

/// One attempt at a window.
#[derive(Clone, Debug)]
pub struct WindowOutput {
    /// The language that the prompt named.
    pub language: Language,
    /// Text and timestamps, without the end token.
    pub tokens: Vec<u32>,
    /// Whether the end token followed. If not, the output looped or filled the context.
    pub has_ended: bool,
    /// The temperature that was sampled at.
    pub temperature: f32,
    /// The mean log-probability of the tokens, the end token included.
    pub avg_logprob: f32,
    /// The probability that nobody speaks.
    pub no_speech_prob: f32,
    /// For each token, the step at which the next begins. `None` unless words are timed.
    pub token_ends: Option<Vec<usize>>,
}

impl WindowOutput {
    /// Whether the model takes the window to hold no speech.
    pub fn is_silent(&self) -> bool {
        let is_stock_phrase =
            self.no_speech_prob > SURELY_SILENT && self.tokens.len() <= STOCK_PHRASE;
        is_stock_phrase || self.no_speech_prob > SILENT && self.is_unsure()
    }

    /// Whether the tokens were unlikely, on the whole.
    pub fn is_unsure(&self) -> bool {
        self.avg_logprob < UNSURE
    }

    /// Whether the text repeats itself.
    pub fn loops(&self, vocabulary: &SpeechVocabulary) -> Result<bool> {
        Ok(self.compression_ratio(vocabulary)? > REPETITIVE)
    }

    fn compression_ratio(&self, vocabulary: &SpeechVocabulary) -> Result<f32> {
        let text = vocabulary.decode(&self.tokens)?;
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
        let packed = encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish());
        Ok(text.len() as f32 / packed.expect("writing to memory cannot fail").len() as f32)
    }

    /// The whole segments of the window that covers these `steps` of a recording. Also returns the step at which
    /// the next window starts, if that is within this one because it cut a segment short.
    pub fn segments(
        &self,
        vocabulary: &SpeechVocabulary,
        steps: Range<usize>,
    ) -> Result<(Vec<Segment>, Option<usize>)> {
        let step_at = |index: usize| Some(vocabulary.step_of(*self.tokens.get(index)?)? as usize);
        let (ranges, is_cut) =
            cut(&Vec::from_iter((0..self.tokens.len()).map(|at| step_at(at).is_some())));
        let seconds = |step: usize| (steps.start + step) as f64 / STEPS_PER_SECOND as f64;
        let compression_ratio = self.compression_ratio(vocabulary)?;
        let (mut segments, mut last_end) = (Vec::new(), 0);
        for range in ranges {
            let start = step_at(range.start).unwrap_or(0);
            last_end = step_at(range.end - 1).filter(|&end| end > start).unwrap_or(steps.len());
            let tokens = &self.tokens[range.clone()];
            let text = vocabulary.decode(tokens)?;
            // What starts after the recording's end was heard in the silence that fills the window up.
            if text.trim().is_empty() || start >= steps.len() {
                continue;
            }
            let timed = |ends: &Vec<usize>| -> Result<Vec<Word>> {
                let before =
                    |token: usize| (range.start + token).checked_sub(1).map_or(0, |at| ends[at]);
                let word = |(word, tokens): (String, Range<usize>)| Word {
                    word,
                    start: seconds(before(tokens.start)),
                    end: seconds(before(tokens.end)),
                };
                Ok(words(vocabulary, &self.language, tokens)?.into_iter().map(word).collect())
            };
            segments.push(Segment {
                start: seconds(start),
                end: seconds(last_end),
                text,
                words: self.token_ends.as_ref().map(timed).transpose()?,
                tokens: tokens.into(),
                seek: steps.start * 100 / STEPS_PER_SECOND,
                temperature: self.temperature,
                avg_logprob: self.avg_logprob,
                compression_ratio,
                no_speech_prob: self.no_speech_prob,
            });
        }
        Ok((segments, is_cut.then_some(steps.start + last_end.max(1))))
    }
}

/// The tokens of each whole segment, and whether another has begun after those. Two timestamps in a row are
/// the end of one segment and the start of the next.
fn cut(is_timestamp: &[bool]) -> (Vec<Range<usize>>, bool) {
    let count = is_timestamp.len();
    let mut ends =
        Vec::from_iter((1..count).filter(|&at| is_timestamp[at - 1] && is_timestamp[at]));
    let is_cut = !ends.is_empty() && !is_timestamp.ends_with(&[false, true]);
    ends.extend((!is_cut && count > 0).then_some(count));
    let starts = [0].into_iter().chain(ends.clone());
    (starts.zip(ends).map(|(start, end)| start..end).collect(), is_cut)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_that_the_window_cuts_short_is_left_for_the_next() {
        let cut = |form: &str| {
            let (ranges, is_cut) = cut(&Vec::from_iter(form.chars().map(|token| token == '|')));
            (
                Vec::from_iter(ranges.into_iter().map(|range| form[range].to_owned())).join(" "),
                is_cut,
            )
        };
        assert_eq!(cut("|ab||c|"), ("|ab| |c|".into(), false));
        assert_eq!(cut("|ab||c||"), ("|ab| |c|".into(), true));
        assert_eq!(cut("|ab||c"), ("|ab|".into(), true));
        assert_eq!(cut("|ab"), ("|ab".into(), false));
        assert_eq!(cut(""), (String::new(), false));
    }
}
