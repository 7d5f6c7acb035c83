//! Segments as subtitles.

use super::{Segment, Transcript};

/// A format of subtitles.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum SubtitleFormat {
    /// SubRip.
    Srt,
    /// WebVTT.
    Vtt,
}

/// Writes subtitles a segment at a time.
pub struct Subtitles {
    format: SubtitleFormat,
    cues: usize,
}

impl Subtitles {
    /// Also returns the text that the file starts with.
    pub fn start(format: SubtitleFormat) -> (Self, &'static str) {
        (Self { format, cues: 0 }, if format == SubtitleFormat::Vtt { "WEBVTT\n\n" } else { "" })
    }

    /// The segment's cue, or a cue for each of its words if those are timed. An empty line follows each.
    pub fn cues(&mut self, segment: &Segment) -> String {
        match &segment.words {
            None => self.cue([segment.start, segment.end], &segment.text),
            Some(words) => {
                words.iter().map(|word| self.cue([word.start, word.end], &word.word)).collect()
            }
        }
    }

    fn cue(&mut self, times: [f64; 2], text: &str) -> String {
        self.cues += 1;
        // An empty line would end the cue, and an arrow would start another.
        let mut text = Vec::from_iter(text.split_whitespace()).join(" ");
        let (number, decimal) = match self.format {
            SubtitleFormat::Srt => {
                text = text.replace("-->", "→");
                (format!("{}\n", self.cues), ',')
            }
            SubtitleFormat::Vtt => {
                text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
                (String::new(), '.')
            }
        };
        let [start, end] = times.map(|seconds| {
            let millis = (seconds * 1000.0).round() as u64;
            let (hours, minutes) = (millis / 3_600_000, millis / 60_000 % 60);
            format!(
                "{hours:02}:{minutes:02}:{:02}{decimal}{:03}",
                millis / 1000 % 60,
                millis % 1000
            )
        });
        format!("{number}{start} --> {end}\n{text}\n\n")
    }

    /// The whole file for `transcript`.
    pub fn of(transcript: &Transcript, format: SubtitleFormat) -> String {
        let (mut subtitles, start) = Self::start(format);
        let cues = transcript.segments.iter().map(|segment| subtitles.cues(segment));
        [start.to_owned()].into_iter().chain(cues).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cues_have_their_formats_times_and_text_stays_text() {
        let segment = |start, end, text: &str| Segment {
            start,
            end,
            text: text.into(),
            words: None,
            tokens: Vec::new(),
            seek: 0,
            temperature: 0.0,
            avg_logprob: 0.0,
            compression_ratio: 1.0,
            no_speech_prob: 0.0,
        };
        let mut transcript = Transcript::default();
        transcript.extend(vec![
            segment(0.0, 59.9996, " Hi."),
            segment(3661.02, 3662.5, " a\n\nb --> <c> &"),
        ]);
        assert_eq!(
            Subtitles::of(&transcript, SubtitleFormat::Srt),
            "1\n00:00:00,000 --> 00:01:00,000\nHi.\n\n2\n01:01:01,020 --> 01:01:02,500\na b → <c> &\n\n"
        );
        assert_eq!(
            Subtitles::of(&transcript, SubtitleFormat::Vtt),
            "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\nHi.\n\n\
             01:01:01.020 --> 01:01:02.500\na b --&gt; &lt;c&gt; &amp;\n\n"
        );
    }
}
