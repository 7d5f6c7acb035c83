//! All that one checkpoint takes beside text.

use mlxcel_audio::Recording;
use mlxcel_base::{Error, Result};
use mlxcel_image::ImageProcessor;

use crate::audio::AudioProcessor;
use crate::expansion::{Expansion, Limits, Span};
use crate::media::{Media, MediaKind};
use crate::video::VideoProcessor;

/// Turns media into placeholder tokens and spans, as one checkpoint wants them. Any thread can use
/// it. The default takes nothing, as for a text model.
///
/// A mistake in the settings for video or audio is kept for the request that needs them, so that the
/// model still serves all others.
#[derive(Default)]
pub struct Processor {
    /// For a model that takes images.
    pub image: Option<ImageProcessor>,
    /// For a model that takes video.
    pub video: Option<Result<VideoProcessor>>,
    /// For a model that takes audio.
    pub audio: Option<Result<AudioProcessor>>,
    /// The kinds that the config provides for, but whose tower a conversion has dropped.
    pub towerless: Vec<MediaKind>,
}

/// How a prompt's text stands for one kind of media.
#[derive(Clone, Copy)]
pub struct Tags<'a> {
    /// What a chat template writes.
    pub marker: &'a str,
    /// The token whose embeddings the features replace.
    pub placeholder: &'a str,
}

impl Processor {
    /// The tags of `kind`, or an error that says why the model does not take it.
    pub fn tags(&self, kind: MediaKind) -> Result<Tags<'_>> {
        let (marker, placeholder) = match kind {
            MediaKind::Image => self.image().map(|one| (&one.marker, &one.placeholder))?,
            MediaKind::Video => self.video().map(|one| (&one.marker, &one.placeholder))?,
            MediaKind::Audio => self.audio().map(|one| (&one.marker, &one.placeholder))?,
        };
        Ok(Tags { marker, placeholder })
    }

    /// Each kind that the config provides for, with its tags.
    pub fn all_tags(&self) -> impl Iterator<Item = (MediaKind, Tags<'_>)> {
        MediaKind::ALL.into_iter().filter_map(|kind| Some((kind, self.tags(kind).ok()?)))
    }

    /// Whether the model's family, config and weights provide for `kind`.
    pub fn takes(&self, kind: MediaKind) -> bool {
        let has_processor = match kind {
            MediaKind::Image => self.image.is_some(),
            MediaKind::Video => self.video.is_some(),
            MediaKind::Audio => self.audio.is_some(),
        };
        has_processor && !self.towerless.contains(&kind)
    }

    /// Fails, and says why, unless the model takes `kind`.
    pub fn check_takes(&self, kind: MediaKind) -> Result<()> {
        if self.takes(kind) { self.tags(kind).map(drop) } else { Err(self.refusal(kind)) }
    }

    /// Says what the model takes, as in "this model reads only text and images".
    pub fn reads_only(&self) -> String {
        let name = |kind: MediaKind| if kind == MediaKind::Image { "images" } else { kind.name() };
        let kinds = MediaKind::ALL.into_iter().filter(|&kind| self.takes(kind));
        let taken = match Vec::from_iter(["text"].into_iter().chain(kinds.map(name))).split_last() {
            Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
            _ => "text".into(),
        };
        let reason = match self.towerless[..] {
            [] => "",
            [MediaKind::Audio] => ", as it was saved without its audio tower",
            _ => ", as it was saved without its vision tower",
        };
        format!("this model reads only {taken}{reason}")
    }

    /// Decodes `media`, and cuts it into spans.
    pub fn expand(&self, media: &Media, limits: Limits) -> Result<Expansion> {
        self.check_takes(media.kind())?;
        let expansion = match media {
            Media::Image(image) => {
                let tiled = self.image()?.expand(image, limits.max_tiles)?;
                let spans = tiled.tile_groups.into_iter().map(Span::Tiles).collect();
                Expansion { text: tiled.text, spans }
            }
            Media::Video(video) => self.video()?.expand(video, limits)?,
            Media::Audio(recording) => self.expand_audio(recording, limits)?,
        };
        (limits.check_tokens)(expansion.tokens())?;
        Ok(expansion)
    }

    fn expand_audio(&self, recording: &Recording, limits: Limits) -> Result<Expansion> {
        let processor = self.audio()?;
        let spans = processor.spans(recording, &|| limits.check_wanted())?;
        let text = processor.text(spans.iter().map(|span| span.tokens).sum());
        Ok(Expansion { text, spans: spans.into_iter().map(Span::Audio).collect() })
    }

    fn image(&self) -> Result<&ImageProcessor> {
        self.image.as_ref().ok_or_else(|| self.refusal(MediaKind::Image))
    }

    fn video(&self) -> Result<&VideoProcessor> {
        let processor = self.video.as_ref().ok_or_else(|| self.refusal(MediaKind::Video))?;
        processor.as_ref().map_err(unusable)
    }

    fn audio(&self) -> Result<&AudioProcessor> {
        let processor = self.audio.as_ref().ok_or_else(|| self.refusal(MediaKind::Audio))?;
        processor.as_ref().map_err(unusable)
    }

    fn refusal(&self, kind: MediaKind) -> Error {
        Error::input(format!("the prompt has {}, but {}", kind.one(), self.reads_only()))
    }
}

/// The model itself is sound, so it is the request that is refused.
fn unusable(mistake: &Error) -> Error {
    Error::input(mistake)
}
