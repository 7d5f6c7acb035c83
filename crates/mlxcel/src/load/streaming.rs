//! Chooses which weights stay on the disk, for a model that is larger than its memory.

use mlxcel_core::{Streamable, Streaming};

use crate::memory::Memory;

/// The sizes that decide whether a model fits.
#[derive(Clone, Copy)]
pub(crate) struct Footprint<'a> {
    /// All of the weights, with those of any draft model.
    pub weight_bytes: u64,
    /// Those of them that could stay on the disk, if any may.
    pub streamable: Option<&'a Streamable>,
    /// What the shortest useful input takes beside the weights. A model without that much is refused.
    pub short_bytes: u64,
    /// What a working context takes beside the weights.
    pub working_bytes: u64,
}

impl Footprint<'_> {
    /// The least memory limit under which the model runs.
    pub fn least_bytes(&self) -> u64 {
        self.bytes(&self.choices().pop().unwrap_or_default(), self.short_bytes)
    }

    /// The weights that are in memory with `streaming`.
    pub fn resident_bytes(&self, streaming: &Streaming) -> u64 {
        let saved = self.streamable.map_or(0, |weights| weights.saved_by(streaming));
        self.weight_bytes.saturating_sub(saved)
    }

    /// Gives up nothing if the weights fit `limit`, and otherwise no more than leaves a working context.
    /// `None` if the model cannot run there.
    pub fn fit_limit(&self, limit: u64) -> Option<Streaming> {
        if self.weight_bytes.saturating_add(self.short_bytes) <= limit {
            return Some(Streaming::default());
        }
        let choice = self.first_within(self.choices(), self.working_bytes, limit);
        (self.least_bytes() <= limit).then_some(choice)
    }

    /// Like [`Self::fit_limit`] where no limit is set. At least a quarter of the experts stay in memory.
    pub fn fit_machine(&self, memory: Memory) -> Option<Streaming> {
        let fits =
            |choice: &Streaming| self.bytes(choice, self.working_bytes) <= memory.usable_bytes;
        if fits(&Streaming::default()) {
            return Some(Streaming::default());
        }
        let mut choices = self.choices();
        choices.retain(|choice| choice.experts_held().is_none_or(|[held, of]| 4 * held >= of));
        // The system and the page cache need some memory, and caches get three quarters of what is left.
        let room = memory.usable_bytes.min(memory.total_bytes / 8 * 7);
        let choice = self.first_within(choices, self.working_bytes.saturating_mul(4) / 3, room);
        // Beyond Metal's working set a model is merely slow, but one that also waits for experts is of no use.
        let whole = Streaming::default();
        let runs_slowly =
            |choice: &Streaming| self.bytes(choice, self.short_bytes) <= memory.total_bytes;
        let runs = fits(&choice)
            || runs_slowly(if choice.experts_held().is_some() { &whole } else { &choice });
        runs.then_some(choice)
    }

    fn choices(&self) -> Vec<Streaming> {
        self.streamable.map(Streamable::choices).unwrap_or_default()
    }

    /// The first of `choices` that leaves `spare` bytes of `room`, or else the last.
    fn first_within(&self, choices: Vec<Streaming>, spare: u64, room: u64) -> Streaming {
        let first = choices.partition_point(|choice| self.bytes(choice, spare) > room);
        choices.get(first).or(choices.last()).copied().unwrap_or_default()
    }

    fn bytes(&self, streaming: &Streaming, beside: u64) -> u64 {
        self.resident_bytes(streaming).saturating_add(beside)
    }
}

/// The line that tells a user what is read from the disk. `None` if nothing is.
pub(super) fn notice(streaming: &Streaming, towers: &str) -> Option<String> {
    let experts = streaming
        .experts_held()
        .map(|[held, of]| format!("experts (holding {held} of {of} a layer)"));
    let parts = [
        streaming.has_tower().then(|| towers.into()),
        streaming.has_tables().then(|| "embeddings".into()),
        experts,
    ];
    let parts = Vec::from_iter(parts.into_iter().flatten()).join(", ");
    (!parts.is_empty()).then(|| format!("the model is larger than its memory, so these are read from the disk as needed: {parts}"))
}
