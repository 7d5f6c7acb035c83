//! Which modules of a checkpoint a product's outputs came from, however they were joined or sorted.

use super::names::canonical;

/// The default is of a product that no adapter can change.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    pub(super) kind: Kind,
    pub(super) inputs: usize,
    /// In the order of the outputs.
    pub(super) pieces: Vec<Piece>,
    /// For a head, the embedding whose table it shares.
    pub(super) tied_to: Option<String>,
}

#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub(crate) enum Kind {
    #[default]
    Linear,
    Embedding,
    /// `alternate` says whether the rows of gate and up do, where one tensor holds both.
    Experts {
        count: usize,
        alternate: bool,
    },
    /// The keys' rows of a latent's expansion, by head and transposed.
    LatentKeys {
        heads: i32,
    },
    /// The values' rows, by head.
    LatentValues {
        heads: i32,
    },
}

/// Rows `start..start + len` of each of the `groups` equal parts of a module.
#[derive(Clone)]
pub(super) struct Piece {
    pub module: String,
    /// All that the module has.
    pub outputs: usize,
    pub groups: usize,
    pub start: usize,
    pub len: usize,
}

impl Piece {
    pub fn size(&self) -> usize {
        self.groups * self.len
    }

    /// Its share of `values`, which has one for each output of the module.
    pub fn pick(&self, values: &[f32], out: &mut [f32]) {
        let groups = values.chunks_exact(self.outputs / self.groups);
        for (out, group) in out.chunks_exact_mut(self.len).zip(groups) {
            out.copy_from_slice(&group[self.start..self.start + self.len]);
        }
    }
}

impl Origin {
    /// All of one module.
    pub fn new(module: &str, kind: Kind, inputs: i32, outputs: i32) -> Self {
        let outputs = outputs as usize;
        let piece = Piece { module: canonical(module), outputs, groups: 1, start: 0, len: outputs };
        Self { kind, inputs: inputs as usize, pieces: vec![piece], tied_to: None }
    }

    pub fn tied_to(self, embedding: &str) -> Self {
        Self { tied_to: Some(canonical(embedding)), ..self }
    }

    pub fn joined<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut parts = parts.into_iter();
        let mut whole = parts.next().cloned().unwrap_or_default();
        whole.pieces.extend(parts.flat_map(|part| part.pieces.clone()));
        whole
    }

    /// Of a whole module whose outputs are `groups` repeats of one run of each of these sizes.
    pub fn deinterleaved(&self, groups: i32, sizes: &[i32], part: usize) -> Self {
        let start = sizes[..part].iter().sum::<i32>() as usize;
        let (groups, len) = (groups as usize, sizes[part] as usize);
        let pieces = self.pieces.iter().map(|whole| Piece { groups, start, len, ..whole.clone() });
        Self { pieces: pieces.collect(), ..self.clone() }
    }

    pub fn outputs(&self) -> usize {
        self.pieces.iter().map(Piece::size).sum()
    }
}
