//! The download of one file, into a partial file from which a later attempt can resume.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use mlxcel_base::{Error, Result};

use crate::client::{Client, Metadata, network_failure};
use crate::name::is_hex;
use crate::retry::{Failure, Retries};

const BUFFER_BYTES: usize = 256 << 10;

pub(crate) struct Transfer<'a> {
    pub client: &'a Client,
    pub file: &'a str,
    pub metadata: &'a Metadata,
    pub partial: &'a Path,
    /// Called with the number of bytes that are on disk.
    pub report: &'a dyn Fn(u64),
}

impl Transfer<'_> {
    /// Resumes from what the partial file holds. After success, that file has the size and hash
    /// that the Hub states.
    pub fn run(&self) -> Result<()> {
        let open = File::options().read(true).append(true).create(true).open(self.partial);
        let mut output = open.map_err(|error| self.unwritable(error))?;
        // Only a byte that never arrived before counts as progress. Otherwise a server could keep a
        // download going for ever.
        let mut furthest = 0;
        let mut revision = &self.metadata.revision;
        let subject = self.client.describe(self.file);
        Retries::new(self.client.download_timeout).run(&subject, |retries| {
            let outcome = (self.receive(revision, &mut output, retries, &mut furthest))
                .and_then(|size| self.verify(&mut output, size));
            if let Err(Failure::Corrupt(_)) = outcome {
                // A branch may have moved on since the file was described.
                revision = &self.metadata.commit;
                output.set_len(0).map_err(|error| self.unwritable(error))?;
            }
            outcome
        })?;
        output.sync_all().map_err(|error| self.unwritable(error))
    }

    /// Returns the size that the partial file has reached.
    fn receive(
        &self,
        revision: &str,
        output: &mut File,
        retries: &mut Retries,
        furthest: &mut u64,
    ) -> Result<u64, Failure> {
        let held = output.metadata().map_err(|error| self.unwritable(error))?.len();
        let expected = self.metadata.size.unwrap_or(u64::MAX);
        if held >= expected {
            return Ok(held);
        }
        let (mut size, body) = self.client.get(revision, self.file, held, retries.timeout())?;
        output.set_len(size).map_err(|error| self.unwritable(error))?;
        let mut body = body.into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        while size <= expected {
            (self.report)(size.min(expected - 1));
            let count = body.read(&mut buffer).map_err(|error| network_failure(error.into()))?;
            if count == 0 {
                break;
            }
            output.write_all(&buffer[..count]).map_err(|error| self.unwritable(error))?;
            size += count as u64;
            if size > *furthest {
                *furthest = size;
                retries.note_progress();
            }
        }
        Ok(size)
    }

    fn verify(&self, output: &mut File, size: u64) -> Result<(), Failure> {
        match self.metadata.size {
            // A connection that closes early looks like success if the reply stated no length.
            Some(expected) if size < expected => {
                return Err(Failure::Network(format!("{size} of its {expected} bytes arrived")));
            }
            Some(expected) if size > expected => {
                return Err(Failure::Corrupt(format!("more than its {expected} bytes arrived")));
            }
            _ => {}
        }
        let etag = &self.metadata.etag;
        match hash_like(etag, output, size).map_err(|error| Error::reading(self.partial, error))? {
            Some(hash) if hash != *etag => Err(Failure::Corrupt(
                "what arrived does not have the hash that the Hub states".into(),
            )),
            _ => Ok(()),
        }
    }

    fn unwritable(&self, error: io::Error) -> Error {
        Error::writing(self.partial, error)
    }
}

/// Hashes `file` in the way that `etag` was made: SHA-256 for a large file, and Git's blob id for a
/// small one. `None` if the tag is neither, as a mirror's may be.
fn hash_like(etag: &str, file: &mut File, size: u64) -> io::Result<Option<String>> {
    let mut context = if is_hex(etag, 64) {
        Context::new(&SHA256)
    } else if is_hex(etag, 40) {
        let mut context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
        context.update(format!("blob {size}\0").as_bytes());
        context
    } else {
        return Ok(None);
    };
    file.rewind()?;
    let mut buffer = vec![0; BUFFER_BYTES];
    while let count @ 1.. = file.read(&mut buffer)? {
        context.update(&buffer[..count]);
    }
    Ok(Some(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()))
}
