//! Which host gets which layers.

use std::ops::Range;

use crate::layout::LayerSize;
use crate::{Layout, PipelineStage, StateSize};

/// A model's memory, by the places where it can be cut.
pub struct Splitter<'a> {
    layers: &'a [LayerSize],
    /// The weights outside the layers, which the first host holds.
    end_bytes: u64,
    /// The index of each layer that can start a host, and then the number of layers. Each comes with
    /// the memory of the layers before it.
    cuts: Vec<(usize, u64)>,
}

impl<'a> Splitter<'a> {
    /// Counts a cache of `tokens` with each layer. `None` for a model that cannot be split.
    pub fn new(layout: &'a Layout, weight_bytes: u64, tokens: usize) -> Option<Self> {
        let layers = layout.layers();
        if layers.is_empty() || layout.diffusion().is_some() || layout.prediction().is_some() {
            return None;
        }
        let mut cuts = vec![(0, 0)];
        let mut bytes: u64 = 0;
        for (index, layer) in layers.iter().enumerate() {
            let caches = layer.states.iter().map(|state| state.bytes(tokens, |_| 0));
            bytes = caches.chain([layer.weight_bytes]).fold(bytes, u64::saturating_add);
            // Layers that share keys and values stay together.
            cuts.retain(|&(cut, _)| layer.source.is_none_or(|source| cut <= source));
            cuts.push((index + 1, bytes));
        }
        let end_bytes = weight_bytes.saturating_sub(weights_of(layers));
        Some(Self { layers, end_bytes, cuts })
    }

    /// The layers of hosts with so much `memory`, in proportion to what each has free for them.
    /// No host gets more than it can hold, where any split allows that.
    pub fn split(&self, memory: &[u64]) -> Vec<Range<usize>> {
        // For each cut, the best way for the hosts so far to hold the layers before it.
        let mut best = vec![Assignment::default()];
        for (rank, &bytes) in memory.iter().enumerate() {
            let free = self.free_bytes(rank, bytes);
            let best_up_to = |&(end, bytes): &(usize, u64)| {
                let starts = best.iter().zip(&self.cuts).filter(|(_, (start, _))| *start <= end);
                let costs = starts.map(|(earlier, &(start, before))| {
                    (earlier.cost.adding(bytes - before, free), earlier, start)
                });
                let (cost, earlier, start) = costs
                    .min_by(|a, b| a.0.partial_cmp(&b.0).expect("costs are finite"))
                    .expect("any host can start at the first layer");
                let mut layers = earlier.layers.clone();
                layers.push(start..end);
                Assignment { cost, layers }
            };
            best = self.cuts.iter().map(best_up_to).collect();
        }
        best.pop().unwrap_or_default().layers
    }

    /// How many hosts with `memory` each would hold the model. `None` if no number would.
    pub fn hosts_needed(&self, memory: u64) -> Option<usize> {
        let mut free = memory.checked_sub(self.end_bytes)?;
        let mut hosts = 1;
        for bytes in self.cuts.windows(2).map(|pair| pair[1].1 - pair[0].1) {
            if bytes > free {
                hosts += 1;
                free = memory;
            }
            free = free.checked_sub(bytes)?;
        }
        Some(hosts)
    }

    /// The weights that `stage` loads.
    pub fn weight_bytes(&self, stage: &PipelineStage) -> u64 {
        let bytes = weights_of(&self.layers[stage.layers.clone()]);
        if stage.is_first() { bytes.saturating_add(self.end_bytes) } else { bytes }
    }

    /// The largest share that `stage` can have of the model's caches, whatever their lengths.
    pub fn cache_share(&self, stage: &PipelineStage) -> f64 {
        let layers = &self.layers[stage.layers.clone()];
        let share =
            |kind: &StateSize| bytes_of_kind(layers, kind) / bytes_of_kind(self.layers, kind);
        layers.iter().flat_map(|layer| &layer.states).map(share).fold(0.0, f64::max)
    }

    fn free_bytes(&self, rank: usize, memory: u64) -> u64 {
        if rank == 0 { memory.saturating_sub(self.end_bytes) } else { memory }
    }
}

#[derive(Default)]
struct Assignment {
    cost: Cost,
    layers: Vec<Range<usize>>,
}

/// Fields are compared in order.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
struct Cost {
    /// The bytes that do not fit.
    excess: u64,
    /// The sum of `bytes² / free`, which is least where the two are in proportion.
    imbalance: f64,
}

impl Cost {
    fn adding(self, bytes: u64, free: u64) -> Self {
        Self {
            excess: self.excess.saturating_add(bytes.saturating_sub(free)),
            imbalance: self.imbalance + (bytes as f64).powi(2) / free.max(1) as f64,
        }
    }
}

fn weights_of(layers: &[LayerSize]) -> u64 {
    layers.iter().map(|layer| layer.weight_bytes).fold(0, u64::saturating_add)
}

fn bytes_of_kind(layers: &[LayerSize], kind: &StateSize) -> f64 {
    let states = layers.iter().flat_map(|layer| &layer.states);
    states.filter(|state| state.is_same_kind(kind)).map(|state| state.bytes(1, |_| 0) as f64).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Layers of 90 bytes, and 10 for a token of cache. Each of `shared` reads an earlier layer.
    fn layout(count: usize, shared: &[(usize, usize)]) -> Layout {
        let state = StateSize { bytes_per_token: 10, ..StateSize::default() };
        let layer = LayerSize { weight_bytes: 90, states: vec![state], source: None };
        let mut layers = vec![layer; count];
        for &(reader, source) in shared {
            layers[reader].source = Some(source);
        }
        Layout::new(1, 1).with_layers(layers)
    }

    fn counts(layout: &Layout, end_bytes: u64, memory: &[u64]) -> Vec<usize> {
        let splitter = Splitter::new(layout, weights_of(layout.layers()) + end_bytes, 1).unwrap();
        splitter.split(memory).iter().map(Range::len).collect()
    }

    #[test]
    fn layers_go_in_proportion_to_the_memory_that_is_free_for_them() {
        let twelve = layout(12, &[]);
        assert_eq!(counts(&twelve, 0, &[9000, 9000]), [6, 6]);
        assert_eq!(counts(&twelve, 0, &[3000, 9000, 6000]), [2, 6, 4]);
        assert_eq!(counts(&twelve, 400, &[800, 800]), [4, 8]);
        assert_eq!(counts(&twelve, 400, &[400, 1200]), [0, 12]);
        // In proportion, the small host would get most of a layer.
        assert_eq!(counts(&twelve, 0, &[99, 1200]), [0, 12]);
    }

    #[test]
    fn layers_that_share_keys_stay_together() {
        let shared = layout(12, &[(9, 4), (11, 3)]);
        assert_eq!(counts(&shared, 0, &[9000, 9000]), [3, 9]);
        let splitter = Splitter::new(&shared, 12 * 90, 1).unwrap();
        let needed = [899, 900, 1199, 1200].map(|memory| splitter.hosts_needed(memory));
        assert_eq!(needed, [None, Some(2), Some(2), Some(1)]);
    }

    #[test]
    fn as_many_hosts_as_are_needed_hold_the_model_and_fewer_do_not() {
        let twelve = layout(12, &[]);
        let splitter = Splitter::new(&twelve, 12 * 90 + 250, 1).unwrap();
        for memory in (250..1500).step_by(37) {
            let fits = |hosts: usize| {
                let counts = counts(&twelve, 250, &vec![memory; hosts]);
                let holds = |&count: &usize| count as u64 * 100 <= memory;
                counts[0] as u64 * 100 + 250 <= memory && counts.iter().all(holds)
            };
            let needed = splitter.hosts_needed(memory).unwrap();
            assert!(fits(needed) && (needed == 1 || !fits(needed - 1)), "{memory}");
        }
        assert_eq!(splitter.hosts_needed(249), None);
    }

    #[test]
    fn a_host_s_share_of_the_cache_is_that_of_the_kind_it_has_most_of() {
        let mut layers = layout(4, &[]).layers().to_vec();
        layers[0].states = vec![StateSize { fixed_bytes: 1, ..StateSize::default() }];
        let layout = Layout::new(1, 1).with_layers(layers);
        let splitter = Splitter::new(&layout, 0, 1).unwrap();
        let share = |layers| splitter.cache_share(&PipelineStage { rank: 1, hosts: 2, layers });
        assert_eq!([share(0..2), share(2..4), share(2..2)], [1.0, 2.0 / 3.0, 0.0]);
    }
}
