//! Shows a reply as it arrives.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, bail};
use console::style;
use futures_util::StreamExt;
use mlxcel::{Answer, Completion, Event, ReplyPart};

use crate::terminal::{self, escape_controls, progress};

/// A pipe gets what the model wrote. A terminal gets the reasoning dimmed, and no markers.
pub fn show(answer: Answer) -> Result<Completion> {
    let mut stdout = io::stdout();
    if !stdout.is_terminal() {
        return terminal::stream(answer);
    }
    let mut prefill_bar = Some(progress::of_prompt(&answer));
    let mut events = answer.into_stream();
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let mut was_reasoning = false;
    while let Some(event) = runtime.block_on(events.next()) {
        let shown = match event? {
            Event::Token(_) => String::new(),
            Event::Part(ReplyPart::Reasoning(text)) => {
                was_reasoning = true;
                style(escape_controls(&text)).dim().to_string()
            }
            Event::Part(ReplyPart::Text(text)) => {
                let gap = if std::mem::take(&mut was_reasoning) { "\n\n" } else { "" };
                format!("{gap}{}", escape_controls(&text))
            }
            // A loaded file may offer tools, though a chat runs none.
            Event::Part(ReplyPart::ToolCall { name, arguments_json, .. }) => {
                escape_controls(&format!("\n[calls {name} with {arguments_json}]")).into_owned()
            }
            Event::Done(completion) => {
                drop(prefill_bar);
                writeln!(stdout)?;
                return Ok(completion);
            }
            _ => continue,
        };
        drop(prefill_bar.take());
        stdout.write_all(shown.as_bytes())?;
        stdout.flush()?;
    }
    bail!("the answer broke off")
}
