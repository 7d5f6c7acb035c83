//! Which texts share a pass of an embedder or a reranker.

use mlxcel_core::KernelChoice;
use mlxcel_core::backend::Device;

/// A GPU needs many rows for each launch to be busy. The CPU kernels are fastest with few enough rows
/// to stay in the processor's caches.
pub(crate) fn default_pass_tokens(kernels: KernelChoice) -> usize {
    if Device::CURRENT.is_metal() || kernels.threads().is_none() { 2048 } else { 256 }
}

/// The size of a pass. Each text counts as the longest, since attention may pad the others to it.
#[derive(Clone, Copy, Default)]
pub(super) struct Extent {
    pub texts: usize,
    pub longest: usize,
}

impl Extent {
    pub fn of(lengths: impl IntoIterator<Item = usize>) -> Self {
        let single = |longest| Self { texts: 1, longest };
        lengths.into_iter().map(single).fold(Self::default(), Self::join)
    }

    pub fn join(self, other: Self) -> Self {
        Self { texts: self.texts + other.texts, longest: self.longest.max(other.longest) }
    }

    pub fn tokens(self) -> usize {
        self.texts * self.longest
    }
}

/// The indices of the texts of each pass. Texts of similar length go together, and one that is longer
/// than `pass_tokens` goes alone.
pub(crate) fn plan_passes(lengths: &[usize], pass_tokens: usize) -> Vec<Vec<usize>> {
    let mut order = Vec::from_iter(0..lengths.len());
    order.sort_by_key(|&text| std::cmp::Reverse(lengths[text]));
    let mut passes: Vec<Vec<usize>> = Vec::new();
    for text in order {
        match passes.last_mut() {
            Some(pass) if (pass.len() + 1) * lengths[pass[0]] <= pass_tokens => pass.push(text),
            _ => passes.push(vec![text]),
        }
    }
    passes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn like_lengths_share_a_pass_within_its_size() {
        let passes = plan_passes(&[3, 50, 10, 3, 9, 2, 10, 3], 20);
        assert_eq!(passes, [vec![1], vec![2, 6], vec![4, 0], vec![3, 7, 5]]);
    }
}
