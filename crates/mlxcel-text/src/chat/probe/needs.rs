//! What a template needs of a conversation in order to show all of it.
//!
//! Every default means "no special need", so that a conversation is left as it is.

use serde_json::{Value, json};

use super::prober::*;
use crate::chat::Chat;
use crate::chat::message::{Content, Message, Part, Role};
use crate::chat::template::Markers;
use crate::formats::{CallFormat, asked_for_by};
use crate::template;

/// What a template needs of the order of roles, and of their content.
#[derive(Default)]
pub(crate) struct TurnNeeds {
    /// Where the template shows the system prompt.
    pub system: SystemPlace,
    /// The template fails on a second opening system message, or drops one of the two.
    pub one_system: bool,
    /// The template fails on a system message later in the conversation, or drops it.
    pub system_first: bool,
    /// The template moves a later system message to the start.
    pub hoists_system: bool,
    /// The roles that may not follow a tool's result: the template refuses such a message, or
    /// rewrites the turns before it.
    pub ends_round: Vec<Role>,
    /// The conversation must have a user's message.
    pub any_user: bool,
    /// The user must speak before the assistant.
    pub user_first: bool,
    /// Two of the user's messages may not follow each other.
    pub single_users: bool,
    /// Two of the assistant's messages may not follow each other.
    pub single_assistants: bool,
    /// An assistant's message may not be empty.
    pub text_in_answers: bool,
    /// The roles whose content must be one string, not a list of text parts.
    pub plain_text: Vec<Role>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum SystemPlace {
    #[default]
    Shown,
    /// The system prompt is shown within the last message, and only if that is the user's.
    InLastMessage,
    Hidden,
}

/// What a template needs of calls and results.
#[derive(Default)]
pub(crate) struct ToolNeeds {
    /// The template drops a tool or its schema, without failing, unless that is in OpenAI's form.
    pub wrapped_tools: bool,
    /// The template does not show tool calls.
    pub hides_calls: bool,
    /// The format of calls that the template's instructions ask the model for, if any.
    pub asked_calls: Option<&'static CallFormat>,
    /// The template does not show tools' results.
    pub hides_results: bool,
    /// The template shows calls only if the chat has tools.
    pub tools_for_calls: bool,
    /// The template shows a result only after a call.
    pub calls_for_results: bool,
    pub hides_media_in_results: bool,
    /// A call's arguments must be a string of JSON, not an object.
    pub arguments_as_text: bool,
    pub refuses_text_arguments: bool,
    pub refuses_list_arguments: bool,
    /// A message may have only one call.
    pub single_calls: bool,
    /// Calls and results must have matching ids.
    pub ids: bool,
    /// The rendering shows which call a result answers, so results may come in any order.
    pub shows_ids: bool,
    /// Ids must be nine letters or digits, as Mistral's templates demand.
    pub short_ids: bool,
    /// A result must have its tool's `name`.
    pub names_in_results: bool,
    /// Where the template shows the text of a message that also has calls.
    pub text_beside_calls: TextPlace,
    /// A message with calls and no text must have null content. For an empty string, the template
    /// adds an empty turn.
    pub null_beside_calls: bool,
    /// The user must speak before the first call.
    pub user_before_calls: bool,
    /// A user may not speak right after results.
    pub answer_after_results: bool,
    /// A call may not come right after an answer.
    pub user_between_answer_and_call: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum TextPlace {
    #[default]
    Shown,
    /// After the results, where the text closes the assistant's turn.
    AfterResults,
    Hidden,
}

impl TurnNeeds {
    pub fn learn(prober: Prober) -> Self {
        let system = || Message::system(FIRST);
        let user = || Message::user(SECOND);
        let place = if !prober.shows([system(), question()], &[FIRST, QUESTION]) {
            SystemPlace::Hidden
        } else if !prober.shows([system(), question(), answer()], &[FIRST]) {
            SystemPlace::InLastMessage
        } else {
            SystemPlace::Shown
        };
        let lacks = |messages: Vec<Message>| !prober.shows(messages, &[FIRST, SECOND]);
        let second = || Message::system(SECOND);
        let late_system = vec![system(), question(), answer(), second(), question()];
        let mut plain_text = Vec::new();
        for role in [Role::System, Role::User, Role::Assistant] {
            let mut messages = vec![system(), question(), answer(), question()];
            messages.retain(|message| !message.is_system() || role == Role::System);
            if !shows_parts(prober, messages, &role) {
                plain_text.push(role);
            }
        }
        Self {
            system: place,
            one_system: lacks(vec![system(), second(), question()]),
            system_first: lacks(late_system.clone()),
            hoists_system: has_in_order(&prober.render(late_system), &[SECOND, ANSWER]),
            ends_round: Vec::new(),
            any_user: !prober.shows([system()], &[FIRST]),
            user_first: lacks(vec![Message::assistant(FIRST), user()]),
            single_users: lacks(vec![Message::user(FIRST), user()]),
            single_assistants: !prober
                .shows([question(), Message::assistant(FIRST), answer(), user()], &[FIRST, ANSWER]),
            text_in_answers: lacks(vec![Message::user(FIRST), Message::assistant(""), user()]),
            plain_text,
        }
    }
}

/// Whether the template shows a list of two text parts properly, as the content of the first
/// message that has `role`.
pub(crate) fn shows_parts(prober: Prober, mut messages: Vec<Message>, role: &Role) -> bool {
    if let Some(message) = messages.iter_mut().find(|message| message.role == *role) {
        message.content =
            Content::Parts([FIRST, SECOND].map(|text| Part::text(text.into())).into());
    }
    let rendered = prober.render(messages);
    has_in_order(&rendered, &[FIRST, SECOND]) && !quotes(&rendered, "text")
}

fn drops_bare_tools(prober: Prober) -> bool {
    let tool = json!({"name": TOOL, "input_schema": {"properties": {ARGUMENT: {}}}});
    let chat = Chat { tools: Some(vec![tool]), ..prober.chat([question()]) };
    let rendered = prober.template.render(&chat, prober.form);
    rendered.is_ok_and(|rendered| !rendered.contains(ARGUMENT))
}

impl ToolNeeds {
    /// `prober` must offer a tool. A text model has no `markers`.
    pub fn learn(prober: Prober, markers: &Markers) -> Self {
        let with_arguments = |arguments: Value| {
            prober.render([
                question(),
                calling("", [call(ID, TOOL, arguments)]),
                result(ID, RESULT),
            ])
        };
        let object = json!({"a": ARGUMENT});
        let json = template::dumps(&object);
        let of_object = with_arguments(object);
        let of_text = with_arguments(json.as_str().into());
        // A template that prints the arguments as they come shows an object in Python's spelling,
        // which is not JSON.
        let takes_objects =
            of_object.contains(ARGUMENT) && !of_object.contains(&format!("{{'a': '{ARGUMENT}'}}"));
        let arguments_as_text = !takes_objects && of_text.contains(&json);
        let plain = if arguments_as_text { &of_text } else { &of_object };
        let mut needs = Self {
            wrapped_tools: drops_bare_tools(prober),
            hides_calls: !plain.contains(ARGUMENT),
            asked_calls: asked_for_by(plain),
            hides_results: !plain.contains(RESULT),
            arguments_as_text,
            refuses_text_arguments: !of_text.contains(ARGUMENT),
            refuses_list_arguments: !with_arguments(json!([ARGUMENT])).contains(ARGUMENT),
            ..Self::default()
        };
        // If results are hidden, calls must be spelt out too. A call in the template's form would
        // be left without a result.
        needs.hides_calls |= needs.hides_results;
        if !needs.hides_results {
            needs.learn_results(prober, markers);
        }
        if !needs.hides_calls {
            needs.learn_calls(prober);
        }
        needs
    }

    /// One round of tool use: a question, a message with `text` and a call, and the call's result.
    pub fn round(&self, text: &str) -> Vec<Message> {
        vec![question(), calling(text, [self.call(ID, TOOL, ARGUMENT)]), result(ID, RESULT)]
    }

    fn call(&self, id: &str, name: &str, argument: &str) -> Value {
        let object = json!({"a": argument});
        call(
            id,
            name,
            if self.arguments_as_text { template::dumps(&object).into() } else { object },
        )
    }

    fn learn_results(&mut self, prober: Prober, markers: &Markers) {
        let lone = || result(ID, RESULT);
        self.calls_for_results = [
            vec![question(), lone(), question()],
            vec![question(), lone(), answer(), question()],
            vec![question(), answer(), lone(), question()],
        ]
        .into_iter()
        .any(|messages| !prober.shows(messages, &[RESULT]));

        let mut round = self.round("");
        round[2].fields.insert("name".into(), FIRST.into());
        let blanked = prober.render(round.clone()).replace(FIRST, "");
        round[2].fields.shift_remove("name");
        let unnamed = prober.render(round.clone());
        let prints_name = !prober.render(self.round("")).eq(&unnamed);
        self.names_in_results = unnamed.is_empty() || prints_name && unnamed == blanked;

        self.hides_media_in_results = markers.iter().any(|(&kind, marker)| {
            let mut round = self.round("");
            round[2].content.parts_mut().push(Part::awaited(kind));
            !prober.shows(round, &[RESULT, marker])
        });

        let user = [Message::user(SECOND)];
        self.answer_after_results =
            !prober.shows(self.round("").into_iter().chain(user), &[SECOND]);
    }

    fn learn_calls(&mut self, prober: Prober) {
        self.tools_for_calls = !prober.with_tool(false).shows(self.round(""), &[ARGUMENT, RESULT]);

        let two_calls = |other_name: &str, ids: [&str; 2]| {
            let calls = [self.call(ID, TOOL, FIRST), self.call(OTHER_ID, other_name, SECOND)];
            let results = [result(ids[0], RESULT), result(ids[1], ANSWER)];
            prober.render([question(), calling("", calls)].into_iter().chain(results))
        };
        let in_order = two_calls(TOOL, [ID, OTHER_ID]);
        let single_calls = [FIRST, SECOND, RESULT, ANSWER].iter().any(|t| !in_order.contains(t));
        let shows_ids = !single_calls && in_order != two_calls(TOOL, [OTHER_ID, ID]);
        let reads_ids = two_calls("b", [ID, OTHER_ID]) != two_calls("b", [OTHER_ID, ID]);

        let with_id = |id: Option<&str>| {
            let mut round = self.round("");
            round[2].fields.shift_remove("tool_call_id");
            round[2].fields.extend(id.map(|id| ("tool_call_id".into(), id.into())));
            for call in round[1].tool_calls_mut().filter_map(Value::as_object_mut) {
                call.shift_remove("id");
                call.extend(id.map(|id| ("id".into(), id.into())));
            }
            prober.shows(round, &[ARGUMENT, RESULT])
        };
        let short_ids = !with_id(Some("call_0123456789abcdefghijklmn"));
        self.ids = reads_ids || short_ids || !with_id(None);
        self.short_ids = short_ids;
        self.single_calls = single_calls;
        self.shows_ids = shows_ids;

        let beside = prober.render(self.round(ANSWER));
        self.text_beside_calls = if has_in_order(&beside, &[ANSWER, RESULT]) {
            TextPlace::Shown
        } else if beside.contains(ANSWER) {
            TextPlace::AfterResults
        } else {
            TextPlace::Hidden
        };

        let mut round = self.round("");
        let with_empty = prober.render(round.clone());
        round[1].fields.shift_remove("content");
        let with_null = prober.render(round);
        self.null_beside_calls =
            has_in_order(&with_null, &[ARGUMENT, RESULT]) && with_null.len() < with_empty.len();

        let mut round = self.round("");
        round.extend([answer(), question()]);
        self.user_before_calls = !prober.shows(round[1..].to_vec(), &[ARGUMENT, RESULT]);
        round.insert(1, Message::assistant(FIRST));
        self.user_between_answer_and_call = !prober.shows(round, &[FIRST, ARGUMENT]);
    }
}
