//! Fits a level of reasoning effort to a template that knows only some.

use crate::chat::Chat;
use crate::chat::probe::{Prober, question};
use crate::chat::template::{ChatTemplate, ContentForm};

const VARIABLE: &str = "reasoning_effort";
/// The levels of OpenAI's and Anthropic's APIs, from lowest to highest.
const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// Replaces a level that the template refuses with the nearest that it accepts. The higher level
/// wins a tie.
pub(crate) fn fit_effort(chat: &mut Chat, template: ChatTemplate, form: &ContentForm) {
    let asked = chat.variables.get(VARIABLE);
    let Some(asked) = asked.and_then(|asked| LEVELS.iter().position(|level| asked == level)) else {
        return;
    };
    let mut probe = Prober { template, form, variables: &chat.variables, offers_tool: false }
        .chat([question()]);
    let mut by_nearness = Vec::from_iter((0..LEVELS.len()).rev());
    by_nearness.sort_by_key(|level| level.abs_diff(asked));
    for level in by_nearness {
        probe.variables.insert(VARIABLE.into(), LEVELS[level].into());
        if template.render(&probe, form).is_ok() {
            chat.variables = probe.variables;
            return;
        }
    }
}
