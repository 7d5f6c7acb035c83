//! Signs that a call which parses as whole is not what the model meant.

use std::collections::HashSet;

use serde_json::Value;

use crate::formats::{Arguments, CallFormat, Syntax, Tool};
use crate::reply::scanner::{Halt, Scan, Scanner, matched};

const MAX_SURPLUS_BRACES: usize = 8;

/// Whether more arguments follow the bracket that closed them. If not, this consumes any surplus
/// closing braces, which models often write.
pub(super) fn arguments_go_on(scanner: &mut Scanner, format: &CallFormat) -> Scan<bool> {
    let mut end = scanner.at;
    for _ in 0..MAX_SURPLUS_BRACES {
        match matched(scanner.marker_at(scanner.past_space(end), "}"))? {
            Some(after) => end = after,
            None => break,
        }
    }
    let goes_on = match is_rest_of_arguments(scanner, end, format) {
        // The reply ends here.
        Err(Halt::Mismatch) => false,
        outcome => outcome?,
    };
    if !goes_on {
        scanner.at = end;
    }
    Ok(goes_on)
}

fn is_rest_of_arguments(scanner: &Scanner, end: usize, format: &CallFormat) -> Scan<bool> {
    let mut place = scanner.past_space(end);
    if scanner.which_at(place, format.followers())?.is_some() {
        return Ok(false);
    }
    let is_joined = place == end;
    match scanner.char_at(place)? {
        ',' => place = scanner.past_space(place + 1),
        '.' if is_joined => return Ok(scanner.char_at(place + 1)?.is_ascii_digit()),
        '0'..='9' if is_joined => return Ok(true),
        _ => {}
    }
    if "\"':".contains(scanner.char_at(place)?) {
        return Ok(true);
    }
    match format.arguments {
        Arguments::Literal(syntax) if syntax.has_bare_arguments => {
            scanner.is_next(scanner.word_at(place, Syntax::is_in_name)?, syntax.after_argument)
        }
        _ => Ok(false),
    }
}

/// Whether a string with an ambiguous end has swallowed more of the call: another argument, such as
/// a `declared` one that the call lacks, or a call of one of the `tools`. `json` is the text of
/// `arguments`.
pub(super) fn has_swallowed_more(
    json: &str,
    arguments: &Value,
    declared: &HashSet<&str>,
    tools: &[Tool],
) -> bool {
    let json = json.replace(' ', "");
    let is_swallowed = |key: &&str| {
        let spellings = [",_=", ",_:", ",_'", "'_=", "'_:"].map(|form| form.replace('_', key));
        arguments.get(key).is_none() && spellings.iter().any(|spelling| json.contains(spelling))
    };
    // A string's first inner quotation mark would open a quotation. One that is followed by `,
    // name=` was the string's real end.
    let was_closed = |string: &str| {
        let rest = string.split_once('\'').and_then(|(_, rest)| rest.strip_prefix(','));
        rest.is_some_and(|rest| rest.contains('=') && !rest.trim_start().starts_with('\''))
    };
    let is_called = |tool: &Tool| {
        [",", "')"].iter().any(|before| json.contains(&format!("{before}{}(", tool.name)))
    };
    let members = arguments.as_object().into_iter().flatten();
    members.filter_map(|(_, value)| value.as_str()).any(was_closed)
        || declared.iter().any(is_swallowed)
        || tools.iter().any(is_called)
}
