//! A conversation in the terminal, turn by turn.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, ensure};
use mlxcel::serving::{self, drop_oldest_turns};
use mlxcel::{
    Answer, Canceller, Chat, ErrorKind, FinishReason, GenerateOptions, Media, Message, Model,
};
use parking_lot::Mutex;

use super::command::{self, Command, HELP};
use super::editor::{Editor, Typed};
use super::reply;
use crate::args::{
    DecodingArgs, GenerationArgs, GenerationConfigArgs, MediaArgs, TemplateArgs, load, open_media,
};
use crate::terminal::signals::{self, SIGINT};
use crate::terminal::{self, progress};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The model, in place of --model
    #[arg(value_name = "MODEL")]
    named: Option<PathBuf>,
    #[command(flatten)]
    media: MediaArgs,
    #[command(flatten)]
    template: TemplateArgs,
    #[command(flatten)]
    generation: GenerationArgs,
    #[command(flatten)]
    generation_config: GenerationConfigArgs,

    #[command(flatten)]
    decoding: DecodingArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    args.decoding.engine.model_mut().set(args.named)?;
    let mut options = args.generation.options(&args.decoding)?;
    let chat = args.template.chat()?;
    let media = open_media(&args.media.files())?;
    let model = load(&args.decoding.loader()?)?;
    media.iter().try_for_each(|one| model.tokenizer().check_takes(one.kind()))?;
    ensure!(
        chat.template.is_some() || model.tokenizer().has_chat_template(),
        "this model has no chat template; pass --chat-template, or use `mlxcel generate`"
    );
    let checkpoint = args.generation_config.overrides(&model);
    options.sampling = args.generation.overrides().or(checkpoint).resolve(options.sampling)?;
    args.generation.warn_if_unused(&options.sampling);
    options.stop_tokens = args.generation.stop_tokens(model.tokenizer())?;
    let mut editor = Editor::new()?;
    let mut session = Session { model, chat, options, media, interrupts: Interrupts::catch()? };
    if editor.is_interactive {
        terminal::note("/help lists the commands, and Ctrl-D leaves.");
    }
    while let Some(typed) = editor.read()? {
        let outcome = match &typed {
            Typed::Fenced(text) => session.say(text),
            Typed::Line(line) => match Command::parse(line) {
                Ok(Some(Command::Exit)) => break,
                Ok(Some(command)) => session.obey(command),
                Ok(None) => session.say(line),
                Err(error) => {
                    terminal::note(format_args!("error: {error:#}"));
                    continue;
                }
            },
        };
        match outcome {
            // Someone at the keyboard can try something else, and should not lose the conversation.
            Err(error) if editor.is_interactive && !is_fatal(&error) => {
                terminal::note(format_args!("error: {error:#}"));
            }
            other => other?,
        }
    }
    Ok(())
}

fn is_fatal(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(mlxcel::Error::kind);
    error.is::<io::Error>()
        || matches!(kind, Some(ErrorKind::Backend | ErrorKind::InvalidModel | ErrorKind::Host))
}

struct Session {
    model: Model,
    chat: Chat,
    options: GenerateOptions,
    /// The media that go with the next message.
    media: Vec<Media>,
    interrupts: Arc<Interrupts>,
}

impl Session {
    fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Exit => {}
            Command::Help => terminal::note(HELP),
            Command::Reset => {
                self.chat.messages.retain(Message::is_system);
                self.media.clear();
            }
            Command::Media(kind, path, text) => match self.model.tokenizer().check_takes(kind) {
                Err(refusal) => terminal::note(format_args!("error: {refusal}")),
                Ok(()) => {
                    self.media.push(Media::open(kind, path)?);
                    self.say(text)?;
                }
            },
            Command::System(text) => {
                self.chat.messages.retain(|message| !message.is_system());
                self.chat.messages.insert(0, Message::system(text));
            }
            Command::Set { name, value } => {
                self.options = command::set(&self.options, name, value)?
            }
        }
        Ok(())
    }

    /// Streams the answer to `text`. After an error the conversation is as it was.
    fn say(&mut self, text: &str) -> Result<()> {
        if text.trim().is_empty() {
            return Ok(());
        }
        let mut chat = self.chat.clone();
        chat.messages.push(self.media.drain(..).fold(Message::user(text), Message::with_media));
        self.interrupts.is_pressed.store(false, Relaxed);
        let (dropped, answer) = progress::during("preparing the prompt", || self.start(&mut chat))?;
        if dropped > 0 {
            terminal::note(format_args!(
                "[the context is full, so the oldest turns are forgotten: {dropped}]"
            ));
        }
        self.interrupts.direct_to(Some(answer.canceller()));
        let completion = reply::show(answer);
        self.interrupts.direct_to(None);
        let completion = completion?;
        match completion.finish_reason {
            FinishReason::Cancelled => terminal::note("[stopped]"),
            FinishReason::Length => terminal::note("[cut off at the token limit]"),
            _ => {}
        }
        chat.messages.push(completion.message());
        self.chat = chat;
        Ok(())
    }

    /// Drops the oldest turns until an answer has room, and starts it. Also returns their number.
    fn start(&self, chat: &mut Chat) -> Result<(usize, Answer)> {
        let Self { model, options, .. } = self;
        let is_abandoned = &|| self.interrupts.is_pressed.load(Relaxed);
        let context = model.context_length();
        let dropped =
            drop_oldest_turns(model.tokenizer(), context, chat, options.max_tokens, is_abandoned)?;
        let request = serving::prepare(model, &chat.clone().into(), 1, options, is_abandoned)?;
        Ok((dropped / 2, request.submit()?.remove(0)))
    }
}

/// Sends Ctrl-C to the running answer. At the prompt, the line editor takes the key itself.
#[derive(Default)]
struct Interrupts {
    answer: Mutex<Option<Canceller>>,
    /// Set if there is no answer yet, as while a video is decoded.
    is_pressed: AtomicBool,
}

impl Interrupts {
    fn catch() -> Result<Arc<Self>> {
        let interrupts = Arc::<Self>::default();
        let shared = interrupts.clone();
        signals::on(&[SIGINT], move |_| match &*shared.answer.lock() {
            Some(answer) => answer.cancel(),
            None if io::stdin().is_terminal() => shared.is_pressed.store(true, Relaxed),
            None => signals::exit_interrupted(),
        })?;
        Ok(interrupts)
    }

    fn direct_to(&self, answer: Option<Canceller>) {
        *self.answer.lock() = answer;
    }
}
