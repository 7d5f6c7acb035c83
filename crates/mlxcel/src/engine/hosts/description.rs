//! What must be the same on every host.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use mlxcel_core::distributed::Group;
use mlxcel_core::{Error, Result, weight_files};
use serde::{Deserialize, Serialize};

use super::Hosts;
use crate::engine::network::{Checkpoint, Settings};

/// Raised whenever what hosts send each other changes.
const PROTOCOL_VERSION: u32 = 2;
/// A file is known by so many blocks, evenly spread: to read it all would be to read every layer.
const SAMPLES: u64 = 1024;
const SAMPLE_BYTES: u64 = 4096;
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
        for name in weight_files(&checkpoint.folder)? {
            let path = checkpoint.folder.join(&name);
            let digest = sample(&path).map_err(|error| Error::reading(&path, error))?;
            subjects.push((format!("the checkpoint's weights in {name}"), digest));
        }
        Ok(Self(subjects))
    }

    /// The first subject on which the two differ, with the value of each.
    pub fn difference<'a>(&'a self, other: &'a Self) -> Option<[&'a str; 3]> {
        let subjects = self.0.iter().chain(&other.0).map(|(subject, _)| subject.as_str());
        let mut rows = subjects.map(|subject| [subject, self.value(subject), other.value(subject)]);
        rows.find(|[_, own, others]| own != others)
    }

    fn value(&self, subject: &str) -> &str {
        self.0.iter().find(|(own, _)| own == subject).map_or("none", |(_, value)| value)
    }
}

fn sample(path: &Path) -> io::Result<String> {
    let file = File::open(path)?;
    let len = file.metadata()?.len();
    let mut hasher = blake3::Hasher::new();
    for start in (0..len).step_by(len.div_ceil(SAMPLES).max(SAMPLE_BYTES) as usize) {
        let mut block = vec![0; SAMPLE_BYTES.min(len - start) as usize];
        file.read_exact_at(&mut block, start)?;
        hasher.update(&block);
    }
    Ok(format!("{len} bytes with {}", short(hasher.finalize())))
}

fn short(digest: blake3::Hash) -> String {
    format!("the digest {}", &digest.to_hex()[..16])
}
