//! What must be the same on every host.

use serde::{Deserialize, Serialize};

use super::Hosts;

/// Subjects and their values. The first that differs is the one that an error names.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Description(pub Vec<(String, String)>);

impl Description {
    /// The error message, if the previous host's description differs from this host's.
    pub fn mismatch(&self, previous: &Self, hosts: &Hosts) -> Option<String> {
        let [subject, theirs, ours] = previous.difference(self)?;
        let [previous, this] = [hosts.previous(), hosts.rank].map(|rank| hosts.describe(rank));
        Some(format!(
            "the hosts differ in {subject}: {previous} has {theirs}, and {this} has {ours}"
        ))
    }

    /// The first subject on which the two differ, with the value of each.
    fn difference<'a>(&'a self, other: &'a Self) -> Option<[&'a str; 3]> {
        let subjects = self.0.iter().chain(&other.0).map(|(subject, _)| subject.as_str());
        let mut rows = subjects.map(|subject| [subject, self.value(subject), other.value(subject)]);
        rows.find(|[_, one, other]| one != other)
    }

    fn value(&self, subject: &str) -> &str {
        self.0.iter().find(|(name, _)| name == subject).map_or("none", |(_, value)| value)
    }
}
