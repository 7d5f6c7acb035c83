//! The Responses API's items for calls and results, each converted to a function's call or result.

use serde_json::{Value, json};

/// What an item says of a call, and of its result if it holds that too.
pub(super) struct Call {
    pub name: &'static str,
    pub arguments: Value,
    pub result: Option<Value>,
}

/// `None` unless `item` is a call of a tool that has no name but its type.
pub(super) fn built_in_call(kind: &str, item: &Value) -> Option<Call> {
    let members = |names: &[&str]| {
        let member = |name: &&str| {
            Some((name.to_string(), item.get(name).filter(|value| !value.is_null())?.clone()))
        };
        Value::Object(names.iter().filter_map(member).collect())
    };
    let (name, arguments, result) = match kind {
        "apply_patch_call" => ("apply_patch", item["operation"].clone(), None),
        "clock_call" => ("clock", json!({}), None),
        "computer_call" => ("computer", members(&["action", "actions"]), None),
        "local_shell_call" => ("local_shell", item["action"].clone(), None),
        "program" => ("program", members(&["code"]), None),
        "shell_call" => ("shell", item["action"].clone(), None),
        "tool_search_call" => ("tool_search", item["arguments"].clone(), None),
        "video_metadata_call" => ("video_metadata", members(&["file_id", "video_id"]), None),
        "video_read_call" => {
            ("video_read", members(&["file_id", "video_id", "start_seconds", "end_seconds"]), None)
        }
        "code_interpreter_call" => {
            let part = |output: &Value| match output.get("logs") {
                Some(logs) => logs.clone(),
                None => output.clone(),
            };
            let outputs = item["outputs"].as_array().into_iter().flatten().map(part).collect();
            ("code_interpreter", members(&["code"]), Some(outputs))
        }
        "file_search_call" => {
            ("file_search", members(&["queries"]), Some(as_json(&item["results"])))
        }
        "image_generation_call" => {
            let image = item["result"]
                .as_str()
                .map(|data| json!([{"type": "image", "source": {"data": data}}]));
            (
                "image_generation",
                members(&["revised_prompt"]),
                Some(image.unwrap_or(as_json(&item["error"]))),
            )
        }
        "web_search_call" => {
            ("web_search", item["action"].clone(), Some(as_json(&item["results"])))
        }
        _ => return None,
    };
    Some(Call { name, arguments, result })
}

/// The content of `item` as a result: a text, a list of parts, or JSON. `None` if it is no result.
pub(super) fn result_in(kind: &str, item: &Value) -> Option<Value> {
    let output = &item["output"];
    Some(match kind {
        "apply_patch_call_output" => {
            let state = if item["status"] == "failed" {
                "The patch failed."
            } else {
                "The patch was applied."
            };
            json!([state, output.as_str().unwrap_or_default()])
        }
        "computer_call_output" => json!([{"type": "image", "url": output["image_url"]}]),
        "mcp_approval_response" => {
            let state = if item["approve"] == true {
                "The call was approved."
            } else {
                "The call was refused."
            };
            json!([state, item["reason"].as_str().unwrap_or_default()])
        }
        "mcp_call" if !item["error"].is_null() => {
            json!(["The tool failed.", as_json(&item["error"])])
        }
        "mcp_call" => as_json(output),
        "program_output" => as_json(&item["result"]),
        "video_read_call_output" if output.is_object() => {
            let frames = output["frames"].as_array().into_iter().flatten().flat_map(|frame| {
                let time = format!("At {} s:", frame["timestamp_seconds"]);
                [time.into(), json!({"type": "image", "url": frame["image_url"]})]
            });
            frames.chain(output.get("audio").map(|_| json!({"type": "audio"}))).collect()
        }
        "function_call_output" | "custom_tool_call_output" => output.clone(),
        "clock_call_output"
        | "local_shell_call_output"
        | "shell_call_output"
        | "video_metadata_call_output"
        | "video_read_call_output" => as_json(output),
        _ => return None,
    })
}

/// A text as it is, and anything else as the text of its JSON.
fn as_json(value: &Value) -> Value {
    match value {
        Value::Null => "".into(),
        Value::String(_) => value.clone(),
        _ => value.to_string().into(),
    }
}
