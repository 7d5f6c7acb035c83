//! Calibration text that the model writes itself: documents, and chats in its own template.

use fastrand::Rng;
use mlxcel_core::Result;
use mlxcel_text::template::TIME_VARIABLE;
use serde_json::json;

use crate::{BatchRequest, Chat, GenerateOptions, Message, Model, Prompt};

/// The tokens that the model writes after each prompt.
pub(super) const LENGTH: usize = 256;
/// Many templates tell the date, which would make each day's text another. This is the start of 2026.
const TIME: i64 = 1_767_225_600;
/// A diffusion model needs a pass over the whole sequence for each step.
const STEPS_PER_BLOCK: usize = 4;

/// What a chat asks for. A word from the model's vocabulary takes the place of `{}`, for variety. Those
/// that begin with "Look up" come with a tool.
const REQUESTS: [&str; 16] = [
    "Look up \"{}\" with the search tool.",
    "Write a Python function that has to do with \"{}\".",
    "Write an encyclopedia article about \"{}\", with names, dates and places.",
    "Make up a maths problem about \"{}\", and solve it step by step.",
    "Describe \"{}\" as a JSON object with nested fields.",
    "Write a short story with dialogue, in which \"{}\" matters.",
    "Write a C++ or Rust program with comments about \"{}\".",
    "What is \"{}\"? Answer in one sentence.",
    "Look up the three latest articles on \"{}\".",
    "请用中文介绍“{}”。",
    "Write a news report that mentions \"{}\".",
    "Write a JavaScript module and a shell script for a project called \"{}\".",
    "Explica en español qué es «{}», y tradúcelo al francés y al alemán.",
    "Write the terms of a contract about \"{}\".",
    "Write a page of technical documentation on \"{}\", with a Markdown table.",
    "Write the abstract of a scientific paper on \"{}\".",
];

/// Writes `count` sequences, `batch_size` at a time. Every second one is a chat, if the model has a template.
/// `report` is told how many are done.
pub(super) fn write(
    model: &Model,
    count: usize,
    batch_size: usize,
    seed: u64,
    report: &dyn Fn(usize),
) -> Result<Vec<Vec<u32>>> {
    let mut random = Rng::with_seed(seed);
    let mut sequences = Vec::new();
    // Each batch starts as one and ends before the next, so that the passes do not depend on timing.
    for indices in Vec::from_iter(0..count).chunks(count.div_ceil(count.div_ceil(batch_size))) {
        report(sequences.len());
        let requests = indices.iter().map(|&index| request(model, index, &mut random));
        for completions in model.generate_batch(requests.collect::<Result<Vec<_>>>()?) {
            let completion = completions?.remove(0);
            let written = before_a_run(&completion.token_ids);
            sequences.push([&completion.prompt_token_ids, written].concat());
        }
    }
    report(count);
    Ok(sequences)
}

/// Past its end token, a model may write only more of those.
fn before_a_run(tokens: &[u32]) -> &[u32] {
    const RUN: usize = 8;
    let start = tokens.windows(RUN).position(|run| run.iter().all(|token| *token == run[0]));
    &tokens[..start.map_or(tokens.len(), |start| start + 1)]
}

fn request(model: &Model, index: usize, random: &mut Rng) -> Result<BatchRequest> {
    let (tokenizer, context) = (model.tokenizer(), model.context_length());
    let word = random_word(model, random);
    let mut prompt = Vec::new();
    if tokenizer.has_chat_template() && index.is_multiple_of(2) {
        prompt =
            tokenizer.encode(&chat(REQUESTS[index / 2 % REQUESTS.len()], &word).into())?.token_ids;
    }
    if prompt.is_empty() || prompt.len() >= context {
        prompt = tokenizer.encode(&Prompt::Text(word))?.token_ids;
    }
    // The model goes on past the end of its turn, and so writes the user's next one too.
    let mut options = GenerateOptions {
        max_tokens: Some(LENGTH),
        ignore_eos: true,
        ..GenerateOptions::default()
    };
    options.sampling.temperature = 1.0;
    options.sampling.seed = Some(random.u64(..));
    options.diffusion.steps_per_block =
        model.generation_config.is_diffusion.then_some(STEPS_PER_BLOCK);
    Ok(BatchRequest::new(Prompt::Tokens(prompt), options))
}

fn chat(request: &str, word: &str) -> Chat {
    let mut chat = Chat::new([Message::user(request.replace("{}", word))]);
    chat.variables.insert(TIME_VARIABLE.into(), TIME.into());
    chat.tools = request.starts_with("Look up").then(|| {
        let properties = json!({"query": {"type": "string"}, "limit": {"type": "integer"}});
        let parameters = json!({"type": "object", "properties": properties, "required": ["query"]});
        let function =
            json!({"name": "search", "description": "Searches the web.", "parameters": parameters});
        vec![json!({"type": "function", "function": function})]
    });
    chat
}

/// The longest of a few random tokens that are made of letters, in whatever language.
fn random_word(model: &Model, random: &mut Rng) -> String {
    const DRAWS: usize = 8;
    let draw = |_| {
        let bytes = model.tokenizer().token_bytes(random.u32(..model.vocab_size as u32));
        Some(str::from_utf8(bytes).ok()?.trim())
            .filter(|word| word.chars().all(char::is_alphabetic))
    };
    let longest = (0..DRAWS).filter_map(draw).max_by_key(|word| word.len());
    longest.filter(|word| !word.is_empty()).unwrap_or("a").to_owned()
}
