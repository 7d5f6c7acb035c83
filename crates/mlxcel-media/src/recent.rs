//! A cache of what was recently computed from some content.

use std::collections::VecDeque;

/// Values by the digest of their input. The least recently used go first.
pub struct Recent<T> {
    /// Each value with its digest and its size, the least recently used first.
    entries: VecDeque<([u8; 32], T, usize)>,
    max_bytes: usize,
}

impl<T: Clone> Recent<T> {
    /// An empty cache, which keeps `max_bytes` beside its newest value.
    pub fn new(max_bytes: usize) -> Self {
        Self { entries: VecDeque::new(), max_bytes }
    }

    /// The value for `digest`, which then counts as the newest.
    pub fn get(&mut self, digest: &[u8; 32]) -> Option<T> {
        let place = self.entries.iter().position(|(known, ..)| known == digest)?;
        let entry = self.entries.remove(place)?;
        Some(self.entries.push_back_mut(entry).1.clone())
    }

    /// Adds a value that takes so many `bytes`.
    pub fn insert(&mut self, digest: [u8; 32], value: T, bytes: usize) {
        while self.entries.iter().map(|(.., bytes)| bytes).sum::<usize>() > self.max_bytes {
            self.entries.pop_front();
        }
        self.entries.push_back((digest, value, bytes));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_goes_first() {
        let mut recent = Recent::new(20);
        (1..=3).for_each(|key| recent.insert([key; 32], key, 10));
        assert_eq!(recent.get(&[1; 32]), Some(1));
        recent.insert([4; 32], 4, 10);
        assert_eq!(
            [1, 2, 3, 4].map(|key| recent.get(&[key; 32])),
            [Some(1), None, Some(3), Some(4)]
        );
    }
}
