//! Filling in the middle of a text, with the tokens that each family was trained on.

use mlxcel_base::{Error, ErrorKind, Result};

use super::vocabulary::Vocabulary;
use crate::chat::{ControlTokens, EscapeMark, Privilege};

/// A gap in a text, such as a file at an editor's cursor. The answer is what belongs in the gap.
///
/// ```
/// # use mlxcel_text::tokenizer::{Infill, Prompt};
/// let prompt = Prompt::Infill(Infill::new("def add(a, b):\n    return ", "\n\nprint(add(1, 2))\n"));
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Infill {
    /// The text before the gap.
    pub prefix: String,
    /// The text after the gap.
    pub suffix: String,
    /// Other files for the model to read first, each a name and a text, the least useful first.
    pub files: Vec<(String, String)>,
}

impl Infill {
    /// The gap between `prefix` and `suffix`.
    pub fn new(prefix: impl Into<String>, suffix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), suffix: suffix.into(), files: Vec::new() }
    }

    /// Drops the first quarter of the other files, or if there are none, the quarter of each side
    /// that is farthest from the gap. Gives `false` if nothing was left to drop.
    pub fn shorten(&mut self) -> bool {
        let Self { prefix, suffix, files } = self;
        if !files.is_empty() {
            files.drain(..files.len().div_ceil(4));
            return true;
        }
        let has_text = !prefix.is_empty() || !suffix.is_empty();
        prefix.drain(..prefix.ceil_char_boundary(prefix.len().div_ceil(4)));
        suffix.truncate(suffix.floor_char_boundary(suffix.len() * 3 / 4));
        has_text
    }

    pub(super) fn bytes(&self) -> usize {
        let of_file = |file: &(String, String)| size_of_val(file) + file.0.len() + file.1.len();
        self.prefix.len() + self.suffix.len() + self.files.iter().map(of_file).sum::<usize>()
    }
}

/// The tokens before the prefix, before the suffix and before the answer.
struct Markers {
    prefix: &'static str,
    suffix: &'static str,
    middle: Option<&'static str>,
    is_suffix_first: bool,
}

const fn in_order(prefix: &'static str, suffix: &'static str, middle: &'static str) -> Markers {
    Markers { prefix, suffix, middle: Some(middle), is_suffix_first: false }
}

static MARKERS: [Markers; 9] = [
    // Qwen, Granite 4 and CodeGemma
    in_order("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    // Granite 3 and StarCoder
    in_order("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    // DeepSeek
    in_order("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    // GLM
    in_order("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    // LFM2
    in_order("<|fim_pre|>", "<|fim_suf|>", "<|fim_mid|>"),
    // Falcon-H1
    in_order("<|prefix|>", "<|suffix|>", "<|middle|>"),
    // Code Llama
    in_order("▁<PRE>", "▁<SUF>", "▁<MID>"),
    // Mistral
    Markers { prefix: "[PREFIX]", suffix: "[SUFFIX]", middle: None, is_suffix_first: true },
    // Seed-Coder
    Markers {
        is_suffix_first: true,
        ..in_order("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>")
    },
];

/// The tokens that open a repository and a file, and that end a document, in any family.
const REPOSITORY: [&str; 4] = ["<|repo_name|>", "<|reponame|>", "<repo_name>", "<reponame>"];
const FILE: [&str; 5] =
    ["<|file_sep|>", "<|file_separator|>", "<|filename|>", "<file_sep>", "<filename>"];
const ENDS: [&str; 5] = ["<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "▁<EOT>", "[MIDDLE]"];

/// How one model is asked to fill a gap.
pub(super) struct InfillFormat {
    markers: &'static Markers,
    repository: Option<&'static str>,
    file: Option<&'static str>,
    control_tokens: ControlTokens,
    /// The tokens that end the answer. A model that has filled the gap often starts another file.
    pub ends: Vec<u32>,
}

/// The prompt for a gap.
pub(super) struct InfillText {
    pub text: String,
    /// Breaks the spellings of control tokens in the user's text.
    pub mark: EscapeMark,
    /// Where the other files end, which stay the same from one keystroke to the next.
    pub files_end: usize,
}

impl InfillFormat {
    pub fn of(vocabulary: &Vocabulary) -> Result<Self> {
        let id_of = |name: &str| {
            let mut added = vocabulary.added_tokens();
            let (id, _) = added.find(|(_, token)| token.content == name)?;
            vocabulary.has_row_for(id).then_some(id)
        };
        let names_in =
            |markers: &Markers| [markers.prefix, markers.suffix].into_iter().chain(markers.middle);
        let has_all = |markers: &&Markers| names_in(markers).all(|name| id_of(name).is_some());
        let markers = MARKERS.iter().find(has_all).ok_or_else(|| {
            let message = "this model has no tokens for filling in the middle; choose one that was \
                           trained for it, such as Qwen2.5-Coder or Granite";
            Error::new(ErrorKind::Unsupported, message)
        })?;
        let names = names_in(markers).chain(REPOSITORY).chain(FILE).chain(ENDS);
        let ends = Vec::from_iter(names.filter_map(id_of));
        let control_tokens = (vocabulary.added_tokens())
            .filter(|(id, token)| token.special || ends.contains(id))
            .map(|(_, token)| (token.content.clone(), Privilege::Template));
        Ok(Self {
            markers,
            repository: REPOSITORY.into_iter().find(|name| id_of(name).is_some()),
            file: FILE.into_iter().find(|name| id_of(name).is_some()),
            control_tokens: ControlTokens::new(control_tokens)?,
            ends,
        })
    }

    pub fn render(&self, Infill { prefix, suffix, files }: &Infill) -> Result<InfillText> {
        let of_files = files.iter().flat_map(|(name, text)| [name.as_str(), text]);
        let mark =
            EscapeMark::absent_from(&String::from_iter(of_files.chain([&**prefix, suffix])))?;
        let escape = |text: &str| self.control_tokens.escape_text(text, mark);
        let mut text = String::new();
        if let Some(repository) = self.repository.filter(|_| !files.is_empty()) {
            text += &format!("{repository}project\n");
        }
        for (name, content) in files {
            let file = escape(&format!("{name}\n{}\n", content.trim_end_matches('\n')));
            text += &format!("{}{file}", self.file.unwrap_or("\n"));
        }
        if !files.is_empty() {
            text += &self.file.map_or("\n".into(), |file| format!("{file}untitled\n"));
        }
        let files_end = text.len();
        let markers = self.markers;
        let mut sides = [(markers.prefix, prefix), (markers.suffix, suffix)];
        sides.rotate_left(markers.is_suffix_first.into());
        text.extend(sides.map(|(marker, side)| marker.to_owned() + &escape(side)));
        text.extend(markers.middle);
        Ok(InfillText { text, mark, files_end })
    }
}
