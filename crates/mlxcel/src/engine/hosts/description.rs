//! What must be the same on every host.

use mlxcel_base::shards::weight_files;
use mlxcel_core::Result;
use mlxcel_core::distributed::Group;
use serde::{Deserialize, Serialize};

use super::Hosts;
use crate::engine::file_digest::file_digest;
use crate::engine::network::{Checkpoint, Settings};
use crate::engine::revision::revision;

/// Raised whenever what hosts send each other changes.
const PROTOCOL_VERSION: u32 = 2;
/// A longer value goes by its digest.
const MAX_VALUE_BYTES: usize = 200;

/// Subjects and their values, the most telling first.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Description(Vec<(String, String)>);

impl Description {
    pub fn new(hosts: &Hosts, checkpoint: &Checkpoint, settings: &Settings) -> Result<Self> {
        let number = |value: Option<usize>| value.map_or("none".into(), |value| value.to_string());
        // Our own kernels work alike on every processor.
        let kernels = settings.kernels.threads().map_or("MLX's", |_| "mlxcel's own");
        let own = [
            ("mlxcel's version", env!("CARGO_PKG_VERSION").into()),
            ("the version of mlxcel's protocol", PROTOCOL_VERSION.to_string()),
            ("--hosts", hosts.names.join(",")),
            ("MLX's back end", Group::backend()?.to_string_lossy().into()),
            ("their kernels", kernels.into()),
            ("--dtype", format!("{:?}", settings.precision).to_lowercase()),
            ("--kv-bits", number(settings.kv_bits.map(|bits| bits as usize))),
            ("--context-length", number(settings.context_length)),
        ];
        let mut subjects = Vec::from_iter(own.map(|(subject, value)| (subject.into(), value)));
        for (key, value) in checkpoint.config.fields() {
            let mut value = value.clone();
            value.sort_all_objects();
            let mut text = value.to_string();
            if text.len() > MAX_VALUE_BYTES {
                text = short(blake3::hash(text.as_bytes()));
            }
            subjects.push((format!("`{key}` in the checkpoint's config.json"), text));
        }
        subjects
            .push(("the revision of the family's arithmetic".into(), revision(&checkpoint.config)));
        Ok(Self(subjects))
    }

    /// Reads all of the weights, which may take longer than hosts wait to meet.
    pub fn of_weights(checkpoint: &Checkpoint) -> Result<Self> {
        let describe = |name: String| {
            let digest = file_digest(&checkpoint.folder.join(&name))?;
            Ok((format!("the checkpoint's weights in {name}"), short(digest.into())))
        };
        weight_files(&checkpoint.folder)?.into_iter().map(describe).collect::<Result<_>>().map(Self)
    }

    /// What is wrong, if the host before this one has described itself otherwise.
    pub fn complaint(&self, previous: &Self, hosts: &Hosts) -> Option<String> {
        let [subject, theirs, own] = previous.difference(self)?;
        let [previous, this] = [hosts.previous(), hosts.rank].map(|rank| hosts.describe(rank));
        Some(format!(
            "the hosts differ in {subject}: {previous} has {theirs}, and {this} has {own}"
        ))
    }

    /// The first subject on which the two differ, with the value of each.
    fn difference<'a>(&'a self, other: &'a Self) -> Option<[&'a str; 3]> {
        let subjects = self.0.iter().chain(&other.0).map(|(subject, _)| subject.as_str());
        let mut rows = subjects.map(|subject| [subject, self.value(subject), other.value(subject)]);
        rows.find(|[_, own, others]| own != others)
    }

    fn value(&self, subject: &str) -> &str {
        self.0.iter().find(|(own, _)| own == subject).map_or("none", |(_, value)| value)
    }
}

fn short(digest: blake3::Hash) -> String {
    format!("the digest {}", &digest.to_hex()[..16])
}
