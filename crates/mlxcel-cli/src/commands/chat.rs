//! `mlxcel chat`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use mlxcel::{Canceller, Chat, ErrorKind, FinishReason, GenerateOptions, Image, Message, Model};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::args::{DecodingArgs, GenerationArgs, TemplateArgs};
use crate::terminal;

const HELP: &str = "/image FILE adds a picture to your next message. Ctrl-C stops an answer, /reset \
    forgets the conversation, and /exit or Ctrl-D leaves.";

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A picture for the first message; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    #[command(flatten)]
    template: TemplateArgs,
    #[command(flatten)]
    generation: GenerationArgs,

    #[command(flatten)]
    decoding: DecodingArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let options = args.generation.options(&args.decoding)?;
    let opening = args.template.chat()?;
    let mut images = args.image.iter().map(Image::open).collect::<Result<Vec<_>, _>>()?;
    let model = args.decoding.loader()?.load()?;
    ensure!(
        opening.template.is_some() || model.tokenizer().has_chat_template(),
        "this model has no chat template; pass --chat-template, or use `mlxcel generate`"
    );
    let mut editor = DefaultEditor::new()?;
    let interrupts = Interrupts::catch()?;
    let mut chat = opening.clone();
    let interactive = io::stdin().is_terminal();
    if interactive {
        terminal::note(HELP);
    }
    loop {
        let line = match editor.readline(if interactive { "> " } else { "" }) {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error).context("cannot read the next message"),
        };
        editor.add_history_entry(&line)?;
        match line.trim() {
            "" => {}
            "/exit" | "/quit" => return Ok(()),
            "/help" => terminal::note(HELP),
            "/reset" => (chat, images) = (opening.clone(), Vec::new()),
            command if command.starts_with("/image ") => {
                match Image::open(dropped_path(&command["/image ".len()..])) {
                    Ok(image) => images.push(image),
                    Err(error) if interactive => terminal::note(format_args!("error: {error}")),
                    Err(error) => return Err(error.into()),
                }
            }
            _ => match take_turn(
                &model,
                &chat,
                images.drain(..).fold(Message::user(&line), Message::with_image),
                &options,
                &interrupts,
            ) {
                Ok(longer) => chat = longer,
                // Someone at the keyboard can say something shorter, and should not lose the rest.
                Err(error)
                    if interactive && error.downcast_ref().is_some_and(is_about_the_message) =>
                {
                    terminal::note(format_args!(
                        "error: {error}\nThat message was dropped; /reset starts afresh."
                    ));
                }
                Err(error) => return Err(error),
            },
        }
    }
}

/// A path as it is typed, or as a terminal quotes a file that is dropped on it.
fn dropped_path(text: &str) -> PathBuf {
    let path = text.trim().trim_matches(['\'', '"']).replace("\\ ", " ");
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

fn is_about_the_message(error: &mlxcel::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::ContextExceeded
            | ErrorKind::OutOfMemory
            | ErrorKind::Template
            | ErrorKind::InvalidInput
    )
}

/// Streams the answer to `message`, and returns the conversation with both.
fn take_turn(
    model: &Model,
    chat: &Chat,
    message: Message,
    options: &GenerateOptions,
    interrupts: &Interrupts,
) -> Result<Chat> {
    let mut chat = chat.clone();
    chat.messages.push(message);
    let answer = model.generate(chat.clone(), options)?;
    interrupts.direct_to(Some(answer.canceller()));
    let completion = terminal::stream(answer);
    interrupts.direct_to(None);
    let completion = completion?;
    match completion.finish_reason {
        FinishReason::Cancelled => terminal::note("[stopped]"),
        FinishReason::Length => terminal::note("[cut off at the token limit]"),
        _ => {}
    }
    chat.messages.push(Message::assistant(completion.text));
    Ok(chat)
}

/// Sends Ctrl-C to the running answer. At the prompt, the line editor takes the key itself.
struct Interrupts(Arc<Mutex<Option<Canceller>>>);

impl Interrupts {
    fn catch() -> Result<Self> {
        let target = Arc::<Mutex<Option<Canceller>>>::default();
        let interrupts = Self(target.clone());
        ctrlc::set_handler(move || {
            match &*target.lock().unwrap_or_else(PoisonError::into_inner) {
                Some(answer) => answer.cancel(),
                None if io::stdin().is_terminal() => {}
                None => std::process::exit(terminal::INTERRUPTED),
            }
        })?;
        Ok(interrupts)
    }

    fn direct_to(&self, answer: Option<Canceller>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = answer;
    }
}
