//! Checks an adapter against a model, and lays it out as the model's products are. No array is made,
//! so any thread may do this while the model decodes.

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::file::AdapterFile;
use super::module::Factors;
use super::origin::{Kind, Origin, Piece};
use super::settings::Library;
use super::tensor::Tensor;
use crate::backend::Block;
use crate::{Digest, Result};

/// All that an adapter can change in one model.
#[derive(Clone, Default)]
#[doc(hidden)]
pub struct Origins(pub(super) Arc<[Origin]>);

/// An adapter that fits a model, and no longer needs its files.
#[doc(hidden)]
pub struct FittedAdapter {
    pub digest: Digest,
    /// The memory that it will take, at most.
    pub bytes: u64,
    /// Those that are not yet installed, each with the index of its site.
    pub(super) changes: Vec<(usize, Change)>,
}

/// What an adapter does to one product.
#[derive(Default)]
pub(super) struct Change {
    /// The factors of all modules, one after another. `up` is zero outside the `blocks`.
    pub factors: Option<Factors>,
    pub blocks: Vec<Block>,
    pub weight: Option<Tensor>,
    /// Each has a value for some of the outputs.
    pub magnitudes: Vec<(Range<usize>, Vec<f32>)>,
    pub biases: Vec<(Range<usize>, Vec<f32>)>,
    pub added_biases: Vec<(Range<usize>, Vec<f32>)>,
}

#[doc(hidden)]
impl Origins {
    pub fn fit(&self, folder: &Path) -> Result<FittedAdapter> {
        let file = AdapterFile::read(folder)?;
        let mut fitter = Fitter::new(&file);
        let mut changes = Vec::new();
        for (site, origin) in self.0.iter().enumerate() {
            changes.extend(fitter.change(origin)?.map(|change| (site, change)));
        }
        fitter.refuse_unused()?;
        let bytes = changes.iter().map(|(_, change)| change.bytes() as u64).sum();
        Ok(FittedAdapter { digest: file.digest(), bytes, changes })
    }
}

impl FittedAdapter {
    pub(crate) fn changes_experts(&self, origins: &Origins) -> bool {
        self.changes.iter().any(|(site, _)| matches!(origins.0[*site].kind, Kind::Experts { .. }))
    }
}

impl Change {
    fn bytes(&self) -> usize {
        let factors = self.factors.iter().map(|factors| factors.down.len() + factors.up.len());
        let vectors = [&self.magnitudes, &self.biases, &self.added_biases].into_iter().flatten();
        let floats: usize = factors.chain(vectors.map(|(outputs, _)| 2 * outputs.len())).sum();
        floats * size_of::<f32>() + self.weight.as_ref().map_or(0, |weight| weight.bytes().len())
    }
}

pub(super) struct Fitter<'a> {
    pub file: &'a AdapterFile,
    used: HashSet<&'a str>,
}

impl<'a> Fitter<'a> {
    pub fn new(file: &'a AdapterFile) -> Self {
        Self { file, used: HashSet::new() }
    }

    /// Training on text leaves factors in a tower, and those change nothing.
    pub fn refuse_unused(&self) -> Result<()> {
        for module in self.file.modules.values() {
            let unused = module.tensors().find(|tensor| !self.used.contains(tensor.name.as_str()));
            let Some(tensor) = unused.filter(|_| !module.is_untrained()) else { continue };
            let is_for_images = ["vision", "visual", "projector", "connector"]
                .iter()
                .any(|part| tensor.name.contains(part));
            let cause = match is_for_images {
                true => "towers and projectors cannot be adapted, so merge it with its own library",
                false => "was it trained on another?",
            };
            return Err(tensor.invalid(format!(
                "fits nothing that an adapter can change in this model; {cause}"
            )));
        }
        Ok(())
    }

    /// `None` if the adapter leaves the product alone.
    pub fn change(&mut self, origin: &Origin) -> Result<Option<Change>> {
        let used = self.used.len();
        let mut change = Change::default();
        let mut parts = Vec::new();
        let mut start = 0;
        for piece in &self.pieces_as_adapted(origin) {
            let outputs = start..start + piece.size();
            start = outputs.end;
            let found = if let Kind::Experts { count, alternate } = origin.kind {
                self.expert_factors(origin, piece, count, alternate)?
            } else {
                self.take_rest(origin, piece, &outputs, &mut change)?;
                self.plain_factors(origin, piece)?.map(|factors| (factors, piece.clone()))
            };
            parts.extend(found.map(|(factors, piece)| (factors, piece, outputs)));
        }
        if !parts.is_empty() {
            change.factors = Some(join(origin, &parts, &mut change.blocks));
        }
        // The two halves of a latent's expansion, and a tied head, use tensors a second time.
        Ok((self.used.len() > used || !parts.is_empty()).then_some(change))
    }

    /// Gate and up may be one module in the model and two in the adapter, or the reverse.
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
                _ if origin.kind != Kind::Linear || has(&piece.module) => vec![piece.clone()],
                "gate_proj" if has(&both) => vec![part(both, 2 * size, 0, size)],
                "up_proj" if has(&both) => vec![part(both, 2 * size, size, size)],
                "gate_up_proj" => [gate, up].map(|half| part(half, size / 2, 0, size / 2)).into(),
                _ => vec![piece.clone()],
            }
        };
        origin.pieces.iter().flat_map(as_adapted).collect()
    }

    fn factors(&mut self, name: &str, kind: Kind, shape: [usize; 2]) -> Result<Option<Factors>> {
        let Some(module) = self.file.modules.get(name) else {
            return Ok(None);
        };
        self.used.extend(module.a.iter().chain(&module.b).map(|tensor| tensor.name.as_str()));
        module.factors(self.file.library, kind, shape)
    }

    fn plain_factors(&mut self, origin: &Origin, piece: &Piece) -> Result<Option<Factors>> {
        let shape = [piece.outputs, origin.inputs];
        let own = self.factors(&piece.module, origin.kind, shape)?;
        // In mlx-lm a tied head is the embedding's own module. In PEFT it stays as it was.
        match &origin.tied_to {
            Some(embedding) if own.is_none() && self.file.library == Library::MlxLm => {
                self.factors(embedding, Kind::Embedding, shape)
            }
            _ => Ok(own),
        }
    }

    /// The factors of one projection of every expert, and which of their outputs are its own.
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
            let own = Piece { module: both, outputs: 2 * outputs, groups, start: half * len, len };
            return Ok(Some((factors, own)));
        }
        let each = (0..count).map(|expert| {
            self.factors(&format!("{experts}.{expert}.{projection}"), Kind::Linear, shape)
        });
        Ok(stack(each.collect::<Result<_>>()?, shape).map(|factors| (factors, piece.clone())))
    }

    /// PEFT takes the axes of some stacks, such as Llama 4's, the other way round. One stack alone
    /// may be square; both never are.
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

    /// Takes what a module has besides its factors.
    fn take_rest(
        &mut self,
        origin: &Origin,
        piece: &Piece,
        outputs: &Range<usize>,
        change: &mut Change,
    ) -> Result<()> {
        let Some(module) = self.file.modules.get(&piece.module) else {
            return Ok(());
        };
        let is_linear = origin.kind == Kind::Linear;
        let vectors = [
            (&module.magnitude, origin.kind != Kind::Embedding, 1.0, &mut change.magnitudes),
            (&module.bias, is_linear, 1.0, &mut change.biases),
            (&module.b_bias, is_linear, module.scale, &mut change.added_biases),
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
                    "would replace a matrix that shares a product with others; merge this adapter \
                     with PEFT instead",
                ));
            }
            change.weight = Some(weight.expect(&[piece.outputs, origin.inputs])?.clone());
            self.used.insert(&weight.name);
        }
        Ok(())
    }
}

/// Experts that were adapted one by one, at the largest of their ranks.
fn stack(experts: Vec<Option<Factors>>, [outputs, inputs]: [usize; 2]) -> Option<Factors> {
    let rank = experts.iter().flatten().map(|own| own.rank).max()?;
    let mut all = Factors { rank, down: Vec::new(), up: Vec::new() };
    for (count, own) in (1..).zip(experts) {
        if let Some(own) = own {
            all.down.extend(own.down);
            all.up.extend(own.up);
        }
        all.down.resize(count * rank * inputs, 0.0);
        all.up.resize(count * rank * outputs, 0.0);
    }
    Some(all)
}

/// The factors of a whole product, from those of the modules behind some of its outputs.
fn join(
    origin: &Origin,
    parts: &[(Factors, Piece, Range<usize>)],
    blocks: &mut Vec<Block>,
) -> Factors {
    let (inputs, width) = (origin.inputs, origin.outputs());
    let count = if let Kind::Experts { count, .. } = origin.kind { count } else { 1 };
    let rank: usize = parts.iter().map(|(own, ..)| own.rank).sum();
    let mut down = vec![0.0; count * rank * inputs];
    let mut up = vec![0.0; count * rank * width];
    for (own, piece, outputs) in parts {
        let first = blocks.last().map_or(0, |block| block.ranks.end);
        let rows = own.down.chunks_exact(inputs).zip(own.up.chunks_exact(piece.outputs));
        for (index, (own_down, own_up)) in rows.enumerate() {
            let row = index / own.rank * rank + first + index % own.rank;
            down[row * inputs..][..inputs].copy_from_slice(own_down);
            piece.pick(own_up, &mut up[row * width..][outputs.clone()]);
        }
        blocks.push(Block { ranks: first..first + own.rank, outputs: outputs.clone() });
    }
    Factors { rank, down, up }
}
