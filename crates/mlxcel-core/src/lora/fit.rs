//! Checks an adapter against a model, and lays it out to match the model's linear layers.
//!
//! No MLX array is made, so any thread may do this while the model decodes.

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::config::Library;
use super::file::AdapterFile;
use super::module::Factors;
use super::origin::{Origin, Piece, TargetKind};
use super::tensor::Tensor;
use crate::backend::Block;
use crate::{Digest, Result};

/// Describes the LoRA targets of one model. Unlike the model, it can be sent to other threads.
#[derive(Clone, Default)]
pub struct Origins(pub(super) Arc<[Origin]>);

/// An adapter that fits a model, and no longer needs its files.
pub struct FittedAdapter {
    /// Names the adapter by its content.
    pub digest: Digest,
    /// The most memory that the installed adapter will take.
    pub bytes: u64,
    /// The updates that are not yet installed, each with the index of its target.
    pub(super) updates: Vec<(usize, PendingUpdate)>,
}

/// What an adapter does to one LoRA target, in host memory. Installing makes an `Update` of it.
#[derive(Default)]
pub(super) struct PendingUpdate {
    /// The factors of all modules, one after another. `up` is zero outside the `blocks`.
    pub factors: Option<Factors>,
    pub blocks: Vec<Block>,
    /// A weight that replaces the base's.
    pub weight: Option<Tensor>,
    /// DoRA's magnitudes, each for a range of the outputs.
    pub magnitudes: Vec<(Range<usize>, Vec<f32>)>,
    /// Biases that replace the base's, each for a range of the outputs.
    pub biases: Vec<(Range<usize>, Vec<f32>)>,
    /// Biases that are added to the base's, each for a range of the outputs.
    pub added_biases: Vec<(Range<usize>, Vec<f32>)>,
}

impl Origins {
    /// Loads the adapter in `folder`, and checks that it fits these targets.
    pub fn fit(&self, folder: &Path) -> Result<FittedAdapter> {
        let file = AdapterFile::load(folder)?;
        let mut fitter = Fitter::new(&file);
        let mut updates = Vec::new();
        for (target, origin) in self.0.iter().enumerate() {
            updates.extend(fitter.fit(origin)?.map(|pending| (target, pending)));
        }
        fitter.refuse_unused()?;
        let bytes = updates.iter().map(|(_, pending)| pending.bytes() as u64).sum();
        Ok(FittedAdapter { digest: file.digest(), bytes, updates })
    }
}

impl FittedAdapter {
    pub(crate) fn changes_experts(&self, origins: &Origins) -> bool {
        self.updates
            .iter()
            .any(|(target, _)| matches!(origins.0[*target].kind, TargetKind::Experts { .. }))
    }
}

impl PendingUpdate {
    fn bytes(&self) -> usize {
        let factors = self.factors.iter().map(|factors| factors.down.len() + factors.up.len());
        let vectors = [&self.magnitudes, &self.biases, &self.added_biases].into_iter().flatten();
        let floats: usize = factors.chain(vectors.map(|(outputs, _)| 2 * outputs.len())).sum();
        floats * size_of::<f32>() + self.weight.as_ref().map_or(0, |weight| weight.bytes().len())
    }
}

/// Matches an adapter's tensors to targets, and tracks which tensors have been used.
pub(super) struct Fitter<'a> {
    pub file: &'a AdapterFile,
    used: HashSet<&'a str>,
}

impl<'a> Fitter<'a> {
    pub fn new(file: &'a AdapterFile) -> Self {
        Self { file, used: HashSet::new() }
    }

    /// Refuses an adapter with a tensor that no target has used. Untrained factors are allowed, as
    /// training on text leaves those in a vision tower, where they change nothing.
    pub fn refuse_unused(&self) -> Result<()> {
        for module in self.file.modules.values() {
            let unused = module.tensors().find(|tensor| !self.used.contains(tensor.name.as_str()));
            let Some(tensor) = unused.filter(|_| !module.is_untrained()) else { continue };
            let is_for_media = ["vision", "visual", "audio", "projector", "connector"]
                .iter()
                .any(|part| tensor.name.contains(part));
            let cause = match is_for_media {
                true => "towers and projectors cannot be adapted, so merge it with its own library",
                false => "was it trained on another?",
            };
            return Err(tensor.invalid(format!(
                "fits nothing that an adapter can change in this model; {cause}"
            )));
        }
        Ok(())
    }

    /// The update for one target, or `None` if the adapter leaves it alone.
    pub fn fit(&mut self, origin: &Origin) -> Result<Option<PendingUpdate>> {
        let used = self.used.len();
        let mut pending = PendingUpdate::default();
        let mut parts = Vec::new();
        let mut start = 0;
        for piece in &self.pieces_as_adapted(origin) {
            let outputs = start..start + piece.size();
            start = outputs.end;
            let found = if let TargetKind::Experts { count, alternate } = origin.kind {
                self.expert_factors(origin, piece, count, alternate)?
            } else {
                self.add_other_tensors(origin, piece, &outputs, &mut pending)?;
                self.plain_factors(origin, piece)?.map(|factors| (factors, piece.clone()))
            };
            parts.extend(found.map(|(factors, piece)| (factors, piece, outputs)));
        }
        if !parts.is_empty() {
            pending.factors = Some(join(origin, &parts, &mut pending.blocks));
        }
        // A tied head and the second half of MLA's `kv_b_proj` reuse tensors, so `used` may not
        // grow.
        Ok((self.used.len() > used || !parts.is_empty()).then_some(pending))
    }

    /// The target's pieces, named as the adapter names them: gate and up may be one module in the
    /// model and two in the adapter, or the reverse.
    fn pieces_as_adapted(&self, origin: &Origin) -> Vec<Piece> {
        let as_adapted = |piece: &Piece| {
            let (mlp, projection) = piece.module.rsplit_once('.').unwrap_or_default();
            let [gate, up, both] =
                ["gate", "up", "gate_up"].map(|name| format!("{mlp}.{name}_proj"));
            let has = |module: &String| self.file.modules.contains_key(module);
            let part =
                |module, outputs, start, len| Piece { module, outputs, groups: 1, start, len };
            let size = piece.outputs;
            match projection {
                _ if origin.kind != TargetKind::Linear || has(&piece.module) => vec![piece.clone()],
                "gate_proj" if has(&both) => vec![part(both, 2 * size, 0, size)],
                "up_proj" if has(&both) => vec![part(both, 2 * size, size, size)],
                "gate_up_proj" => [gate, up].map(|half| part(half, size / 2, 0, size / 2)).into(),
                _ => vec![piece.clone()],
            }
        };
        origin.pieces.iter().flat_map(as_adapted).collect()
    }

    fn factors(
        &mut self,
        name: &str,
        kind: TargetKind,
        shape: [usize; 2],
    ) -> Result<Option<Factors>> {
        let Some(module) = self.file.modules.get(name) else {
            return Ok(None);
        };
        self.used.extend(module.a.iter().chain(&module.b).map(|tensor| tensor.name.as_str()));
        module.factors(self.file.library, kind, shape)
    }

    fn plain_factors(&mut self, origin: &Origin, piece: &Piece) -> Result<Option<Factors>> {
        let shape = [piece.outputs, origin.inputs];
        let factors = self.factors(&piece.module, origin.kind, shape)?;
        // In mlx-lm, an embedding's adapter also changes a tied head. In PEFT it does not.
        match &origin.tied_to {
            Some(embedding) if factors.is_none() && self.file.library == Library::MlxLm => {
                self.factors(embedding, TargetKind::Embedding, shape)
            }
            _ => Ok(factors),
        }
    }

    /// The factors of one projection of every expert, and the piece that says which of their
    /// outputs belong to that projection.
    fn expert_factors(
        &mut self,
        origin: &Origin,
        piece: &Piece,
        count: usize,
        alternate: bool,
    ) -> Result<Option<(Factors, Piece)>> {
        let shape @ [outputs, inputs] = [piece.outputs, origin.inputs];
        let (experts, projection) = piece.module.rsplit_once('.').unwrap_or_default();
        let sizes = if projection == "down_proj" { shape } else { [inputs, outputs] };
        let is_transposed = self.has_transposed_experts(experts, sizes);
        let mut of_stack = |name: &str, outputs: usize| {
            if !is_transposed {
                return self.factors(name, origin.kind, [outputs, inputs]);
            }
            let factors = self.factors(name, origin.kind, [inputs, outputs])?;
            Ok(factors.map(|Factors { rank, down, up }| Factors { rank, down: up, up: down }))
        };
        if let Some(factors) = of_stack(&piece.module, outputs)? {
            return Ok(Some((factors, piece.clone())));
        }
        let both = format!("{experts}.gate_up_proj");
        if let Some(half) = ["gate_proj", "up_proj"].iter().position(|name| *name == projection)
            && let Some(factors) = of_stack(&both, 2 * outputs)?
        {
            let (groups, len) = if alternate { (outputs, 1) } else { (1, outputs) };
            let piece =
                Piece { module: both, outputs: 2 * outputs, groups, start: half * len, len };
            return Ok(Some((factors, piece)));
        }
        let each = (0..count).map(|expert| {
            self.factors(&format!("{experts}.{expert}.{projection}"), TargetKind::Linear, shape)
        });
        Ok(stack(each.collect::<Result<_>>()?, shape).map(|factors| (factors, piece.clone())))
    }

    /// Whether PEFT swapped the axes of these experts' stacks, as it does for Llama 4. One stack
    /// may be square and so not show it, but the two are never both square.
    fn has_transposed_experts(&self, experts: &str, [width, hidden]: [usize; 2]) -> bool {
        let shows_it = |(name, inputs, outputs): (&str, usize, usize)| {
            let module = self.file.modules.get(&format!("{experts}.{name}"));
            let a = module.and_then(|module| module.a.as_ref());
            inputs != outputs && a.is_some_and(|a| a.shape.last() == Some(&outputs))
        };
        let stacks = [
            ("gate_up_proj", width, 2 * hidden),
            ("up_proj", width, hidden),
            ("down_proj", hidden, width),
        ];
        self.file.library == Library::Peft && stacks.into_iter().any(shows_it)
    }

    /// Adds a module's other tensors to `pending`: magnitudes, biases and a replaced weight.
    fn add_other_tensors(
        &mut self,
        origin: &Origin,
        piece: &Piece,
        outputs: &Range<usize>,
        pending: &mut PendingUpdate,
    ) -> Result<()> {
        let Some(module) = self.file.modules.get(&piece.module) else {
            return Ok(());
        };
        let is_linear = origin.kind == TargetKind::Linear;
        let vectors = [
            (&module.magnitude, origin.kind != TargetKind::Embedding, 1.0, &mut pending.magnitudes),
            (&module.bias, is_linear, 1.0, &mut pending.biases),
            (&module.b_bias, is_linear, module.scale, &mut pending.added_biases),
        ];
        for (tensor, is_possible, scale, list) in vectors {
            let Some(tensor) = tensor.as_ref().filter(|_| is_possible) else { continue };
            let mut values = vec![0.0; outputs.len()];
            piece.pick(&tensor.expect(&[piece.outputs])?.floats(), &mut values);
            values.iter_mut().for_each(|value| *value *= scale);
            list.push((outputs.clone(), values));
            self.used.insert(&tensor.name);
        }
        if let Some(weight) = &module.weight {
            if outputs.len() != origin.outputs() || piece.size() != piece.outputs {
                return Err(weight.invalid(
                    "would replace a matrix that is joined with others; merge this adapter \
                     with PEFT instead",
                ));
            }
            pending.weight = Some(weight.expect(&[piece.outputs, origin.inputs])?.clone());
            self.used.insert(&weight.name);
        }
        Ok(())
    }
}

/// Stacks the factors of experts that were adapted one by one, padded to the largest rank.
fn stack(experts: Vec<Option<Factors>>, [outputs, inputs]: [usize; 2]) -> Option<Factors> {
    let rank = experts.iter().flatten().map(|factors| factors.rank).max()?;
    let mut all = Factors { rank, down: Vec::new(), up: Vec::new() };
    for (count, factors) in (1..).zip(experts) {
        if let Some(factors) = factors {
            all.down.extend(factors.down);
            all.up.extend(factors.up);
        }
        all.down.resize(count * rank * inputs, 0.0);
        all.up.resize(count * rank * outputs, 0.0);
    }
    Some(all)
}

/// Joins the factors of several modules into those of the fused layer that the modules are parts
/// of.
fn join(
    origin: &Origin,
    parts: &[(Factors, Piece, Range<usize>)],
    blocks: &mut Vec<Block>,
) -> Factors {
    let (inputs, width) = (origin.inputs, origin.outputs());
    let count = if let TargetKind::Experts { count, .. } = origin.kind { count } else { 1 };
    let rank: usize = parts.iter().map(|(factors, ..)| factors.rank).sum();
    let mut down = vec![0.0; count * rank * inputs];
    let mut up = vec![0.0; count * rank * width];
    for (factors, piece, outputs) in parts {
        let first = blocks.last().map_or(0, |block| block.ranks.end);
        let rows = factors.down.chunks_exact(inputs).zip(factors.up.chunks_exact(piece.outputs));
        for (index, (down_row, up_row)) in rows.enumerate() {
            let row = index / factors.rank * rank + first + index % factors.rank;
            down[row * inputs..][..inputs].copy_from_slice(down_row);
            piece.pick(up_row, &mut up[row * width..][outputs.clone()]);
        }
        blocks.push(Block { ranks: first..first + factors.rank, outputs: outputs.clone() });
    }
    Factors { rank, down, up }
}
