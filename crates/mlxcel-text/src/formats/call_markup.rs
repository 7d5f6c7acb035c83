//! The text of a tool call around its arguments' values, which is known before the model writes it.

use serde_json::Value;

use super::call_format::{Arguments, CallFormat};
use super::syntax::Syntax;
use super::tool::Tool;

/// The pieces of a call of `tool` that gives every argument. A value lies between each two.
pub(crate) fn call_markup(format: &CallFormat, tool: &Tool) -> Vec<String> {
    let properties = tool.parameters["properties"].as_object().into_iter().flatten();
    let mut properties = Vec::from_iter(properties.map(|(key, schema)| (key.as_str(), schema)));
    let mut pieces = Vec::new();
    let mut piece = format.open.concat() + &format.head_of(&tool.name);
    match &format.arguments {
        Arguments::Tagged(tags) => {
            for (key, schema) in properties {
                let before_value = tags.before(schema["type"] == "string");
                pieces.push([&piece, tags.before_key, key, before_value].concat());
                piece = tags.after_value.into();
            }
            piece += tags.end;
        }
        Arguments::Literal(syntax) | Arguments::Member(syntax) => {
            if syntax.sorts_keys {
                properties.sort_by_key(|(key, _)| *key);
            }
            piece = push_literal(&mut pieces, piece, syntax, &properties);
            if matches!(format.arguments, Arguments::Member(_)) {
                piece += "}";
            }
        }
    }
    pieces.push(piece + &format.tail.concat() + &format.close.concat());
    pieces
}

/// Adds the pieces of an object that follows `piece`, and returns the last, which goes on.
fn push_literal(
    pieces: &mut Vec<String>,
    mut piece: String,
    syntax: &Syntax,
    properties: &[(&str, &Value)],
) -> String {
    let [open, close] = syntax.argument_brackets;
    let mark = syntax.quotes[0].mark;
    let key_mark = if syntax.has_bare_arguments { "" } else { mark };
    piece += open;
    for (index, &(key, schema)) in properties.iter().enumerate() {
        let separator = if index > 0 { syntax.separator } else { "" };
        let value_mark = if schema["type"] == "string" { mark } else { "" };
        piece.extend([separator, key_mark, key, key_mark, syntax.after_argument, value_mark]);
        // A space belongs to the token of the value after it.
        pieces.push(piece.trim_end().into());
        piece = value_mark.into();
    }
    piece + close
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::formats::calls::CALL_FORMATS;

    #[test]
    fn the_pieces_are_those_that_the_families_write() {
        let properties = json!({"city": {"type": "string"}, "days": {"type": "integer"}});
        let tool = Tool::read(&json!({"name": "f", "parameters": {"properties": properties}}));
        let markup = |family| {
            let format = CALL_FORMATS.iter().find(|format| format.family == family).unwrap();
            call_markup(format, tool.as_ref().unwrap()).join("_")
        };
        assert_eq!(
            markup("Hermes"),
            "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"city\": \"_\", \"days\":_}}\n</tool_call>"
        );
        assert_eq!(
            markup("Inkling"),
            r#"f<|content_invoke_tool_json|>{"name":"f","args":{"city":"_","days":_}}<|end_message|>"#
        );
        let typed = markup("DeepSeek-V4");
        assert!(
            typed.contains(r#"city" string="true">_"#) && typed.contains(r#"s" string="false">_"#)
        );
        assert_eq!(markup("LFM2"), "<|tool_call_start|>[f(city='_', days=_)]<|tool_call_end|>");
        assert_eq!(markup("Gemma 4"), "<|tool_call>call:f{city:<|\"|>_<|\"|>,days:_}<tool_call|>");
        assert_eq!(
            markup("Qwen3-Coder"),
            "<tool_call>\n<function=f>\n<parameter=city>\n_\n</parameter>\n<parameter=days>\n_\n\
             </parameter>\n</function>\n</tool_call>"
        );
    }
}
