//! Regular expressions, as far as a grammar can follow them.

use fancy_regex::{Assertion, Expr};
use llguidance::regex_to_lark;
use mlxcel_base::{Error, Result};
use regex_syntax::hir::{Hir, HirKind, Look};

const ANYTHING: &str = "(?s:.*)";

/// `pattern` as a Lark terminal.
pub(super) fn terminal(pattern: &str) -> String {
    format!("/{}/", regex_to_lark(pattern, ""))
}

/// Turns a schema's `pattern`, which may match anywhere in a string, into a pattern for the whole
/// string. `None` if a grammar cannot follow it.
pub(super) fn search_pattern(pattern: &str) -> Option<String> {
    unanchored(pattern, ANYTHING).ok()
}

/// A terminal for the texts that `pattern` matches as a whole.
pub(super) fn whole_match(pattern: &str) -> Result<String> {
    Ok(terminal(&unanchored(pattern, "")?))
}

/// A looser pattern that a grammar can follow, and that matches every text that `pattern` matches.
pub(super) fn loosened(pattern: &str) -> Option<String> {
    let mut tree = Expr::parse_tree(pattern).ok()?.expr;
    loosen(&mut tree);
    let mut looser = String::new();
    tree.to_str(&mut looser, 0);
    search_pattern(&looser).map(|_| looser)
}

fn loosen(part: &mut Expr) {
    match part {
        Expr::Assertion(Assertion::StartText | Assertion::EndText) => {}
        Expr::LookAround(..) | Expr::Assertion(_) => *part = Expr::Empty,
        Expr::Empty | Expr::Any { .. } | Expr::Literal { .. } | Expr::Delegate { .. } => {}
        Expr::Concat(_) | Expr::Alt(_) | Expr::Group(_) | Expr::Repeat { .. } => {
            part.children_iter_mut().for_each(loosen);
        }
        // Anything else, such as a back-reference, may match any text.
        _ => *part = Expr::Delegate { inner: ANYTHING.into(), casei: false },
    }
}

/// `pattern` without its anchors, and with `padding` at each end that had none.
fn unanchored(pattern: &str, padding: &'static str) -> Result<String> {
    let unusable =
        |reason: &str| Error::input(format!("the regular expression cannot be used: {reason}"));
    let parsed = regex_syntax::parse(&regex_to_lark(pattern, "dw")).map_err(|error| {
        unusable(error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: "))
    })?;
    padded(&parsed, Some(padding), Some(padding)).ok_or_else(|| {
        unusable("it has a word boundary, or an anchor that is not at one of its ends")
    })
}

/// Rewrites `part` without anchors. `before` is the padding to use if `part` begins the pattern,
/// and `after` if it ends the pattern. `None` for an anchor anywhere else.
fn padded<'a>(part: &Hir, before: Option<&'a str>, after: Option<&'a str>) -> Option<String> {
    let [left, right] = [before, after].map(Option::unwrap_or_default);
    match part.kind() {
        _ if part.properties().look_set().is_empty() => Some(format!("{left}(?:{part}){right}")),
        HirKind::Look(Look::Start) if before.is_some() => Some(right.into()),
        HirKind::Look(Look::End) if after.is_some() => Some(left.into()),
        HirKind::Capture(group) => padded(&group.sub, before, after),
        HirKind::Alternation(choices) => {
            let choices = choices.iter().map(|choice| padded(choice, before, after));
            Some(format!("(?:{})", choices.collect::<Option<Vec<_>>>()?.join("|")))
        }
        HirKind::Concat(parts) => {
            // An anchor that follows another anchor is still at the pattern's edge, and needs no
            // padding.
            let edge = |padding: Option<&'a str>, outer: &[Hir], anchor| match outer {
                [] => padding,
                _ => padding.and(outer.iter().all(|part| *part == Hir::look(anchor)).then_some("")),
            };
            let of_part = |(index, part)| {
                let before = edge(before, &parts[..index], Look::Start);
                padded(part, before, edge(after, &parts[index + 1..], Look::End))
            };
            parts.iter().enumerate().map(of_part).collect()
        }
        _ => None,
    }
}
