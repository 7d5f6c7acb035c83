//! Qwen4's n-gram embeddings: the last few tokens are hashed into a large table, whose rows join each stream.

use std::rc::Rc;

use mlx_rs::{Array, Dtype, ops};

use super::connection::apart;
use super::gated::{NormWeights, StreamNorm};
use crate::backend::ops::{cast, join, narrow, scalar, scale};
use crate::backend::{Activation, Kernels, Projection, ffi};
use crate::layers::basic::{FusedLinear, Layer, UnloadedLinear};
use crate::layers::recurrent::ShortConv;
use crate::lora::LoraRows;
use crate::step::Recurrence;
use crate::weights::lookup_table;
use crate::{Config, Result, StateSize, Step, Weights};

/// Adds to each stream the embeddings of the n-grams that end at a token, as far as they agree with it.
pub struct NGrams {
    hashes: Hashes,
    table: Rc<dyn Projection>,
    /// A key for each stream, and one value for all.
    projections: FusedLinear,
    key_norm: StreamNorm,
    query_norm: StreamNorm,
    conv_norm: StreamNorm,
    conv: ShortConv,
    streams: i32,
    kernels: &'static dyn Kernels,
}

impl NGrams {
    /// Loads the layer under `weights`, which is the model's `index`th of its kind.
    pub fn load(
        config: &Config,
        weights: &Weights,
        index: usize,
        stored: NormWeights,
    ) -> Result<Self> {
        let (streams, width) = (config.count("hc_count")?, config.size("hidden_size")?);
        let key_norm = StreamNorm::load(config, &weights.at("norm_key"), stored)?;
        let embedding = weights.at("ple_embedding");
        let hashes = Hashes::load(config, &embedding, index)?;
        let (heads, embedded) = (hashes.sizes.size() as i32, config.size("ple_embed_dim")?);
        if embedded % heads != 0 {
            return Err(config.invalid(
                "ple_embed_dim",
                format!("is {embedded}, which {heads} heads do not divide"),
            ));
        }
        let rows = (hashes.rows as u32)
            .next_multiple_of(config.size("make_ngram_vocab_size_divisible_by")? as u32);
        let table = load_table(
            &embedding.at("ngram_embedding"),
            [rows as i32, embedded / heads],
            hashes.rows,
        )?;
        let linear =
            |name, outputs| UnloadedLinear::find(&weights.at(name), embedded, outputs, false);
        let (taps, dilation) = (config.count("ple_conv_kernel_size")?, config.count("ngram_size")?);
        Ok(Self {
            hashes,
            table,
            projections: FusedLinear::join(
                [linear("key_proj", streams * width)?, linear("value_proj", width)?],
                weights,
            )?,
            key_norm,
            query_norm: StreamNorm::load(config, &weights.at("norm_query"), stored)?,
            conv_norm: StreamNorm::load(config, &weights.at("norm_conv"), stored)?,
            conv: ShortConv::dilated(&weights.at("conv1d"), streams * width, taps, dilation)?,
            streams,
            kernels: weights.kernels(),
        })
    }
}

impl Layer for NGrams {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let (ids, lora) = (cast(&step.token_ids()?.expand_dims(2)?, Dtype::Uint32)?, &step.lora());
        let embeddings =
            self.table.rows(&step.recur(&self.hashes, &[ids])?, x.dtype())?.flatten(2, 3)?;
        let [keys, values] = self.projections.apply(|linear| linear.forward(&embeddings, lora))?;
        let keys = self.key_norm.forward(&apart(&keys, self.streams)?)?;
        let scores =
            keys.multiply(self.query_norm.forward(&apart(x, self.streams)?)?)?.sum_axis(3, true)?;
        let factor = (values.dim(2) as f32).powf(-0.5);
        let [gates] = self.kernels.elementwise(factor, [&scores], [], |factor, [scores], []| {
            let size =
                ops::maximum(scale(&scores.abs()?, factor)?, scalar(1e-6, scores)?)?.sqrt()?;
            Ok([ops::sigmoid(size.multiply(ops::sign(scores)?)?)?])
        })?;
        let gated = gates.multiply(values.expand_dims(2)?)?;
        let normed = self.conv_norm.forward(&gated)?.flatten(2, 3)?;
        let convolved = step.at_state(1, |step| step.recur(&self.conv, &[normed]))?;
        Ok(gated.flatten(2, 3)?.add(self.kernels.activate(
            Activation::Silu,
            &convolved,
            None,
        )?)?)
    }

    fn states(&self) -> Vec<StateSize> {
        let earlier_ids = (self.hashes.multipliers.len() - 1) * size_of::<u32>();
        [earlier_ids as u64, self.conv.state_bytes()].map(StateSize::fixed).into()
    }
}

/// From token ids to each head's row of the table. Its state is the ids before. It runs on the device, where
/// a token is before the host has it.
struct Hashes {
    /// One for each place in an n-gram, the newest first.
    multipliers: Vec<i64>,
    /// `[lengths, heads]` in `i64`: the number of rows that each head has, and the first of them.
    sizes: Array,
    offsets: Array,
    /// The rows of all heads.
    rows: i32,
    /// No n-gram reaches back past this token.
    end: u32,
}

impl Hashes {
    fn load(config: &Config, weights: &Weights, index: usize) -> Result<Self> {
        let (longest, each) = (config.count("ngram_size")?, config.count("heads_per_ngram")?);
        if !(2..=8).contains(&longest) || each > 64 {
            return Err(config
                .invalid("ngram_size", "must be from 2 to 8, with at most 64 `heads_per_ngram`"));
        }
        let heads = (longest - 1) * each;
        let is_prime =
            |&number: &i64| number > 1 && (2..=number.isqrt()).all(|divisor| number % divisor != 0);
        let primes = (i64::from(config.length("ngram_vocab_size_base")?)..).filter(is_prime);
        let sizes = Vec::from_iter(primes.skip(index * heads as usize).take(heads as usize));
        let offsets = Vec::from_iter((0..sizes.len()).map(|head| sizes[..head].iter().sum()));
        // A checkpoint's own constants count, since its config may not state their seed.
        let stored = |name: &str, derived: Vec<i64>| -> Result<Vec<i64>> {
            let is_stored = weights.has(name) || weights.is_blueprint();
            let stored =
                is_stored.then(|| weights.integers(name, &[derived.len() as i32])).transpose()?;
            Ok(stored.flatten().unwrap_or(derived))
        };
        let vocabulary = config.size("vocab_size")?;
        let multipliers = stored(
            "layer_multipliers",
            multipliers(config.get("seed")?, index, longest, vocabulary),
        )?;
        let (sizes, offsets) =
            (stored("ngram_heads_vocab_sizes", sizes)?, stored("ngram_heads_offsets", offsets)?);
        if multipliers
            .iter()
            .any(|factor| *factor < 0 || factor.checked_mul(i64::from(vocabulary) - 1).is_none())
        {
            return Err(weights.invalid("layer_multipliers", "would overflow a hash"));
        }
        let end_of = |(size, offset): (&i64, &i64)| {
            if *size > 0 && *offset >= 0 { offset.saturating_add(*size) } else { i64::MAX }
        };
        let rows = sizes.iter().zip(&offsets).map(end_of).max().filter(|&rows| rows <= 1 << 30);
        let rows = rows.ok_or_else(|| {
            weights
                .invalid("ngram_heads_vocab_sizes", "must be positive, and add up to at most 2³⁰")
        })?;
        let end = config.get("eos_token_id").or_else(|error| {
            config.get::<Vec<u32>>("eos_token_id")?.first().copied().ok_or(error)
        })?;
        if end >= vocabulary as u32 {
            return Err(config.invalid("eos_token_id", format!("is {end}, outside the vocabulary")));
        }
        let [sizes, offsets] =
            [sizes, offsets].map(|values| Array::from_slice(&values, &[longest - 1, each]));
        Ok(Self { multipliers, sizes, offsets, rows: rows as i32, end })
    }
}

/// Odd numbers from SplitMix64, small enough that their product with a token id has 63 bits.
fn multipliers(seed: u64, layer: usize, count: i32, vocabulary: i32) -> Vec<i64> {
    const GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;
    let bound = (i64::MAX / i64::from(vocabulary) / 2) as u64;
    let of_place = |place: u64| {
        let mut bits =
            seed.wrapping_add(10_007 * layer as u64).wrapping_add(GAMMA.wrapping_mul(place + 2));
        bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        2 * ((bits ^ bits >> 31) % bound) as i64 + 1
    };
    (0..count as u64).map(of_place).collect()
}

impl Recurrence for Hashes {
    fn initial(&self, batch: i32) -> Result<Vec<Array>> {
        let shape = [batch, self.multipliers.len() as i32 - 1, 1];
        Ok(vec![Array::from_slice(&vec![self.end; (shape[0] * shape[1]) as usize], &shape)])
    }

    fn advance(
        &self,
        inputs: &[Array],
        state: &[Array],
        _lora: &LoraRows,
    ) -> Result<(Array, Vec<Array>)> {
        let (length, earlier) = (inputs[0].dim(1), state[0].dim(1));
        let ids = join(&[state[0].clone(), inputs[0].clone()], 1)?;
        let (wide, number) =
            (cast(&ids, Dtype::Int64)?, |value: i64| Array::from_slice(&[value], &[]));
        let end = number(self.end.into());
        let mut hashes = vec![
            narrow(&wide, 1, earlier..earlier + length)?.multiply(number(self.multipliers[0]))?,
        ];
        let mut later: Option<Array> = None;
        for (first, &multiplier) in (0..earlier).rev().zip(&self.multipliers[1..]) {
            let mut tokens = narrow(&wide, 1, first..first + length)?;
            if let Some(later) = later {
                tokens = ops::select(later.eq(&end)?, &end, tokens)?;
            }
            hashes
                .push(ffi::xor(&hashes[hashes.len() - 1], &tokens.multiply(number(multiplier))?)?);
            later = Some(tokens);
        }
        let rows =
            join(&hashes[1..], 2)?.expand_dims(3)?.remainder(&self.sizes)?.add(&self.offsets)?;
        Ok((cast(&rows, Dtype::Uint32)?, vec![narrow(&ids, 1, length..length + earlier)?]))
    }
}

/// A table of `shape`, or its parts as one, which must have the `needed` rows.
fn load_table(weights: &Weights, shape: [i32; 2], needed: i32) -> Result<Rc<dyn Projection>> {
    let spelling = ["shard_", "shards.", ""]
        .into_iter()
        .find(|prefix| weights.has(&format!("{prefix}0.weight")));
    let Some(prefix) = spelling else {
        return lookup_table(weights, &[(weights.clone(), shape[0])], shape[1]);
    };
    let part = |index: usize| weights.at(format!("{prefix}{index}"));
    let sizes =
        Vec::from_iter((0..).map_while(|index| part(index).shape_of("weight")?.first().copied()));
    let rows = sizes.iter().fold(0, |sum: i32, &rows| sum.saturating_add(rows));
    if !(needed..=shape[0]).contains(&rows) {
        return Err(weights.invalid(
            &format!("{prefix}*"),
            format!("has {rows} rows, but the config implies {}", shape[0]),
        ));
    }
    let parts = sizes.into_iter().enumerate().map(|(index, rows)| (part(index), rows));
    lookup_table(weights, &Vec::from_iter(parts), shape[1])
}
