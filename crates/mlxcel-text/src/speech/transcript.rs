//! What was said in a recording, and when.

use serde::Serialize;

/// The text of a recording. Times are seconds from its start.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Transcript {
    /// The text of all segments.
    pub text: String,
    /// The code of the language that is spoken, such as `en`. `None` if it was to be detected, and
    /// nobody speaks.
    pub language: Option<String>,
    /// The length of the recording.
    pub duration: f64,
    /// Phrases or sentences, in order.
    pub segments: Vec<Segment>,
}

/// A phrase or a sentence.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Segment {
    /// When it starts.
    pub start: f64,
    /// When it ends.
    pub end: f64,
    /// Its text. That starts with a space, in a language that has spaces.
    pub text: String,
    /// Its words, if they were asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub words: Option<Vec<Word>>,
    /// Its tokens, with the timestamps around them.
    pub tokens: Vec<u32>,
    /// Where its window starts, in hundredths of a second. The fields that follow are of that window.
    pub seek: usize,
    /// The temperature that was sampled at. It is raised only to get out of a loop.
    pub temperature: f32,
    /// The mean log-probability of the tokens. Below -1, the model is unsure.
    pub avg_logprob: f32,
    /// How well the text compresses. Above 2.4, it repeats itself.
    pub compression_ratio: f32,
    /// The model's probability that nobody speaks.
    pub no_speech_prob: f32,
}

/// A word with its punctuation, or a character in a language without spaces.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Word {
    /// Its text, with no space around it.
    pub word: String,
    /// When it starts.
    pub start: f64,
    /// When it ends.
    pub end: f64,
}

impl Transcript {
    /// Adds the next `segments`.
    pub fn extend(&mut self, segments: Vec<Segment>) {
        for segment in &segments {
            let text = segment.text.trim_end();
            self.text.push_str(if self.text.is_empty() { text.trim_start() } else { text });
        }
        self.segments.extend(segments);
    }
}
