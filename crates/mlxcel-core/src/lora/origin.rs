//! Which modules of a checkpoint a LoRA target's outputs came from.
//!
//! Loading fuses and reorders linear layers, while an adapter names the modules as they were
//! stored.

/// The modules behind one LoRA target. The default has none, so no adapter can change it.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    pub(super) kind: TargetKind,
    pub(super) inputs: usize,
    /// The modules' rows, in the order of the target's outputs.
    pub(super) pieces: Vec<Piece>,
    /// For a head, the embedding whose table it shares.
    pub(super) tied_to: Option<String>,
}

#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub(crate) enum TargetKind {
    #[default]
    Linear,
    Embedding,
    /// A stack of `count` experts. `alternate` says whether the rows of gate and up alternate, if
    /// one tensor holds both.
    Experts {
        count: usize,
        alternate: bool,
    },
    /// The keys' half of MLA's `kv_b_proj`, by head and transposed.
    LatentKeys {
        heads: i32,
    },
    /// The values' half of MLA's `kv_b_proj`, by head.
    LatentValues {
        heads: i32,
    },
}

/// Rows `start..start + len` of each of the `groups` equal parts of a module.
#[derive(Clone)]
pub(super) struct Piece {
    pub module: String,
    /// The number of outputs of the whole module.
    pub outputs: usize,
    pub groups: usize,
    pub start: usize,
    pub len: usize,
}

impl Piece {
    pub fn size(&self) -> usize {
        self.groups * self.len
    }

    /// Copies this piece's part of `values`, which has one value for each output of the module.
    pub fn pick(&self, values: &[f32], out: &mut [f32]) {
        let groups = values.chunks_exact(self.outputs / self.groups);
        for (out, group) in out.chunks_exact_mut(self.len).zip(groups) {
            out.copy_from_slice(&group[self.start..self.start + self.len]);
        }
    }
}

impl Origin {
    /// The origin of a layer that is one whole module.
    pub fn new(module: &str, kind: TargetKind, inputs: i32, outputs: i32) -> Self {
        let outputs = outputs as usize;
        let piece = Piece { module: canonical(module), outputs, groups: 1, start: 0, len: outputs };
        Self { kind, inputs: inputs as usize, pieces: vec![piece], tied_to: None }
    }

    pub fn tied_to(self, embedding: &str) -> Self {
        Self { tied_to: Some(canonical(embedding)), ..self }
    }

    /// The origin of a fused layer that has the outputs of all `parts`.
    pub fn joined<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut parts = parts.into_iter();
        let mut whole = parts.next().cloned().unwrap_or_default();
        whole.pieces.extend(parts.flat_map(|part| part.pieces.clone()));
        whole
    }

    /// The origin of one `part` of a module whose outputs are `groups` groups, each with `sizes[i]`
    /// outputs of part `i`.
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

/// Outer modules that differ between libraries, and are dropped from the start of a name.
const WRAPPERS: [&str; 6] =
    ["base_model", "model", "language_model", "llm", "text_model", "backbone"];

/// One spelling for each module, since an adapter and its base may come from different libraries.
pub(super) fn canonical(module: &str) -> String {
    let mut parts: Vec<&str> = Vec::new();
    let mut previous = "";
    for part in module.split('.').skip_while(|part| WRAPPERS.contains(part)) {
        let is_expert = parts.contains(&"experts");
        let parent = std::mem::replace(&mut previous, part);
        if parent == "block_sparse_moe" && matches!(part, "input_linear" | "output_linear") {
            parts.push("experts");
        }
        let part = match part {
            "layer" if parent == "router" => continue,
            "proj" if parent == "gate" => continue,
            "linear" if parent.ends_with("_proj") || parent == "relative_position_bias" => continue,
            "compressor" if module.contains(".indexer.") => continue,
            "forget_gate" | "scorer" | "switch_glu" => continue,
            "gate_proj" if parent == "o_proj" => {
                parts.pop();
                "g_proj"
            }
            "attention" | "attn" => "self_attn",
            "ffn" => "mlp",
            "embed" => "embed_tokens",
            "head" | "unembed" if parts.is_empty() => "lm_head",
            // DeepSeek V4's names, and Inkling's.
            "wq_a" => "q_a_proj",
            "wq_b" => "q_b_proj",
            "wkv" => "kv_proj",
            "wgate" => "gate_proj",
            "wo_a" => "o_a_proj",
            "wo_b" => "o_b_proj",
            "wq_du" => "q_proj",
            "wk_dv" => "k_proj",
            "wv_dv" => "v_proj",
            "wo_ud" => "o_proj",
            "wr_du" | "relative_position_bias" => "r_proj",
            "gate_attn" => "g_proj",
            "attn_sink_proj" => "sink_proj",
            "dense" if parts.last() == Some(&"self_attn") => "o_proj",
            "word_embeddings" => "embed_tokens",
            "shared_experts" => "shared_expert",
            "gate_proj" if parent == "self_attn" => "g_proj",
            "block_sparse_moe" | "shared_mlp" => "mlp",
            "input_linear" => "gate_up_proj",
            "output_linear" => "down_proj",
            "switch_mlp" => "experts",
            "w1" => "gate_proj",
            "w2" => "down_proj",
            "w3" => "up_proj",
            "fc1" if is_expert => "up_proj",
            "fc2" if is_expert => "down_proj",
            other => other,
        };
        parts.push(part);
    }
    parts.join(".")
}
