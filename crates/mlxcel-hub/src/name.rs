//! How people name a model on the Hub.

use std::fmt;

use mlxcel_base::{Error, ErrorKind, Result};

pub(crate) const DEFAULT_REVISION: &str = "main";
const WEB_HOSTS: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];

/// A model on the Hub, at one revision.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct HubName {
    /// `owner/name`.
    pub id: String,
    /// A branch, a tag or a commit.
    pub revision: String,
}

impl HubName {
    /// Parses `owner/name`, `owner/name@revision`, or the address of a model's page.
    pub fn parse(text: &str) -> Result<Self> {
        let address = text.trim_start_matches("https://").trim_start_matches("http://");
        let (id, revision) = match WEB_HOSTS.iter().find_map(|host| address.strip_prefix(host)) {
            Some(page) => split_page(page),
            None => text.split_once('@').unwrap_or((text, DEFAULT_REVISION)),
        };
        if !id.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name)) {
            let hint = if text.contains(':') && !text.contains("://") {
                "\nit looks like one of ollama's names; MLX models have ids such as \
                 mlx-community/Llama-3.2-1B-Instruct-4bit"
            } else {
                ""
            };
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("`{text}` is neither a folder nor a Hub id of the form owner/name{hint}"),
            ));
        }
        // A revision becomes a path in the cache, so it must not lead out of its folder.
        let is_part = |part: &str| {
            !part.is_empty()
                && !part.starts_with('.')
                && !part.contains(|letter: char| letter.is_control() || " \\".contains(letter))
        };
        if !revision.split('/').all(is_part) {
            return Err(Error::input(format!(
                "`{revision}` in `{text}` is not the name of a branch, a tag or a commit"
            )));
        }
        Ok(Self { id: id.into(), revision: revision.into() })
    }

    /// Whether the revision is `main`.
    pub fn has_default_revision(&self) -> bool {
        self.revision == DEFAULT_REVISION
    }
}

impl fmt::Display for HubName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if self.has_default_revision() {
            write!(formatter, "{}", self.id)
        } else {
            write!(formatter, "{}@{}", self.id, self.revision)
        }
    }
}

/// The id and the revision in `owner/name`, `owner/name/tree/revision` and the like.
fn split_page(page: &str) -> (&str, &str) {
    let path = page.split(['?', '#']).next().unwrap_or(page).trim_end_matches('/');
    let Some((end_of_id, _)) = path.match_indices('/').nth(1) else {
        return path.split_once('@').unwrap_or((path, DEFAULT_REVISION));
    };
    let revision = match path[end_of_id + 1..].split_once('/') {
        Some(("tree" | "commit", revision)) => revision,
        Some(("blob" | "resolve", file)) => file.split('/').next().unwrap_or(file),
        _ => DEFAULT_REVISION,
    };
    (&path[..end_of_id], revision)
}

/// Whether `name` can be an owner or a repository. The cache's folders use `--` as a separator.
fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        && !name.contains("--")
}

pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

pub(crate) fn is_commit(text: &str) -> bool {
    is_hex(text, 40) || is_hex(text, 64)
}

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn ids_revisions_and_pages_are_read() {
        for (text, revision) in [
            ("a/b.c", "main"),
            ("a/b.c@v1.0", "v1.0"),
            ("a/b.c@refs/pr/7", "refs/pr/7"),
            ("hf.co/a/b.c", "main"),
            ("https://huggingface.co/a/b.c/", "main"),
            ("https://huggingface.co/a/b.c?library=mlx", "main"),
            ("https://huggingface.co/a/b.c/tree/4bit", "4bit"),
            ("https://huggingface.co/a/b.c/blob/v2/config.json", "v2"),
            ("https://huggingface.co/a/b.c/discussions/3", "main"),
        ] {
            let expected = HubName { id: "a/b.c".into(), revision: revision.into() };
            assert_eq!(HubName::parse(text).unwrap(), expected, "{text}");
        }
        for text in ["a", "a/b/c", "./a", "a/b@", "a/b@../x", "https://example.org/a/b"] {
            assert!(HubName::parse(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn no_name_leads_out_of_the_cache(text in "(hf.co/)?(a/b|..)(@|/tree/)?[a./@é?]{0,8}") {
            if let Ok(HubName { id, revision }) = HubName::parse(&text) {
                for path in [id, revision] {
                    let mut parts = Path::new(&path).components();
                    prop_assert!(parts.all(|part| matches!(part, Component::Normal(_))));
                }
            }
        }
    }
}
