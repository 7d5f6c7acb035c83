//! Ends a suggestion where an editor no longer wants it.

use std::time::{Duration, Instant};

/// Follows the lines of one answer. The first line goes on from the cursor, and is always whole.
#[derive(Clone, Default)]
pub(super) struct LineLimits {
    /// A later line with less indentation ends the answer, since it has left the block.
    least_indentation: usize,
    /// After this long, the answer ends with its line.
    time_limit: Option<Duration>,
    started: Option<Instant>,
    /// The spaces and tabs so far on a later line that has nothing else yet.
    indentation: Option<usize>,
}

impl LineLimits {
    pub fn new(least_indentation: usize, time_limit: Option<Duration>) -> Self {
        Self { least_indentation, time_limit, ..Self::default() }
    }

    /// Takes the answer's next `text`. If the answer ends within it, gives how many bytes to keep.
    pub fn end_in(&mut self, text: &str) -> Option<usize> {
        let elapsed = self.started.get_or_insert_with(Instant::now).elapsed();
        let is_late = self.time_limit.is_some_and(|limit| elapsed > limit);
        for (place, byte) in text.bytes().enumerate() {
            self.indentation = match (byte, self.indentation) {
                (b' ' | b'\t', indentation) => indentation.map(|count| count + 1),
                (_, Some(count)) if count < self.least_indentation => return Some(place),
                (b'\n', _) if is_late => return Some(place + 1),
                (b'\n', _) => Some(0),
                _ => None,
            };
        }
        None
    }
}
