//! Fits a level of reasoning effort to a template that knows only some.

use crate::chat::Chat;
use crate::chat::probe::{Prober, question};
use crate::chat::template::{ChatTemplate, ContentForm};

const VARIABLE: &str = "reasoning_effort";
const STRENGTH: &str = "reasoning_strength";
/// The levels of OpenAI's and Anthropic's APIs, from lowest to highest.
const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// Replaces a level that the template refuses with the nearest that it accepts. The higher level
/// wins a tie.
pub(crate) fn fit_effort(chat: &mut Chat, template: ChatTemplate, form: &ContentForm) {
    let asked = chat.variables.get(VARIABLE);
    let Some(asked) = asked.and_then(|asked| LEVELS.iter().position(|level| asked == level)) else {
        return;
    };
    // Muse Glimmer's template has a variable of its own, for the levels from `low` to `xhigh`.
    if template.source.contains(STRENGTH) {
        chat.variables.entry(STRENGTH).or_insert(LEVELS[asked.clamp(2, 5)].into());
    }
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
