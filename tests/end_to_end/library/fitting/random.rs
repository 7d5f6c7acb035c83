//! Seeded random conversations of an agent, in which every text is a word of its own.

use std::hash::{DefaultHasher, Hasher};

use mlxcel::Tokenizer;
use serde_json::{Value, json};

use super::*;

struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: u64) -> u64 {
        let mut hasher = DefaultHasher::new();
        hasher.write_u64(self.0);
        self.0 = hasher.finish();
        self.0 % limit
    }
}

pub struct Conversation {
    dice: Dice,
    messages: Vec<Value>,
    has_tools: bool,
    /// What the model must get to see.
    words: Vec<String>,
}

impl Conversation {
    pub fn new(seed: u64) -> Self {
        let mut dice = Dice(seed);
        let has_tools = dice.below(5) > 0;
        let mut this = Self { dice, messages: Vec::new(), has_tools, words: Vec::new() };
        for _ in 0..this.dice.below(3) {
            this.say("developer");
        }
        for _ in 0..this.dice.below(7) + 1 {
            match this.dice.below(12) {
                0..4 => this.say("user"),
                4..6 => this.say("assistant"),
                6 => this.say("system"),
                7 => this.say("tool"),
                _ => this.use_tools(),
            }
        }
        this
    }

    fn word(&mut self, kind: &str) -> String {
        let word = format!("{kind}{}x", self.words.len());
        self.words.push(word.clone());
        word
    }

    fn content(&mut self, kind: &str) -> Value {
        if self.dice.below(2) == 0 {
            return self.word(kind).into();
        }
        texts(&[&self.word(kind), &self.word(kind)])
    }

    fn say(&mut self, role: &str) {
        let content = self.content(role);
        self.messages.push(says(role, content));
    }

    fn use_tools(&mut self) {
        let mut made = Vec::new();
        let mut results = Vec::new();
        for place in 0..self.dice.below(3) + 1 {
            // Some clients count their ids anew on each turn.
            let id = match self.dice.below(2) == 0 {
                true => format!("call_{place}"),
                false => format!("toolu_{}", self.dice.below(1 << 30)),
            };
            let arguments = match self.dice.below(6) {
                0 => String::new(),
                1 => format!("{{\"path\": \"{}", self.word("broken")),
                2 => json!([self.word("listed")]).to_string(),
                _ => json!({"path": self.word("argument")}).to_string(),
            };
            made.push(call(&id, &self.word("function"), arguments));
            if self.dice.below(10) > 0 {
                results.push(result(&id, self.content("result")));
            }
        }
        let text = if self.dice.below(2) == 0 { self.word("beside") } else { String::new() };
        let mut message = calls(&text, made);
        if self.dice.below(2) == 0 {
            message["reasoning_content"] = "Hm.".into();
        }
        self.messages.push(message);
        results.sort_by_cached_key(|_| self.dice.below(100));
        self.messages.extend(results);
    }

    fn render(&self, tokenizer: &Tokenizer, template: &str, count: usize) -> Result<String> {
        let mut chat = chat(template, self.messages[..count].into());
        let tool = json!({"type": "function", "function": {"name": "offered"}});
        chat.tools = self.has_tools.then(|| vec![tool]);
        Ok(tokenizer.encode(&chat.into())?.text)
    }

    /// What is wrong with its prompt, if anything. Words that begin with `excused` may be missing.
    pub fn fault(&self, tokenizer: &Tokenizer, template: &str, excused: &[&str]) -> Option<String> {
        let messages = Value::from(self.messages.clone());
        let text = match self.render(tokenizer, template, self.messages.len()) {
            Ok(text) => text,
            Err(error) => return Some(format!("{error}: {messages}")),
        };
        let tool = self.has_tools.then_some("offered");
        let mut words = self.words.iter().map(String::as_str).chain(tool);
        let is_excused = |word: &str| excused.iter().any(|kind| word.starts_with(kind));
        let missing = words.find(|word| !text.contains(word) && !is_excused(word))?;
        Some(format!("no {missing} in {text:?}: {messages}"))
    }
}

#[test]
fn every_text_call_and_result_reaches_every_template() {
    let tokenizer = tokenizer("llama");
    for template in templates::ALL {
        for seed in 0..300 {
            let fault = Conversation::new(seed).fault(&tokenizer, template, &[]);
            assert_eq!(fault, None, "seed {seed}, {template}");
        }
    }
}

#[test]
fn a_conversation_that_grows_keeps_its_start() {
    let tokenizer = tokenizer("llama");
    for template in templates::ALL {
        for seed in 0..100 {
            let conversation = Conversation::new(seed);
            let messages = &conversation.messages;
            let render = |count| conversation.render(&tokenizer, template, count).unwrap();
            let whole = render(messages.len());
            // The model is asked before each of its own messages.
            for count in (1..messages.len()).filter(|&next| messages[next]["role"] == "assistant") {
                let earlier = render(count);
                let history = earlier.trim_end_matches("assistant:").trim_end_matches(['|', '#']);
                let has_user = messages[..count].iter().any(|message| message["role"] == "user");
                assert!(!has_user || whole.starts_with(history), "{earlier}\n{whole}");
            }
        }
    }
}
