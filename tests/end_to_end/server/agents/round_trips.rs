//! A reply as its template writes it is read as the message that it was written from.

use serde_json::{Value, json};

use crate::support::http::*;
use crate::support::scripted::{Script, ScriptServer};
use crate::support::*;

const DEEPSEEK_TOKENS: &str =
    "<think> </think> ｜DSML｜ <｜User｜> <｜Assistant｜> <｜end▁of▁sentence｜>";
const INKLING_TOKENS: &str = "<|message_model|> <|content_thinking|> <|content_text|> \
    <|content_invoke_tool_json|> <|end_message|> <|content_model_end_sampling|>";

/// Messages in Inkling 2's way. The model writes even the first one's header.
const HEADERLESS: &str = r#"{{ tools | tojson }}{% for message in messages %}
{%- set header = '<|message_model|>' if message.role == 'assistant' else '[' ~ message.role ~ ']' %}
{%- if message.reasoning_content %}{{ header }}<|content_thinking|>{{ message.reasoning_content }}<|end_message|>{% endif %}
{%- if message.content %}{{ header }}<|content_text|>{{ message.content }}<|end_message|>{% endif %}
{%- for call in message.tool_calls or [] %}{{ header ~ call.function.name }}<|content_invoke_tool_json|>
{{- {'name': call.function.name, 'args': call.function.arguments} | tojson(separators=(',', ':')) }}<|end_message|>
{%- endfor %}{% if message.role == 'assistant' %}<|content_model_end_sampling|>{% endif %}{% endfor %}"#;

struct Family {
    server: ScriptServer,
    tokens: Vec<&'static str>,
}

impl Family {
    fn new(template: &str, tokens: &'static str) -> Self {
        let tokens = Vec::from_iter(tokens.split(' '));
        Self {
            server: Script::new("").with_template(template).with_tokens(&tokens).serve(),
            tokens,
        }
    }

    fn encode(&self, request: &Value) -> Value {
        let file = file_with(request.to_string());
        mlxcel("tokenize", self.server.folder()).arg("--messages").arg(file.path()).json()
    }

    fn prompt(&self, request: &Value) -> String {
        self.encode(request)["prompt"].as_str().unwrap().into()
    }

    /// Makes the model say what the template writes for `message`.
    fn learn(&self, message: &Value) {
        let answered = json!({"messages": [question()["messages"][0], message], "add_generation_prompt": false});
        let whole = self.prompt(&with(question(), answered));
        self.server.say(whole.strip_prefix(&self.prompt(&question())).unwrap());
    }

    #[track_caller]
    fn assert_answers(&self, request: Value, expected: &Value) {
        let message = self.server.send(CHAT, &request).json()["choices"][0]["message"].take();
        let chunks =
            self.server.send(CHAT, with(request.clone(), json!({"stream": true}))).chunks();
        for field in ["reasoning_content", "content"] {
            assert_eq!(message[field], expected[field], "{request} {message}");
            let streamed = joined(&chunks, &format!("/choices/0/delta/{field}"));
            assert_eq!(streamed, expected[field].as_str().unwrap_or_default(), "{request}");
        }
        let [got, expected] = [&message, expected].map(|message| {
            let calls = message["tool_calls"].as_array().map_or(&[][..], Vec::as_slice);
            [joined(calls, "/function/name"), joined(calls, "/function/arguments")]
        });
        let streamed = ["name", "arguments"].map(|field| {
            joined(&chunks, &format!("/choices/0/delta/tool_calls/0/function/{field}"))
        });
        assert_eq!([&got, &streamed], [&expected; 2], "{request} {message}");
    }

    fn check_round_trips(&self) {
        let message = |more| with(json!({"role": "assistant", "reasoning_content": "Hm."}), more);
        let answer = message(json!({"content": "{}"}));
        self.learn(&answer);
        let as_json = json!({"response_format": {"type": "json_object"}});
        for more in
            [json!({}), json!({"tools": tools(true)}), json!({"tool_choice": "none"}), as_json]
        {
            self.assert_answers(with(question(), more), &answer);
        }

        let call = |arguments: Value| json!({"type": "function", "function": {"name": "f", "arguments": arguments.to_string()}});
        let calls = [json!({"city": "12", "days": 3}), json!({"city": "a \"<b>\"\nc", "days": 14})]
            .map(call);
        let with_text = message(json!({"content": "Looking.", "tool_calls": calls}));
        self.learn(&with_text);
        for strict in [false, true] {
            self.assert_answers(with(question(), json!({"tools": tools(strict)})), &with_text);
        }

        let only_calls = message(json!({"tool_calls": calls}));
        self.learn(&only_calls);
        let forced = json!({"tool_choice": "required", "parallel_tool_calls": true});
        self.assert_answers(with(question(), forced), &only_calls);
    }

    /// A model that would rather end its turn must call all the same.
    fn check_forced_call(&self) {
        self.server.say("");
        let tool = json!({"name": "g", "parameters": {"required": ["a"], "additionalProperties": false,
            "properties": {"a": {"const": 1}}}});
        let request = json!({"messages": question()["messages"], "tool_choice": "required", "max_tokens": 999,
            "tools": [{"type": "function", "function": tool}]});
        let expected =
            json!({"tool_calls": [{"function": {"name": "g", "arguments": r#"{"a":1}"#}}]});
        self.assert_answers(request, &expected);
    }

    fn check_users_text_stays_text(&self) {
        let tokens_of = |text: &str| {
            let request = json!({"messages": [{"role": "user", "content": text}]});
            let ids = self.encode(&request)["prompt_token_ids"].take();
            ids.as_array().unwrap().iter().filter(|id| id.as_u64() >= Some(310)).count()
        };
        assert_eq!(tokens_of(&self.tokens.join(" ")), tokens_of("Go."));
    }
}

fn tools(strict: bool) -> Value {
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}});
    json!([{"type": "function", "function": {"name": "f", "description": "", "parameters": parameters, "strict": strict}}])
}

fn question() -> Value {
    json!({"messages": [{"role": "user", "content": "Go."}], "tools": tools(false), "max_tokens": 999,
        "temperature": 0, "chat_template_kwargs": {"enable_thinking": true}})
}

#[test]
fn a_model_may_write_its_first_header_itself() {
    let family = Family::new(HEADERLESS, INKLING_TOKENS);
    family.check_round_trips();
    family.check_forced_call();
    family.check_users_text_stays_text();

    family.server.say(
        "<|message_model|><|content_thinking|>a¦b¦c<|message_model|><|content_text|>Yes.<|end_message|>",
    );
    let request = with(question(), json!({"thinking_token_budget": 4}));
    family.assert_answers(request, &json!({"reasoning_content": "ab", "content": "Yes."}));
}

mod shared {
    use super::*;

    fn published(name: &str, tokens: &'static str) -> Family {
        let template = shared(&format!("autumn/chat-templates/{name}.jinja"));
        Family::new(&std::fs::read_to_string(template).unwrap(), tokens)
    }

    #[test]
    #[ignore = "needs MLXCEL_SHARED"]
    fn so_with_published_templates() {
        let glm = "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>";
        for (name, tokens) in [
            ("deepseek-v4", DEEPSEEK_TOKENS),
            ("inkling", INKLING_TOKENS),
            ("glm-5.2", glm),
            ("nemotron-3.5", "<think> </think> <tool_call> </tool_call> <|im_end|>"),
        ] {
            let family = published(name, tokens);
            family.check_round_trips();
            family.check_forced_call();
            family.check_users_text_stays_text();
        }
    }

    #[test]
    #[ignore = "needs MLXCEL_SHARED"]
    fn qwen2_5_vl_calls_as_qwen2_5_does_although_its_template_shows_no_tools() {
        let family = published("qwen2.5-vl", "<tool_call> </tool_call> <|im_end|>");
        family
            .server
            .say("<tool_call>\n{\"name\": \"f\", \"arguments\": {\"days\": 3}}\n</tool_call>");
        let expected =
            json!({"tool_calls": [{"function": {"name": "f", "arguments": r#"{"days":3}"#}}]});
        for strict in [false, true] {
            family.assert_answers(with(question(), json!({"tools": tools(strict)})), &expected);
        }
        family.check_forced_call();
        family.check_users_text_stays_text();
    }

    #[test]
    #[ignore = "needs MLXCEL_SHARED"]
    fn deepseek_v4_is_shown_its_earlier_reasoning_however_the_client_spells_it() {
        let earlier = json!({"role": "assistant", "reasoning": "Hm.", "content": "Yes."});
        let user = &question()["messages"][0];
        let request = with(question(), json!({"messages": [user, earlier, user]}));
        let prompt = published("deepseek-v4", DEEPSEEK_TOKENS).prompt(&request);
        assert!(prompt.contains("<think>Hm.</think>Yes."), "{prompt}");
    }

    #[test]
    #[ignore = "needs MLXCEL_SHARED"]
    fn an_effort_that_a_template_would_mistake_becomes_the_nearest() {
        for (name, effort, expected) in [
            ("deepseek-v4", "low", "<s>## Tools"),
            ("deepseek-v4", "high", "Absolute maximum"),
            ("deepseek-v4", "xhigh", "Beyond maximum"),
            ("glm-5.2", "low", "Effort: High"),
            ("glm-5.2", "xhigh", "Effort: Max"),
            ("inkling", "low", "level: 0.2<"),
            ("inkling", "xhigh", "level: 0.99<"),
        ] {
            let variables = json!({"enable_thinking": true, "reasoning_effort": effort});
            let request = with(question(), json!({"chat_template_kwargs": variables}));
            let prompt = published(name, "<think>").prompt(&request);
            assert!(prompt.contains(expected), "{name} {effort}: {prompt}");
        }
    }
}
