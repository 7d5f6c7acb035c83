//! Fits a level of reasoning effort to a template that knows only some.

use std::cmp::Reverse;

use crate::chat::Chat;
use crate::chat::probe::{Prober, question, quotes};
use crate::chat::template::{ChatTemplate, ContentForm};

const VARIABLE: &str = "reasoning_effort";
const STRENGTH: &str = "reasoning_strength";
/// What Inkling's template calls the effort. That is its only switch for thinking.
const EFFORT_AS_SWITCH: &str = "Thinking effort level";
/// The levels of OpenAI's and Anthropic's APIs, from lowest to highest.
const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// Replaces a level that the template refuses or mistakes with the nearest that it knows. The higher
/// level wins a tie.
pub(crate) fn fit_effort(chat: &mut Chat, template: ChatTemplate, form: &ContentForm) {
    let is_off = chat.thinking_switch().is_some_and(|switch| *switch == false);
    if is_off && template.source.contains(EFFORT_AS_SWITCH) {
        chat.variables.entry(VARIABLE).or_insert(LEVELS[0].into());
    }
    let asked = chat.variables.get(VARIABLE);
    let Some(asked) = asked.and_then(|asked| LEVELS.iter().position(|level| asked == level)) else {
        return;
    };
    // Muse Glimmer's template has a variable of its own, for the levels from `low` to `xhigh`.
    if template.source.contains(STRENGTH) {
        chat.variables.entry(STRENGTH).or_insert(LEVELS[asked.clamp(2, 5)].into());
    }
    let prober = Prober { template, form, variables: &chat.variables, offers_tool: false };
    let render = |level: &str| {
        let mut probe = prober.chat([question()]);
        probe.variables.insert(VARIABLE.into(), level.into());
        template.render(&probe, form).ok()
    };
    let mut by_nearness = levels_to_choose_from(asked, template.source, render);
    by_nearness.sort_by_key(|&level| (level.abs_diff(asked), Reverse(level)));
    if let Some(level) = by_nearness.into_iter().find(|&level| render(LEVELS[level]).is_some()) {
        chat.variables.insert(VARIABLE.into(), LEVELS[level].into());
    }
}

/// All the levels, unless the template names a few and would mistake the one `asked` for. GLM-5.2's
/// takes `low` for `max`, and DeepSeek V4's takes `xhigh` for less than `high`.
fn levels_to_choose_from(
    asked: usize,
    source: &str,
    render: impl Fn(&str) -> Option<String>,
) -> Vec<usize> {
    // `none` is left out, since templates quote that word for other things.
    let named = Vec::from_iter((1..LEVELS.len()).filter(|&level| quotes(source, LEVELS[level])));
    let is_mistaken = || {
        let shown = render(LEVELS[asked]);
        let is_between = named[0] < asked && asked < named[named.len() - 1];
        shown == render("unknown")
            && (is_between || named.iter().any(|&level| render(LEVELS[level]) == shown))
    };
    if named.len() > 1 && asked > 0 && is_mistaken() { named } else { (0..LEVELS.len()).collect() }
}
