//! The flags of `chat`, and its loop over what is typed.

use std::io;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use mlxcel::ErrorKind;

use super::attachment::Attachment;
use super::command::{Command, HELP};
use super::conversation::Conversation;
use super::editor::{Editor, Typed};
use super::session::Session;
use super::settings::Settings;
use super::speaker::{Flags, Speaker};
use crate::args::{DecodingArgs, GenerationArgs, GenerationConfigArgs, MediaArgs, TemplateArgs};
use crate::terminal;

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

pub fn run(args: Args) -> Result<()> {
    let mut session = start(args)?;
    let mut editor = Editor::new()?;
    if editor.is_interactive {
        terminal::note("/help lists the commands, and Ctrl-D leaves.");
    }
    let mut has_failed = false;
    while let Some(typed) = editor.read()? {
        let outcome = match &typed {
            Typed::Fenced(text) => session.say(text),
            Typed::Line(line) => match Command::parse(line) {
                Ok(Some(Command::Exit)) => break,
                // Whatever went wrong with another model or a file, the conversation is still sound.
                Ok(Some(command @ (Command::Model(_) | Command::Save(_) | Command::Load(_)))) => {
                    has_failed |= obey(&mut session, command).inspect_err(report).is_err();
                    continue;
                }
                Ok(Some(command)) => obey(&mut session, command),
                Ok(None) => session.say_line(line),
                Err(error) => {
                    report(&error);
                    continue;
                }
            },
        };
        match outcome {
            // Someone at the keyboard can try something else, and should not lose the conversation.
            Err(error) if editor.is_interactive && !is_fatal(&error) => report(&error),
            other => other?,
        }
    }
    ensure!(editor.is_interactive || !has_failed, "a /save, /load or /model has failed");
    Ok(())
}

fn start(args: Args) -> Result<Session> {
    let Args { media, template, generation, generation_config, mut decoding, .. } = args;
    decoding.engine.model_mut().set(args.named)?;
    let options = generation.options(&decoding)?;
    let chat = template.chat()?;
    let has_template = chat.template.is_some();
    let settings = Settings::of_flags(&generation.overrides(), options.max_tokens);
    let mut conversation = Conversation::new(chat, settings);
    if let Some(text) = template.system_prompt() {
        conversation.set_system(text);
    }
    for (kind, path) in media.files() {
        conversation.waiting.push(Attachment::open(kind, &path)?);
    }
    let flags = Flags { decoding, generation, generation_config, options, has_template };
    Session::new(Speaker::load(flags)?, conversation)
}

fn obey(session: &mut Session, command: Command) -> Result<()> {
    match command {
        Command::Exit => {}
        Command::Help => terminal::note(HELP),
        Command::Reset => session.conversation.reset(),
        Command::Media(kind, path, text) => session.say_with(kind, &path, text)?,
        Command::System(text) => session.conversation.set_system(text),
        Command::Think(thinking) => session.set_thinking(thinking)?,
        Command::Set { name, value } => session.set(name, value)?,
        Command::Model(name) => session.use_model(name.as_deref())?,
        Command::Save(path) => session.save(&path)?,
        Command::Load(path) => session.load(&path)?,
    }
    Ok(())
}

fn report(error: &anyhow::Error) {
    terminal::note(format_args!("error: {error:#}"));
}

fn is_fatal(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(mlxcel::Error::kind);
    error.is::<io::Error>()
        || matches!(kind, Some(ErrorKind::Backend | ErrorKind::InvalidModel | ErrorKind::Host))
}
