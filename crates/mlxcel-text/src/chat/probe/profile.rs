//! All that probing has learnt of one template.

use mlxcel_media::MediaKind;
use serde_json::{Map, Value};

use super::needs::{ToolNeeds, TurnNeeds, shows_parts};
use super::prober::{
    ANSWER, FIRST, Prober, QUESTION, RESULT, SECOND, THOUGHT, TOOL, answer, question,
};
use super::reasoning::ReasoningForm;
use crate::chat::Chat;
use crate::chat::conversation::THINKING_SWITCHES;
use crate::chat::message::{Message, Part, Role};
use crate::chat::template::{ChatTemplate, ContentForm, Markers};
use crate::formats::{Arguments, CALL_FORMATS, CallFormat, MarkerTokens, Markup};

/// The tags that fitting writes around calls and results that the template would not show.
const TAGS: [&str; 4] = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"];

/// What one template can show, and what it needs of a conversation.
pub(crate) struct TemplateProfile {
    pub form: ContentForm,
    /// Whether the template lists the chat's tools.
    pub shows_tools: bool,
    /// An example of a call, if the template shows calls in a known format even when the chat has
    /// no tools.
    pub(crate) call_example: Option<String>,
    /// What follows the assistant's text in a conversation's last message.
    ending: String,
    /// A rendering of turns of each kind, with tool use and reasoning. It contains every token that
    /// the template builds turns with.
    pub sample: String,
    /// Whether the template shows a plain conversation. If not, probing can tell nothing of its
    /// needs.
    pub(crate) shows_turns: bool,
    /// Whether the template has a place for the user's recordings but none for the user's text, as
    /// Qwen3-ASR's has.
    pub(crate) only_hears: bool,
    pub(crate) turn_needs: TurnNeeds,
    pub(crate) tool_needs: ToolNeeds,
    pub(crate) reasoning: Option<ReasoningForm>,
}

impl TemplateProfile {
    /// Probes `template`. A text model has no `markers`.
    pub fn learn(
        template: ChatTemplate,
        variables: &Map<String, Value>,
        markers: &Markers,
    ) -> Self {
        let text_form = ContentForm::Marked(Markers::new());
        let of_text = Prober { template, form: &text_form, variables, offers_tool: false };
        let exchange = of_text.chat([question(), answer()]);
        let form = form_for_media(template, &exchange, markers);
        let bare = Prober { form: &form, ..of_text };
        let with_tool = bare.with_tool(true);
        let answered = bare.render([question(), answer()]);
        let instructed = bare.render([Message::system("a"), question()]);
        let offered = with_tool.render([question()]);

        // A template that is only for tools may fail without any.
        let plain = bare.with_tool(answered.is_empty());
        let turns = [Message::user(FIRST), answer(), Message::user(SECOND)];
        let shows_turns = !(answered.is_empty() && offered.is_empty())
            && plain.shows(turns, &[FIRST, ANSWER, SECOND]);
        let mut turn_needs = TurnNeeds::default();
        let mut tool_needs = ToolNeeds::default();
        let mut reasoning = None;
        if shows_turns {
            turn_needs = TurnNeeds::learn(plain);
            tool_needs = ToolNeeds::learn(with_tool, markers);
            reasoning = ReasoningForm::learn(plain, &tool_needs).or_else(|| {
                // DeepSeek V4's template shows earlier reasoning only if thinking is switched on.
                let mut variables = variables.clone();
                variables.extend(THINKING_SWITCHES.map(|name| (name.into(), true.into())));
                ReasoningForm::learn(Prober { variables: &variables, ..plain }, &tool_needs)
            });
            turn_needs.ends_round =
                roles_that_end_a_round(with_tool, &tool_needs, reasoning.as_ref());
            if !shows_parts(with_tool, tool_needs.round(""), &Role::Tool) {
                turn_needs.plain_text.push(Role::Tool);
            }
        }
        let called = with_tool.render(tool_needs.round(""));
        let reasoned = reasoning.as_ref().map_or("", |reasoning| &reasoning.sample);
        Self {
            // A template that fails with the probe's tool, or without any, has at least looked at
            // the tools.
            shows_tools: template.is_for_tools
                || offered.contains(TOOL)
                || offered.is_empty()
                || answered.is_empty() && bare.render([question()]).is_empty(),
            call_example: example_of_call(&called)
                .filter(|_| !tool_needs.hides_calls && !tool_needs.tools_for_calls),
            ending: answered.rsplit_once(ANSWER).map_or("", |(_, ending)| ending).into(),
            sample: [&answered, &instructed, &offered, &called, reasoned].concat(),
            only_hears: markers.contains_key(&MediaKind::Audio)
                && !answered.is_empty()
                && !answered.contains(QUESTION),
            form,
            shows_turns,
            turn_needs,
            tool_needs,
            reasoning,
        }
    }

    pub fn markup(&self, tokens: MarkerTokens) -> Markup {
        Markup::learn(&self.sample, TOOL, !self.spells_out_calls(), tokens)
    }

    /// What closes the assistant's turn. Inkling's template first closes the message, as it closes
    /// the reasoning.
    pub fn turn_ending(&self) -> &str {
        let message_end = self.markup(MarkerTokens::default()).reasoning.message_end();
        let ending = self.ending.trim_start();
        message_end.and_then(|end| ending.strip_prefix(end)).unwrap_or(ending)
    }

    fn spells_out_calls(&self) -> bool {
        self.tool_needs.hides_calls || !self.shows_tools && self.call_example.is_none()
    }

    /// Whether `tag` is part of a turn's structure, written by the template or by fitting.
    pub fn builds_with(&self, tag: &str) -> bool {
        self.sample.contains(tag) || self.spells_out_calls() && TAGS.contains(&tag)
    }

    /// What the template writes after the last message, to open the assistant's turn.
    pub fn generation_prompt(
        &self,
        template: ChatTemplate,
        variables: &Map<String, Value>,
    ) -> String {
        let prober = Prober { template, form: &self.form, variables, offers_tool: false };
        let mut probe = prober.chat([question()]);
        let opened = template.render(&probe, &self.form).unwrap_or_default();
        probe.variables.insert("add_generation_prompt".into(), false.into());
        let Ok(history) = template.render(&probe, &self.form) else {
            return String::new();
        };
        let shared = opened.chars().zip(history.chars()).take_while(|(a, b)| a == b).count();
        opened.chars().skip(shared).collect()
    }
}

/// How a template wants content with media. This must be probed: a template that expects parts
/// silently drops a string, and one that expects a string prints the list.
fn form_for_media(template: ChatTemplate, chat: &Chat, markers: &Markers) -> ContentForm {
    let render = |chat: &Chat, always| {
        let form = ContentForm::Parts { always, unknown: Markers::new() };
        template.render(chat, &form).unwrap_or_default()
    };
    if markers.is_empty() {
        return ContentForm::Marked(Markers::new());
    }
    let of_strings = render(chat, false);
    let always = !(of_strings.contains(QUESTION) && of_strings.contains(ANSWER));
    let mut unknown = markers.clone();
    unknown.retain(|&kind, marker| {
        let mut chat = chat.clone();
        chat.messages[0].content.parts_mut().insert(0, Part::awaited(kind));
        let of_parts = render(&chat, always);
        // Qwen3-ASR's template shows the user's recordings, and never any of the user's text.
        let loses_text = of_strings.contains(QUESTION) && !of_parts.contains(QUESTION);
        loses_text || !of_parts.contains(marker.as_str())
    });
    if unknown == *markers {
        ContentForm::Marked(unknown)
    } else {
        ContentForm::Parts { always, unknown }
    }
}

/// The roles that may not follow a tool's result: the template refuses such a message, or rewrites
/// the turns before it.
fn roles_that_end_a_round(
    prober: Prober,
    needs: &ToolNeeds,
    reasoning: Option<&ReasoningForm>,
) -> Vec<Role> {
    let mut round = needs.round("");
    if let Some(reasoning) = reasoning {
        round[1].fields.insert("reasoning_content".into(), THOUGHT.into());
        reasoning.apply(&mut round[1]);
    }
    let mut unanswered = prober.chat(round.clone());
    unanswered.variables.insert("add_generation_prompt".into(), false.into());
    let history = prober.template.render(&unanswered, prober.form).unwrap_or_default();
    if !history.contains(RESULT) {
        return Vec::new();
    }
    let ends_it = |role: &Role| {
        let aside = Message::new(role.clone(), SECOND.into());
        let longer = prober.render(round.iter().cloned().chain([aside]));
        !longer.strip_prefix(history.trim_end()).is_some_and(|rest| rest.contains(SECOND))
    };
    [Role::System, Role::User].into_iter().filter(ends_it).collect()
}

/// A call for the model to imitate, in the format of the call in `rendered`. `None` if that format
/// is not known.
fn example_of_call(rendered: &str) -> Option<String> {
    let opening = |format: &CallFormat, name| format.open.concat() + &format.head_of(name);
    let format = CALL_FORMATS.iter().find(|format| {
        let first = match &format.arguments {
            Arguments::Tagged(tags) => tags.before_key,
            _ => "",
        };
        rendered.contains(&(opening(format, TOOL) + first))
    })?;
    let arguments = match &format.arguments {
        Arguments::Literal(syntax) => syntax.argument_brackets.join("..."),
        Arguments::Member(_) => "{...}}".into(),
        Arguments::Tagged(tags) => {
            [tags.before_key, "KEY", tags.before_value, "VALUE", tags.after_value, tags.end]
                .concat()
        }
    };
    Some(opening(format, "NAME") + &arguments + &format.tail.concat() + &format.close.concat())
}
