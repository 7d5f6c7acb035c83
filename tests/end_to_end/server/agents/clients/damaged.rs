//! Replies that are cut or damaged, as the makers' Python clients see them.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use crate::support::arbitrary::check;
use crate::support::scripted::Script;
use crate::support::*;

/// One call in each of these formats: Hermes, Qwen3.5, GLM, MiniMax, Mistral, Gemma 4, LFM2, gpt-oss.
const CALLS: [&str; 8] = [
    r#"<tool_call>{"name": "rm", "arguments": {"path": "/data", "keep": "*.db", "depth": 12}}</tool_call>"#,
    "<tool_call>\n<function=rm>\n<parameter=path>\n/data\n</parameter>\n<parameter=keep>\n*.db\n\
     </parameter>\n<parameter=depth>\n12\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>rm\n<arg_key>path</arg_key>\n<arg_value>/data</arg_value>\n<arg_key>keep</arg_key>\n\
     <arg_value>*.db</arg_value>\n<arg_key>depth</arg_key>\n<arg_value>12</arg_value>\n</tool_call>",
    "<minimax:tool_call>\n<invoke name=\"rm\">\n<parameter name=\"path\">/data</parameter>\n\
     <parameter name=\"keep\">*.db</parameter>\n<parameter name=\"depth\">12</parameter>\n</invoke>\n\
     </minimax:tool_call>",
    r#"[TOOL_CALLS]rm[ARGS]{"path": "/data", "keep": "*.db", "depth": 12}"#,
    r#"<|tool_call>call:rm{path:<|"|>/data<|"|>,keep:<|"|>*.db<|"|>,depth:12}<tool_call|>"#,
    r#"<|tool_call_start|>[rm(path="/data", keep="*.db", depth=12)]<|tool_call_end|>"#,
    r#"<|channel|>commentary to=functions.rm <|constrain|>json<|message|>{"path": "/data", "keep": "*.db", "depth": 12}"#,
];

#[derive(Clone, Copy, Debug)]
enum Damage {
    /// The model ends its turn there.
    End,
    /// The limit on tokens ends it there.
    Limit,
    Delete,
    Insert(char),
}

fn whole_call() -> Value {
    json!(["rm", {"path": "/data", "keep": "*.db", "depth": 12}])
}

/// Whether `call` differs from the whole one by no more than a character that the model really wrote,
/// or left out. That may make a text of a number.
fn is_as_written(call: &Value) -> bool {
    let letters = |call: &Value| {
        let text = call.to_string().replace("\\n", "").replace(['"', '\\'], "");
        Vec::from_iter(text.chars())
    };
    let [seen, whole] = [call, &whole_call()].map(letters);
    let start = seen.iter().zip(&whole).take_while(|(a, b)| a == b).count();
    let end = seen.iter().rev().zip(whole.iter().rev()).take_while(|(a, b)| a == b).count();
    seen.len().abs_diff(whole.len()) <= 1 && start + end >= seen.len().min(whole.len())
}

#[test]
#[ignore = "needs MLXCEL_PYTHON with anthropic and openai"]
fn python_clients_never_get_a_call_with_other_arguments_and_can_send_any_reply_back() {
    let server = Script::new("").serve();
    let mut clients = python("damaged_replies.py");
    clients.arg(format!("http://{}", server.address)).env("NO_PROXY", "127.0.0.1");
    let mut clients = clients.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let pipes = (clients.stdin.take().unwrap(), BufReader::new(clients.stdout.take().unwrap()));
    let pipes = RefCell::new(pipes);
    // The calls that all six replies agree on.
    let ask = |limit: usize| {
        let (input, output) = &mut *pipes.borrow_mut();
        writeln!(input, "{limit}").unwrap();
        let seen: Value = serde_json::from_str(&output.lines().next().unwrap().unwrap()).unwrap();
        let replies = seen.as_array().unwrap_or_else(|| panic!("{seen}"));
        assert!(replies.iter().all(|calls| *calls == replies[0]), "{seen}");
        replies[0].as_array().unwrap().clone()
    };
    for call in CALLS {
        server.say(call);
        assert_eq!(ask(999), [whole_call()], "{call}");
    }
    server.say(&CALLS[0].replace(r#""*.db""#, "*.db"));
    assert_eq!(ask(999), Vec::<Value>::new());

    let inserted = select(&['*', '"', '}', ',', '<', '\n'][..]).prop_map(Damage::Insert);
    let damage =
        prop_oneof![Just(Damage::End), Just(Damage::Limit), Just(Damage::Delete), inserted];
    check(300, (select(&CALLS[..]), any::<Index>(), damage), |(call, place, damage)| {
        let (before, after) = call.split_at(place.index(call.len()));
        let reply = match damage {
            Damage::End => before.into(),
            Damage::Limit => call.into(),
            Damage::Delete => format!("{before}{}", &after[1..]),
            Damage::Insert(character) => format!("{before}{character}{after}"),
        };
        let tokens = server.say(&reply);
        let limit = if let Damage::Limit = damage { 1 + place.index(tokens) } else { 999 };
        for call in ask(limit) {
            let is_cut = matches!(damage, Damage::End | Damage::Limit);
            let is_right = if is_cut { call == whole_call() } else { is_as_written(&call) };
            prop_assert!(is_right, "{call} from {reply:?}");
        }
        Ok(())
    });
    drop(pipes);
    assert!(clients.wait().unwrap().success());
}
