//! Tokenizes texts for embedding and reranking models, and truncates them to the model's limit.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use mlxcel_base::retrieval::Text;
use mlxcel_base::{Config, Error, Result};
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{Encoding, NormalizerWrapper, Token};

use super::files::{self, LoadedTokenizer, TokenizerClass};
use super::judge::JudgePrompt;

/// Cutting a text changes the tokens near the cut, so this many extra tokens are made and dropped.
const MARGIN_TOKENS: usize = 128;
/// A first estimate of a token's length.
const BYTES_PER_TOKEN: usize = 6;
/// Tokenizing stops after this many bytes for each wanted token. Such a text is white space or one
/// endless word, and each byte takes some 250 bytes of memory.
const MOST_BYTES_PER_TOKEN: usize = 64;
const LEAST_REACH_BYTES: usize = 256 << 10;
/// When both texts of a pair are truncated, the longer keeps the odd token. Texts beyond this many
/// times the limit count as equally long.
const COMPARED_LIMITS: usize = 8;
/// A judge's query is cut only where it would leave its documents less than one in so many tokens.
const DOCUMENT_SHARE: usize = 8;
/// Ids that stand for the first and the second text in a [`Frame`].
const PLACEHOLDERS: [u32; 2] = [u32::MAX, u32::MAX - 1];

/// A text's tokens, and whether it had more.
pub struct Passage {
    /// The tokens, with the special ones around them.
    pub text: Text,
    /// Whether the text had more tokens than the limit.
    pub is_cut: bool,
}

/// The start of a text's tokens, with no special ones around them.
struct Opening {
    ids: Vec<u32>,
    is_whole: bool,
}

/// A query's tokens, ready to be paired with documents. For a judge they are all of its prompt up to the
/// document.
pub struct Query {
    ids: Arc<[u32]>,
    is_whole: bool,
}

/// The special tokens that the tokenizer puts around one text or a pair, with a placeholder for
/// each text, as token ids and segment ids.
type Frame = Vec<(u32, u32)>;

/// The tokenizer of an embedding or reranking model.
pub struct PassageTokenizer {
    inner: tokenizers::Tokenizer,
    single: Frame,
    pair: Frame,
    /// Takes the place of `pair`, for a language model that reranks.
    judge: Option<JudgePrompt>,
    max_tokens: usize,
    vocab_size: u32,
}

impl PassageTokenizer {
    /// Reads the tokenizer in `folder`. `config` is the model's, and texts are cut at `max_tokens`.
    pub fn read(
        folder: &Path,
        config: &Config,
        lowercases: bool,
        max_tokens: usize,
    ) -> Result<Self> {
        let tokenizer_config = Config::read_if_present(&folder.join("tokenizer_config.json"))?;
        tokenizer_config.only("truncation_side", "right")?;
        let LoadedTokenizer { mut inner, named_tokens, .. } =
            files::load(folder, &tokenizer_config, config)?;
        if lowercases {
            let mut steps = vec![NormalizerWrapper::from(Lowercase)];
            steps.extend(inner.get_normalizer().cloned());
            inner.with_normalizer(Some(Sequence::new(steps))).map_err(Error::model)?;
        }
        let single = frame(&inner, false)?;
        let separator =
            named_tokens.get("sep_token").and_then(|name| inner.token_to_id(name.as_str()?));
        let pair = match (TokenizerClass::of(&tokenizer_config, config)?, separator) {
            (TokenizerClass::Bert, Some(end)) => {
                [&single[..], &[(PLACEHOLDERS[1], 1), (end, 1)]].concat()
            }
            _ => {
                // transformers hands a model the segments only if the tokenizer says so.
                let inputs: Vec<String> =
                    tokenizer_config.optional("model_input_names")?.unwrap_or_default();
                let has_segments = inputs.iter().any(|input| input == "token_type_ids");
                let with_segment = |(id, segment)| (id, if has_segments { segment } else { 0 });
                frame(&inner, true)?.into_iter().map(with_segment).collect()
            }
        };
        let vocab_size = config.size("vocab_size")? as u32;
        Ok(Self { inner, single, pair, judge: None, max_tokens, vocab_size })
    }

    /// Makes pairs into Qwen3-Reranker's prompt. `folder` is the tokenizer's.
    pub fn for_judge(mut self, folder: &Path) -> Result<Self> {
        let tokenizer_config = Config::read_if_present(&folder.join("tokenizer_config.json"))?;
        self.judge = Some(JudgePrompt::new(folder, &tokenizer_config, &self.inner)?);
        // A document that spells the end of its turn must not be able to give its own verdict.
        self.inner.set_encode_special_tokens(true);
        Ok(self)
    }

    /// A judge's tokens for "yes" and "no".
    pub fn answer_tokens(&self) -> Result<[u32; 2]> {
        let answers = self.judge.as_ref().and_then(|judge| judge.answers);
        answers.ok_or_else(|| Error::model("the tokenizer has no tokens for `yes` and `no`"))
    }

    /// The length at which a text or a pair is truncated: the model's limit, or a lower one that is
    /// `asked` for. Refuses a limit that the special tokens alone would fill.
    pub fn limit(&self, asked: Option<usize>, is_for_pairs: bool) -> Result<usize> {
        let limit = asked.map_or(self.max_tokens, |asked| asked.min(self.max_tokens));
        let least = match &self.judge {
            Some(judge) => judge.token_count() + DOCUMENT_SHARE,
            None if is_for_pairs => self.pair.len(),
            None => self.single.len(),
        };
        if limit >= least {
            return Ok(limit);
        }
        Err(Error::input(format!(
            "a context of {limit} tokens leaves no room for text; this model needs at least {least}"
        )))
    }

    /// Tokenizes `prompt` and `text` as one text.
    pub fn single(&self, prompt: &str, text: &str, limit: usize) -> Result<Passage> {
        let room = limit + 1 - self.single.len();
        let Opening { ids, is_whole } = self.opening(prompt, text, room)?;
        let text = self.framed(&self.single, [&ids[..room.min(ids.len())], &[]])?;
        Ok(Passage { text, is_cut: !is_whole || ids.len() > room })
    }

    /// How many tokens at a text's start belong to `prompt`, as sentence-transformers counts them.
    pub fn prompt_tokens(&self, prompt: &str, limit: usize) -> Result<usize> {
        if prompt.is_empty() {
            return Ok(0);
        }
        let length = self.single(prompt, "", limit)?.text.ids.len();
        Ok(length - usize::from(!self.closing().is_empty()))
    }

    /// A passage of the caller's token ids. If they are truncated, they keep their closing special
    /// tokens.
    ///
    /// Ids that lack the model's special tokens are refused. They are almost surely another
    /// tokenizer's, and would give a vector that means nothing.
    pub fn given(&self, ids: &[u32], limit: usize) -> Result<Passage> {
        let with_advice = |complaint: &dyn Display| {
            Error::input(format!(
                "{complaint}; token ids must be the model's own. LangChain sends tiktoken's unless \
                 you set check_embedding_ctx_length=False"
            ))
        };
        let closing = self.closing();
        let is_cut = ids.len() > limit;
        let kept =
            if is_cut { [&ids[..limit - closing.len()], &closing].concat() } else { ids.into() };
        let text = self.checked(Text { ids: kept, ..Text::default() });
        let text = text.map_err(|error| with_advice(&error))?;
        let frame = self.single.iter().map(|&(id, _)| id);
        let start = Vec::from_iter(frame.take_while(|&id| id != PLACEHOLDERS[0]));
        if !ids.starts_with(&start) || !ids.ends_with(&closing) {
            return Err(with_advice(&format_args!(
                "the ids lack the model's start and end tokens, {start:?} and {closing:?}"
            )));
        }
        Ok(Passage { text, is_cut })
    }

    /// Tokenizes a query once for all its documents, and keeps at `most` so many tokens. `limit` is that of
    /// the pairs.
    pub fn query(&self, prompt: &str, query: &str, most: usize, limit: usize) -> Result<Query> {
        let Some(judge) = &self.judge else {
            let Opening { ids, is_whole } =
                self.opening(prompt, query, most.min(COMPARED_LIMITS * self.max_tokens))?;
            return Ok(Query { ids: ids.into(), is_whole });
        };
        let before = JudgePrompt::before_query(prompt);
        let room = limit - judge.token_count();
        let instruction = self.opening(before.trim_end(), "", room)?.ids.len();
        let kept = instruction.saturating_add(most).min(room - room / DOCUMENT_SHARE);
        if kept <= instruction {
            return Err(Error::input(format!(
                "a context of {limit} tokens leaves no room for a query after the model's instruction"
            )));
        }
        let Opening { mut ids, is_whole } =
            self.opening(&before, &format!("{query}\n"), kept + judge.line_end.len())?;
        if !is_whole {
            ids.truncate(kept);
            ids.extend(&judge.line_end);
        }
        let text = self.checked(Text {
            ids: [&judge.opening[..], &ids, &judge.middle].concat(),
            ..Text::default()
        })?;
        Ok(Query { ids: text.ids.into(), is_whole })
    }

    /// Pairs `query` with a document, of which at `most` so many tokens are kept. A pair that is
    /// still longer than `limit` loses tokens from its longer text, or for a judge from the document.
    pub fn pair(
        &self,
        query: &Query,
        document: &str,
        most: usize,
        limit: usize,
    ) -> Result<Passage> {
        if let Some(judge) = &self.judge {
            let room = limit - query.ids.len() - judge.closing.len();
            let Opening { ids, is_whole } = self.opening(" ", document, most.min(room))?;
            let ids = [&ids[..], &judge.closing].concat();
            let text =
                self.checked(Text { prefix: Some(query.ids.clone()), ids, ..Text::default() })?;
            return Ok(Passage { text, is_cut: !is_whole || !query.is_whole });
        }
        let room = limit + 2 - self.pair.len();
        let document = self.opening("", document, most.min(room.max(query.ids.len())))?;
        let [first, second] = share_room([query.ids.len(), document.ids.len()], room);
        let is_cut = first + second < query.ids.len() + document.ids.len();
        Ok(Passage {
            text: self.framed(&self.pair, [&query.ids[..first], &document.ids[..second]])?,
            is_cut: is_cut || !query.is_whole || !document.is_whole,
        })
    }

    /// The first `wanted` tokens of `prompt` and `text`. A window on the text doubles until it
    /// holds them, so a long text is not tokenized whole.
    fn opening(&self, prompt: &str, text: &str, wanted: usize) -> Result<Opening> {
        let reach = LEAST_REACH_BYTES.max(wanted * MOST_BYTES_PER_TOKEN);
        let mut bytes = reach.min((wanted + MARGIN_TOKENS) * BYTES_PER_TOKEN);
        loop {
            let head = &prompt[..prompt.floor_char_boundary(bytes)];
            let left = if head.len() < prompt.len() { 0 } else { bytes - head.len() };
            let window = [head, &text[..text.floor_char_boundary(left)]].concat();
            let encoding = self.inner.encode_fast(window.as_str(), false);
            let encoding = encoding
                .map_err(|error| Error::input(format!("cannot tokenize a text: {error}")))?;
            let ids = encoding.get_ids();
            let is_whole = window.len() == prompt.len() + text.len();
            let has_room = ids.len() < wanted.min(self.max_tokens);
            if bytes == reach && has_room && !is_whole && has_word_after(text, left) {
                return Err(Error::input(format!(
                    "its first {reach} bytes have only {} tokens, and no more of a text is read; \
                     remove its long runs of blanks or its endless words",
                    ids.len()
                )));
            }
            if is_whole || ids.len() >= wanted + MARGIN_TOKENS || bytes == reach {
                let kept = ids.len().min(wanted);
                return Ok(Opening {
                    ids: ids[..kept].into(),
                    is_whole: is_whole && kept == ids.len(),
                });
            }
            bytes = reach.min(2 * bytes);
        }
    }

    fn closing(&self) -> Vec<u32> {
        let ids = self.single.iter().map(|&(id, _)| id);
        ids.skip_while(|&id| id != PLACEHOLDERS[0]).skip(1).collect()
    }

    fn framed(&self, frame: &Frame, parts: [&[u32]; 2]) -> Result<Text> {
        let mut text = Text::default();
        for &(id, segment) in frame {
            match PLACEHOLDERS.iter().position(|&placeholder| placeholder == id) {
                Some(part) => text.ids.extend(parts[part]),
                None => text.ids.push(id),
            }
            text.type_ids.resize(text.ids.len(), segment);
        }
        self.checked(text)
    }

    fn checked(&self, text: Text) -> Result<Text> {
        if text.ids.is_empty() {
            return Err(Error::input("a text has no tokens, so there is nothing to pool"));
        }
        match text.ids.iter().find(|&&id| id >= self.vocab_size) {
            Some(id) => Err(Error::input(format!(
                "the token id {id} is outside the model's vocabulary of {}",
                self.vocab_size
            ))),
            None => Ok(text),
        }
    }
}

/// Whether a word begins after the first `bytes` of `text`.
fn has_word_after(text: &str, bytes: usize) -> bool {
    let rest = text.as_bytes().get(bytes.saturating_sub(1)..).unwrap_or_default().trim_ascii_end();
    b" \t\r\n".iter().any(|blank| rest.contains(blank))
}

fn frame(inner: &tokenizers::Tokenizer, is_pair: bool) -> Result<Frame> {
    let text = |part: usize| {
        let token = Token::new(PLACEHOLDERS[part], String::new(), (0, 0));
        Encoding::from_tokens(vec![token], part as u32)
    };
    let framed =
        inner.post_process(text(0), is_pair.then(|| text(1)), true).map_err(Error::model)?;
    let ids = framed.get_ids();
    let is_once = |placeholder: &u32| ids.iter().filter(|id| *id == placeholder).count() == 1;
    if !PLACEHOLDERS[..1 + usize::from(is_pair)].iter().all(is_once) {
        return Err(Error::model("the tokenizer's post-processor drops or repeats a text"));
    }
    Ok(ids.iter().copied().zip(framed.get_type_ids().iter().copied()).collect())
}

/// How many tokens each text of a pair keeps. The shorter text may keep half of the room, rounded
/// down.
fn share_room([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}
