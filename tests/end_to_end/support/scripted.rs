//! A model that answers every prompt with one text, as far as a grammar lets it.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mlxcel::family::mlx_rs::Array;
use mlxcel::family::{Cache, SequenceId};
use mlxcel::family::{LanguageModel, Layout, Step};
use mlxcel::{Chat, GenerateOptions, Loader, Model, Prompt, Result, Tokenizer};
use mlxcel_server::{ModelSettings, ModelSource, Models, PoolSettings, ServerConfig};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::support::http::Server;
use crate::support::*;

const VOCABULARY: u32 = 400;
const FIRST_FREE_ID: u32 = 310;
const END: u32 = 2;
/// In a script, this is left out and keeps the text on its two sides from becoming one token.
pub const BREAK: char = '¦';

pub struct Script {
    text: String,
    folder: TempDir,
    tokens: Arc<Mutex<Vec<u32>>>,
}

/// A server in this process.
pub struct ScriptServer {
    server: Server,
    _runtime: Runtime,
    script: Script,
    tokenizer: Tokenizer,
}

struct Scripted {
    layout: Layout,
    tokens: Arc<Mutex<Vec<u32>>>,
    /// The position of the latest prompt's last token.
    prompt_end: Cell<usize>,
}

impl Script {
    pub fn new(text: &str) -> Self {
        let folder = copy_of("llama");
        set_field(&folder, "config.json", "vocab_size", VOCABULARY);
        Self { text: text.into(), folder, tokens: Arc::default() }
    }

    pub fn with_template(self, template: &str) -> Self {
        std::fs::write(self.folder.path().join("chat_template.jinja"), template).unwrap();
        self
    }

    /// Adds tokens to the vocabulary.
    pub fn with_tokens(self, tokens: &[&str]) -> Self {
        let entry = |(id, token): (u32, _)| (id.to_string(), json!({"content": token}));
        let added: Value = (FIRST_FREE_ID..).zip(tokens).map(entry).collect();
        set_field(&self.folder, "tokenizer_config.json", "added_tokens_decoder", added);
        self
    }

    pub fn load(&self) -> Model {
        self.loader().load().unwrap()
    }

    pub fn serve(self) -> ScriptServer {
        let settings = ServerConfig {
            api_key: None,
            allowed_origins: Vec::new(),
            host_names: Vec::new(),
            max_request_bytes: 1 << 20,
            max_upload_bytes: 1 << 20,
            client_timeout: Duration::from_secs(30),
        };
        let common = Arc::new(ModelSettings {
            loader: self.loader(),
            options: GenerateOptions::default(),
            defaults: Arc::new(|_| GenerateOptions::default()),
            chat: Chat::default(),
            idle_timeout: None,
        });
        let (name, path) = ("script".into(), self.folder.path().into());
        let source = ModelSource { name, path, settings: common.clone(), origin: None };
        let pool = PoolSettings { common, max_queue: 1, update_root: None, is_split: false };
        let models = Models::given(&[source], pool).unwrap();
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        runtime.spawn(mlxcel_server::serve(listener, models, settings, std::future::pending()));
        let tokenizer = Loader::new(self.folder.path()).load_tokenizer().unwrap();
        let server = Server { address, process: None };
        ScriptServer { server, _runtime: runtime, script: self, tokenizer }
    }

    fn loader(&self) -> Loader {
        let loader = Loader::new(self.folder.path()).prefix_cache_bytes(0);
        *self.tokens.lock().unwrap() = tokens_of(&self.text, &loader.load_tokenizer().unwrap());
        let tokens = self.tokens.clone();
        loader.family("llama", move |_: &_, _: &_| {
            let layout = Layout::new(VOCABULARY as usize, 1 << 16);
            Ok(Box::new(Scripted { layout, tokens: tokens.clone(), prompt_end: Cell::new(0) }) as _)
        })
    }
}

fn tokens_of(script: &str, tokenizer: &Tokenizer) -> Vec<u32> {
    let encode = |text: &str| tokenizer.encode(&Prompt::Text(text.into())).unwrap().token_ids;
    script.split(BREAK).flat_map(encode).filter(|&id| id != 1).collect()
}

impl ScriptServer {
    pub fn folder(&self) -> &std::path::Path {
        self.script.folder.path()
    }

    /// From now on the model says this instead. Returns the number of its tokens.
    pub fn say(&self, text: &str) -> usize {
        let mut tokens = self.script.tokens.lock().unwrap();
        *tokens = tokens_of(text, &self.tokenizer);
        tokens.len()
    }
}

impl Deref for ScriptServer {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl LanguageModel for Scripted {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        Ok(ids.expand_dims(2)?)
    }

    fn hidden_states(&self, _: &Array, step: &mut Step) -> Result<Array> {
        Ok(step.positions().as_type::<f32>()?.reshape(&[1, -1, 1])?)
    }

    fn head(&self, positions: &Array) -> Result<Array> {
        let tokens = self.tokens.lock().unwrap();
        positions.eval()?;
        let logits = positions.as_slice::<f32>().iter().flat_map(|&position| {
            let said = (position as usize).saturating_sub(self.prompt_end.get());
            let next = *tokens.get(said).unwrap_or(&END);
            (0..VOCABULARY).map(move |id| f32::from(id == next))
        });
        Ok(Array::from_iter(logits, &[1, positions.dim(1), VOCABULARY as i32]))
    }

    fn forward_last_logits_with_sequence_id(
        &self,
        ids: &Array,
        cache: &mut Cache,
        id: SequenceId,
        last: usize,
    ) -> Result<Array> {
        // Only a prompt has several tokens.
        if ids.size() > 1 {
            self.prompt_end.set(cache.len(id) + last);
        }
        self.forward_last_logits_with_embeddings_and_sequence_id(ids, None, cache, id, last)
    }
}
