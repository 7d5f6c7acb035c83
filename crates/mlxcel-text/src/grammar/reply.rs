//! The grammar of a whole reply.

use mlxcel_base::Result;
use serde_json::Value;

use super::lark::{ANY_TEXT, Lark, one_of, text};
use super::patterns::whole_match;
use super::shape::{AnswerShape, ReasoningShape, ReplyShape, Schema};
use super::tagged::tagged_arguments;
use super::values::literal_arguments;
use crate::formats::{Arguments, CallFormat, CallPlace, JSON, ReasoningFormat, Repeat, Syntax};

/// The line breaks that may stand between the parts of a reply. More would let a weak model write
/// nothing else.
const GAP: &str = r"/\n{1,3}/?";

pub(super) fn reply_grammar(shape: &ReplyShape) -> Result<String> {
    let mut lark = Lark::new(shape.markup.tokens.clone());
    let formats = shape.markup.family_call_formats();
    let is_bare_text =
        matches!(shape.answer, Some(AnswerShape::Text)) && shape.answer_opener.is_none();
    let prose = if is_bare_text { prose(&lark, shape, &formats) } else { ANY_TEXT.into() };

    let mut choices = Vec::new();
    let opener = lark.marker(shape.answer_opener.unwrap_or_default());
    // A message of text, where another with a call may follow it.
    let mut preamble = String::new();
    match &shape.answer {
        Some(AnswerShape::Text) => {
            // A closing marker that has no token is matched as text already.
            let close = shape.markup.reasoning.answer_close.filter(|close| lark.has_token(close));
            let answer = format!("{opener} {}", lark.terminal(&prose));
            if let Some((close, next)) = close.zip(shape.markup.reasoning.next_message) {
                preamble = format!("({answer} {})?", lark.marker(&[close, next].concat()));
            }
            choices.push(format!("{answer} {}?", lark.marker(close.unwrap_or_default())));
        }
        Some(AnswerShape::Json(schema)) => {
            choices.push(format!("{opener} {}", json(&mut lark, schema, &JSON)))
        }
        Some(AnswerShape::Pattern(pattern)) => {
            choices.push(format!("{opener} {}", lark.terminal(&whole_match(pattern)?)));
        }
        None => {}
    }
    // A stray format is included if prose could open it, so that a call without the usual opener is
    // held to its schema too.
    let is_written = |format: &&CallFormat| {
        !format.is_stray || is_bare_text && format.opener() != shape.markup.calls.opener()
    };
    // Formats with one notation share the rules of each tool's arguments.
    let notation_of =
        |format: &'static CallFormat| (&format.arguments, closed_with_arguments(format));
    let mut arguments = Vec::new();
    for format in formats.into_iter().filter(is_written).filter(|_| !shape.tools.is_empty()) {
        if !arguments.iter().any(|(notation, _)| *notation == notation_of(format)) {
            let of_tool = |(_, schema): &(_, Schema)| arguments_of(&mut lark, schema, format);
            let rules: Vec<_> = shape.tools.iter().map(of_tool).collect::<Result<_>>()?;
            arguments.push((notation_of(format), rules));
        }
        let rules = arguments.iter().filter(|(notation, _)| *notation == notation_of(format));
        let calls =
            calls_after_opener(&mut lark, shape, format, rules.flat_map(|(_, rules)| rules));
        let opener = lark.marker(format.opener());
        let first = match format.place {
            CallPlace::Anywhere if is_bare_text => lark.followed_by(&prose, format.opener()),
            _ => format!("{preamble} {opener}"),
        };
        let may_reopen = shape.allows_several_calls && format.place == CallPlace::Anywhere;
        let more =
            if may_reopen { format!("({GAP} {opener} {calls})* {GAP}") } else { String::new() };
        choices.push(format!("{first} {calls} {more}"));
    }
    let reasoning = reasoning(&mut lark, shape.reasoning);
    let header = lark.marker(shape.header.unwrap_or_default());
    Ok(lark.finish(&format!("{header} {reasoning} {}", one_of(choices))))
}

fn reasoning(lark: &mut Lark, shape: ReasoningShape) -> String {
    let after = |lark: &Lark, format: &ReasoningFormat| {
        format!("{} {GAP}", lark.marker(format.next_message.unwrap_or_default()))
    };
    match shape {
        ReasoningShape::Absent => text(""),
        ReasoningShape::Empty(format) => {
            format!("{} {}", lark.marker(format.close), after(lark, format))
        }
        ReasoningShape::Open(format) => {
            format!("{} {}", lark.until(ANY_TEXT, format.close), after(lark, format))
        }
        ReasoningShape::Optional(format) => {
            let open = lark.until(r"/\n?/", format.open);
            format!("({open} {})?", reasoning(lark, ReasoningShape::Open(format)))
        }
    }
}

/// A terminal for text in which the parser would find neither reasoning nor a call.
fn prose(lark: &Lark, shape: &ReplyShape, formats: &[&CallFormat]) -> String {
    let mut openers = Vec::from_iter(formats.iter().map(|format| format.opener()));
    if let ReasoningShape::Optional(format) = shape.reasoning {
        openers.push(format.open);
    }
    let is_json_a_call =
        formats.iter().any(|format| format.open.is_empty() && !format.begins_with_name());
    openers.retain(|opener| !opener.is_empty());
    let prose = lark.without(ANY_TEXT, &openers);
    if is_json_a_call { format!(r"({prose} & ~/\s*\{{(?s:.*)/)") } else { prose }
}

fn arguments_of(lark: &mut Lark, schema: &Schema, format: &'static CallFormat) -> Result<String> {
    let body = match &format.arguments {
        Arguments::Member(syntax) => format!(r#"{} "}}""#, json(lark, schema, syntax)),
        Arguments::Literal(syntax) if **syntax == JSON => json(lark, schema, syntax),
        Arguments::Literal(syntax) => literal_arguments(lark, schema, syntax)?,
        Arguments::Tagged(tags) => {
            tagged_arguments(lark, schema, tags, &closed_with_arguments(format))?
        }
    };
    Ok(lark.rule(&body))
}

/// The rule for a format's calls, after its first marker. `arguments` has a rule for each tool.
fn calls_after_opener<'a>(
    lark: &mut Lark,
    shape: &ReplyShape,
    format: &'static CallFormat,
    arguments: impl Iterator<Item = &'a String>,
) -> String {
    let mut calls = Vec::new();
    for ((name, _), arguments) in shape.tools.iter().zip(arguments) {
        let quoted = Value::from(name.as_str()).to_string();
        let is_in_json = matches!(format.arguments, Arguments::Member(_));
        let name = if is_in_json { &quoted[1..quoted.len() - 1] } else { name };
        calls.push(format!("{} {arguments}", lark.marker(&format.head_of(name))));
    }
    let call = lark.rule(&format!("{} {}", one_of(calls), lark.marker(&format.tail.concat())));
    let more = match format.repeat {
        Repeat::Listed(separator) if shape.allows_several_calls => {
            format!("({} {call})*", lark.marker(separator))
        }
        _ => String::new(),
    };
    let open = lark.marker(&format.open.get(1..).unwrap_or_default().concat());
    let close = format.close.concat().replacen(&closed_with_arguments(format), "", 1);
    lark.rule(&format!("{open} {call} {more} {}", lark.marker(&close)))
}

/// The closing markers that belong in the arguments' rule. A tagged value may quote the tag that
/// ends the arguments, and only these markers after that tag show the real end.
fn closed_with_arguments(format: &CallFormat) -> String {
    let is_tagged = matches!(format.arguments, Arguments::Tagged(_));
    if is_tagged && format.repeat == Repeat::Whole { format.close.concat() } else { String::new() }
}

fn json(lark: &mut Lark, schema: &Schema, syntax: &Syntax) -> String {
    lark.rule(&format!("%json {}", schema.for_llguidance_in(&schema.root, syntax)))
}
