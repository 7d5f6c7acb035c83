//! The file of `--output`, which one run at a time appends to.
//!
//! A record counts once its line break is written, so a kill can leave only the last one unfinished.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

/// How every record starts.
const OPENING: &[u8] = br#"{"line":"#;

pub struct OutputFile {
    path: PathBuf,
    file: File,
    /// The length of the whole records, while an unfinished one follows them.
    cut_at: Option<u64>,
}

/// What `--resume` needs of an earlier record.
#[derive(Deserialize)]
pub struct EarlierRecord {
    pub line: usize,
    pub id: Option<Box<RawValue>>,
    /// `None` in the record of a request that got no answer.
    pub sample: Option<usize>,
    error: Option<IgnoredAny>,
    pub incomplete: Option<IgnoredAny>,
    /// `None` in a record that an earlier release printed to stdout.
    pub fingerprint: Option<String>,
}

/// Earlier records, by the line number of their request.
pub type Records = BTreeMap<usize, Vec<EarlierRecord>>;

impl OutputFile {
    /// Opens and locks the file, and returns the records in it. Its content is not changed.
    pub fn open(path: &Path, resumes: bool) -> Result<(Self, Records)> {
        let name = path.display();
        let file = File::options().read(true).append(true).create(true).open(path);
        let file = file.with_context(|| format!("cannot write to {name}"))?;
        ensure!(
            file.metadata()?.is_file(),
            "{name} is not a plain file; leave out --output for stdout"
        );
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!("another run is writing to {name}"),
            Err(TryLockError::Error(error)) => {
                tracing::warn!(
                    "cannot lock {name}, so see that no other run writes to it: {error}"
                );
            }
        }
        ensure!(
            resumes || file.metadata()?.len() == 0,
            "{name} is not empty; pass --resume to go on with it, or name another file"
        );
        let mut output = Self { path: path.into(), file, cut_at: None };
        let records = output.read().with_context(|| format!("cannot resume {name}"))?;
        Ok((output, records))
    }

    fn read(&mut self) -> Result<Records> {
        let mut records = Records::new();
        let mut reader = BufReader::new(&self.file);
        let mut bytes = Vec::new();
        let mut length = 0;
        for number in 1_usize.. {
            bytes.clear();
            reader.read_until(b'\n', &mut bytes)?;
            let foreign = || format!("its line {number} is not a record of a batch");
            if !bytes.ends_with(b"\n") {
                ensure!(could_start_record(&bytes), foreign());
                self.cut_at = (!bytes.is_empty()).then_some(length);
                break;
            }
            length += bytes.len() as u64;
            if !bytes.trim_ascii().is_empty() {
                let record = serde_json::from_slice::<EarlierRecord>(&bytes).ok();
                let record =
                    record.filter(|record| record.sample.is_some() != record.error.is_some());
                let record = record.with_context(foreign)?;
                records.entry(record.line).or_default().push(record);
            }
        }
        Ok(records)
    }

    /// Call this once the records are known to be those of this batch, and before any is added.
    pub fn drop_unfinished_record(&mut self) -> Result<()> {
        let cut = self.cut_at.take().map_or(Ok(()), |length| self.file.set_len(length));
        cut.with_context(|| self.failure())
    }

    pub fn append(&mut self, mut record: String) -> Result<()> {
        record.push('\n');
        self.file.write_all(record.as_bytes()).with_context(|| self.failure())
    }

    /// Syncs the file, since some file systems report a full disk only then.
    pub fn close(self) -> Result<()> {
        self.file.sync_data().with_context(|| self.failure())
    }

    fn failure(&self) -> String {
        format!("cannot write to {}", self.path.display())
    }
}

/// After a power cut, a file may have zeros where its last bytes should be.
fn could_start_record(bytes: &[u8]) -> bool {
    bytes
        .iter()
        .zip(OPENING)
        .take_while(|(byte, _)| **byte != 0)
        .all(|(byte, expected)| byte == expected)
}
