//! Which weights a model gives up, and how much memory that saves.

/// The weights of a model that could stay on the disk.
#[derive(Clone, Debug, Default)]
pub struct Streamable {
    pub(crate) tower_bytes: u64,
    /// The bytes of each table that is only read by row.
    pub(crate) tables: Vec<u64>,
    pub(crate) mixtures: Vec<Mixture>,
}

/// One layer's routed experts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mixture {
    pub experts: u64,
    /// The experts of one token.
    pub active: u64,
    /// The temporary arrays of one token.
    pub row_bytes: u64,
    /// The bytes of all the experts.
    pub bytes: u64,
}

/// The weights of a model that do stay on the disk. By default none do.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Streaming {
    pub(crate) tower: bool,
    /// The tables of at least so many bytes.
    tables_from: Option<u64>,
    /// Each layer holds this many of so many experts.
    experts_held: Option<[u64; 2]>,
}

impl Streaming {
    /// Whether a tower is read as images need it.
    pub fn has_tower(&self) -> bool {
        self.tower
    }

    /// Whether any table is read by row.
    pub fn has_tables(&self) -> bool {
        self.tables_from.is_some()
    }

    /// How many of how many experts a layer holds, if not all.
    pub fn experts_held(&self) -> Option<[u64; 2]> {
        self.experts_held
    }

    pub(crate) fn has_table_of(&self, bytes: u64) -> bool {
        self.tables_from.is_some_and(|least| bytes >= least)
    }

    /// The experts that a layer holds, which are at least those of one token.
    pub(crate) fn slots(&self, mixture: Mixture) -> u64 {
        let [held, of] = self.experts_held.unwrap_or([1, 1]);
        (mixture.experts * held / of).max(mixture.active)
    }
}

impl Streamable {
    /// Whether any layer is a mixture of experts.
    pub fn has_experts(&self) -> bool {
        !self.mixtures.is_empty()
    }

    /// Each way to run the model, from the one that holds everything to the one that holds least. The
    /// tower goes first, then the tables from the largest on, and then one expert of each layer at a time.
    pub fn choices(&self) -> Vec<Streaming> {
        let mut last = Streaming::default();
        let mut choices = vec![last];
        if self.tower_bytes > 0 {
            last.tower = true;
            choices.push(last);
        }
        let mut tables = self.tables.clone();
        tables.sort_unstable();
        for bytes in tables.into_iter().rev() {
            last.tables_from = Some(bytes);
            choices.push(last);
        }
        if let Some(widest) = self.mixtures.iter().max_by_key(|mixture| mixture.experts) {
            let held = (widest.active..widest.experts).rev();
            choices.extend(
                held.map(|held| Streaming { experts_held: Some([held, widest.experts]), ..last }),
            );
        }
        choices
    }

    /// The bytes that `streaming` keeps out of memory.
    pub fn saved_by(&self, streaming: &Streaming) -> u64 {
        let tower = streaming.tower.then_some(self.tower_bytes);
        let tables = self.tables.iter().copied().filter(|&bytes| streaming.has_table_of(bytes));
        let experts = (self.mixtures.iter())
            .map(|&layer| layer.bytes / layer.experts * (layer.experts - streaming.slots(layer)));
        tower.into_iter().chain(tables).chain(experts).fold(0, u64::saturating_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tower_goes_first_then_the_larger_table_and_then_experts_down_to_a_tokens() {
        let mixtures = vec![Mixture { experts: 4, active: 2, row_bytes: 0, bytes: 40 }; 3];
        let model = Streamable { tower_bytes: 1000, tables: vec![200, 500], mixtures };
        let saved = model.choices().into_iter().map(|choice| model.saved_by(&choice));
        assert_eq!(Vec::from_iter(saved), [0, 1000, 1500, 1700, 1730, 1760]);
        assert_eq!(Streamable::default().choices(), [Streaming::default()]);
    }
}
