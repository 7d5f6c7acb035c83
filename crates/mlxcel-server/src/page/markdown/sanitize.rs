//! The list of all that may reach the page, whatever the renderers wrote.

use std::collections::HashSet;
use std::sync::LazyLock;

use ammonia::{Builder, UrlRelative};

use super::code::CLASSES;

const TAGS: &str = "a b blockquote br code del div em h1 h2 h3 h4 h5 h6 hr i li ol p pre s span \
    strong sup table tbody td th thead tr u ul";
const MATH_TAGS: &str = "math menclose mfrac mi mmultiscripts mn mo mover mpadded mphantom \
    mprescripts mroot mrow mspace msqrt msub msubsup msup mtable mtd mtext mtr munder munderover";
const MATH_ATTRIBUTES: &str = "accent accentunder depth display displaystyle form height largeop \
    linethickness lspace mathvariant maxsize minsize movablelimits notation rspace scriptlevel \
    stretchy style symmetric width";
/// None of these takes an address.
const STYLES: &str = "border-bottom border-left border-right border-top color justify-items \
    math-shift padding-bottom padding-left padding-right padding-top text-align width";

static SANITIZER: LazyLock<Builder> = LazyLock::new(|| {
    let words = |list: &'static str| list.split(' ');
    let mut builder = Builder::empty();
    builder
        .add_tags(words(TAGS).chain(words(MATH_TAGS)))
        .generic_attributes(HashSet::new())
        .add_tag_attributes("div", ["data-language"])
        .add_tag_attributes("td", ["style"])
        .add_tag_attributes("th", ["style"])
        .filter_style_properties(words(STYLES).collect())
        .add_allowed_classes("div", ["code", "table", "footnote-definition"])
        .add_allowed_classes("p", ["raw"])
        .add_allowed_classes("span", ["raw"])
        .add_allowed_classes("span", CLASSES.iter().map(|(_, class)| class))
        .url_schemes(["http", "https", "mailto"].into())
        .url_relative(UrlRelative::Deny)
        .set_tag_attribute_value("a", "target", "_blank");
    for tag in words(MATH_TAGS) {
        builder.add_tag_attributes(tag, words(MATH_ATTRIBUTES));
    }
    builder
});

pub(super) fn clean(html: &str) -> String {
    SANITIZER.clean(html).to_string()
}
