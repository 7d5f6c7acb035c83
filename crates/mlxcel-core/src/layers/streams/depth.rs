//! Inkling's layers, which read an attention over the outputs of earlier blocks of layers in place of their sum.
//!
//! What goes from layer to layer is the sum of each finished block, and then that of the block so far,
//! in `f32`.

use std::rc::Rc;

use mlx_rs::{Array, Dtype, ops};

use crate::backend::Activation;
use crate::backend::ops::{cast, join, narrow, split};
use crate::backend::{AttentionOptions, Kernels, Matrix, Visible};
use crate::layers::attention::RelativeAttention;
use crate::layers::basic::{Layer, Linear, Norm};
use crate::layers::decoder::Residual;
use crate::layers::feed_forward::Experts;
use crate::layers::recurrent::TokenMixer;
use crate::lora::LoraRows;
use crate::{Config, Result, StateSize, Step, Weights};

/// The epsilon of the norm on the blocks' sums, whatever the config says.
const EPSILON: f32 = 1e-6;
/// A layer's states are its attention's three, and these two.
const ATTENTION_MIXER: usize = 3;
const MLP_MIXER: usize = 4;

/// Learnt queries, each of which reads a softmax over the normed sums of blocks.
pub struct DepthQueries {
    /// `[1, 1, N, D]` in `f32`.
    queries: Array,
    /// The type of activations.
    dtype: Dtype,
    kernels: &'static dyn Kernels,
}

impl DepthQueries {
    /// Loads the tensor `query`, whose `shape` is `[N, D]` or `[D]`.
    pub fn load(weights: &Weights, shape: &[i32]) -> Result<Self> {
        Self::new(&weights.tensor_as("query", shape, Dtype::Float32)?, weights)
    }

    /// Loads the queries of each of the loop's `layers`, for its queries, keys, values and experts.
    pub fn of_messages(model: &Weights, layers: i32, width: i32) -> Result<Vec<Self>> {
        let tensor = |name, shape: &[i32]| model.tensor_as(name, shape, Dtype::Float32);
        let all = if model.has("message_queries") {
            tensor("message_queries", &[layers, 4, width])?
        } else {
            let pairs = |name| -> Result<_> {
                Ok(tensor(name, &[2 * layers, width])?.reshape(&[layers, 2, width])?)
            };
            let [of_queries, of_experts] =
                split(&pairs("middle_cycle_cross_pass_queries")?, 1, [1, 1])?;
            join(&[of_queries, pairs("middle_cycle_cross_pass_kv_queries")?, of_experts], 1)?
        };
        (0..layers).map(|layer| Self::new(&narrow(&all, 0, layer..layer + 1)?, model)).collect()
    }

    fn new(queries: &Array, weights: &Weights) -> Result<Self> {
        Ok(Self {
            queries: queries.reshape(&[1, 1, -1, queries.dim(-1)])?,
            dtype: weights.dtype(),
            kernels: weights.kernels(),
        })
    }

    /// The model's last block, whose output is what the one query reads.
    pub fn into_end(self) -> Residual {
        Residual::replacing(self)
    }

    fn width(&self) -> i32 {
        self.queries.dim(3)
    }

    /// What each of the queries reads from `sums`, `[B, L, M · D]`. A single query serves for all `N`.
    fn read<const N: usize>(&self, sums: &Array) -> Result<[Array; N]> {
        let (rows, count, width) = (sums.dim(0) * sums.dim(1), self.queries.dim(2), self.width());
        let keys = self.kernels.rms_norm(&sums.reshape(&[rows, 1, -1, width])?, None, EPSILON)?;
        let all = vec![0..keys.dim(2); count as usize];
        let queries = ops::broadcast_to(&self.queries, &[rows, 1, count, width])?;
        let options = AttentionOptions::scaled((width as f32).powf(-0.5));
        let read = self.kernels.attention(
            &queries,
            &[keys.clone(), keys].map(Matrix::dense),
            &options,
            Visible::Ranges(&all, 0),
        )?;
        let read = read.reshape(&[sums.dim(0), sums.dim(1), -1])?;
        if count == 1 { Ok([(); N].map(|()| read.clone())) } else { split(&read, 2, [width; N]) }
    }
}

impl Layer for DepthQueries {
    fn forward(&self, x: &Array, _step: &mut Step) -> Result<Array> {
        let [read] = self.read(x)?;
        cast(&read, self.dtype)
    }
}

/// Mixes a message from the pass before into one of a layer's inputs.
struct MessageGate {
    norm: Norm,
    down: Linear,
    forget: Linear,
    admit: Linear,
}

impl MessageGate {
    fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let (width, rank) = (config.size("hidden_size")?, config.count("loop_gate_rank")?);
        let linear = |name, inputs, outputs| {
            Linear::load(&weights.usually_dense().at(name), inputs, outputs, false)
        };
        Ok(Self {
            norm: Norm::weightless(weights, config.positive("rms_norm_eps")?),
            down: linear("down_proj", 2 * width, rank)?,
            forget: linear("forget_gate_proj", rank, width)?,
            admit: linear("message_gate_proj", rank, width)?,
        })
    }

    /// `x` and `message` are `f32`, and the projections take `dtype`.
    fn forward(&self, x: &Array, message: &Array, dtype: Dtype, lora: &LoraRows) -> Result<Array> {
        let both = join(&[self.norm.forward(x)?, self.norm.forward(message)?], 2)?;
        let hidden = self.down.forward(&cast(&both, dtype)?, lora)?;
        let [forget, admit] =
            [self.forget.forward(&hidden, lora)?, self.admit.forward(&hidden, lora)?];
        let kernels = self.norm.kernels();
        if !kernels.is_mlx() {
            // MLX's CPU back end takes a tanh value by value, on one thread.
            let gated =
                |gate, x| kernels.activate(Activation::Tanh, &cast(gate, Dtype::Float32)?, Some(x));
            return Ok(x.subtract(gated(&forget, x)?)?.add(gated(&admit, message)?)?);
        }
        let [mixed] = kernels.elementwise(
            (),
            [x, message, &forget, &admit],
            [],
            |(), [x, message, forget, admit], []| {
                Ok([x
                    .subtract(ops::tanh(cast(forget, Dtype::Float32)?)?.multiply(x)?)?
                    .add(ops::tanh(cast(admit, Dtype::Float32)?)?.multiply(message)?)?])
            },
        )?;
        Ok(mixed)
    }
}

/// Attention and experts, each followed by a short convolution.
pub struct DepthLayer {
    starts_block: bool,
    /// The first layer has none, and takes the embedding as it is.
    attention_input: Option<DepthQueries>,
    /// One for all of attention's inputs, or one for each.
    attention_norms: Vec<Norm>,
    attention: RelativeAttention,
    mlp_input: DepthQueries,
    mlp_norm: Norm,
    mlp: Experts,
    /// After attention, and after the experts.
    mixers: [TokenMixer; 2],
    /// For the inputs of queries, keys, values and experts. Only a layer within the loop has them.
    message_gates: Vec<MessageGate>,
}

impl DepthLayer {
    /// Loads what layer `index` has around its `attention` and its `mlp`.
    pub fn load(
        config: &Config,
        weights: &Weights,
        index: i32,
        attention: RelativeAttention,
        mlp: Experts,
    ) -> Result<Rc<Self>> {
        let (width, epsilon) = (config.size("hidden_size")?, config.positive("rms_norm_eps")?);
        let is_global = attention.states()[0].window().is_none();
        let queries = |name: &str, shape: &[i32]| DepthQueries::load(&weights.at(name), shape);
        let shape = if is_global { vec![3, width] } else { vec![width] };
        let norm = |name: &str| -> Result<_> {
            Ok(Norm::new(
                weights.at(name).tensor_as("weight", &[width], Dtype::Float32)?,
                epsilon,
                weights,
            ))
        };
        let inputs: &[&str] = if is_global { &["q_", "k_", "v_"] } else { &[""] };
        let mixer =
            |name| TokenMixer::load(&weights.at(name), width, config.count("conv_kernel_size")?);
        let is_looped = (config.index("loop_layer_index_start")?
            ..config.index("loop_layer_index_end")?)
            .contains(&index);
        let gates = ["q", "k", "v", "mlp"].iter().filter(|_| is_looped);
        Ok(Rc::new(Self {
            starts_block: index % config.count("n_layers_per_attn_res_block")? == 0,
            attention_input: (index > 0).then(|| queries("attention_input", &shape)).transpose()?,
            attention_norms: inputs
                .iter()
                .map(|input| norm(&format!("{input}input_layernorm")))
                .collect::<Result<_>>()?,
            attention,
            mlp_input: queries("mlp_input", &[width])?,
            mlp_norm: norm("post_attention_layernorm")?,
            mlp,
            mixers: [mixer("attn_sconv")?, mixer("mlp_sconv")?],
            message_gates: gates
                .map(|input| {
                    MessageGate::load(config, &weights.at(format!("{input}_message_gate")))
                })
                .collect::<Result<_>>()?,
        }))
    }

    /// The layer's first pass, as a block.
    pub fn first_pass(self: &Rc<Self>) -> Residual {
        Residual::replacing(self.clone())
    }

    /// A later pass over `layers`, each with the queries for its four messages. The first pass began at the block
    /// `source`, after so many `earlier_blocks` of layers.
    pub fn later_pass(
        layers: Rc<[(Rc<Self>, DepthQueries)]>,
        source: usize,
        earlier_blocks: i32,
    ) -> Residual {
        Residual::replacing(LaterPass { layers, source, earlier_blocks })
    }

    /// The step must want every row, since the last convolution takes them all.
    fn run(&self, sums: &Array, messages: Option<[Array; 4]>, step: &mut Step) -> Result<Array> {
        let (lora, dtype) = (&step.lora(), self.mlp_input.dtype);
        let prepared = |x: &Array, input: usize, norm: &Norm| {
            let informed = match &messages {
                Some(messages) => {
                    self.message_gates[input].forward(x, &messages[input], dtype, lora)?
                }
                None => x.clone(),
            };
            cast(&norm.forward(&informed)?, dtype)
        };
        let sums = &cast(sums, Dtype::Float32)?;
        let mut inputs: [Array; 3] = match &self.attention_input {
            Some(queries) => queries.read(sums)?,
            None => [(); 3].map(|()| sums.clone()),
        };
        if let ([norm], None) = (&self.attention_norms[..], &messages) {
            let normed = prepared(&inputs[0], 0, norm)?;
            inputs.fill(normed);
        } else {
            for ((input, x), norm) in
                inputs.iter_mut().enumerate().zip(self.attention_norms.iter().cycle())
            {
                *x = prepared(x, input, norm)?;
            }
        }
        let update = self.attention.forward(&inputs, step)?;
        let update =
            step.at_state(ATTENTION_MIXER, |step| self.mixers[0].forward(&update, &update, step))?;
        let sums = if self.starts_block {
            join(&[sums.clone(), update], 2)?
        } else {
            added(sums, &update)?
        };

        let [input] = self.mlp_input.read(&sums)?;
        let update = self.mlp.forward(&prepared(&input, 3, &self.mlp_norm)?, step)?;
        added(
            &sums,
            &step.at_state(MLP_MIXER, |step| self.mixers[1].forward(&update, &update, step))?,
        )
    }
}

/// `sums` with `update` added to the last. There are at least two.
fn added(sums: &Array, update: &Array) -> Result<Array> {
    let [finished, last] = split(sums, 2, [sums.dim(2) - update.dim(2), update.dim(2)])?;
    join(&[finished, last.add(update)?], 2)
}

impl Layer for Rc<DepthLayer> {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let sums = step.for_every_row(|step| self.run(x, None, step))?;
        step.output_rows(&sums)
    }

    fn states(&self) -> Vec<StateSize> {
        self.attention
            .states()
            .into_iter()
            .chain(self.mixers.iter().map(TokenMixer::state))
            .collect()
    }
}

/// The looped layers once more, with caches of their own. They start again from what the first pass took, and get
/// messages from the blocks of the pass before.
struct LaterPass {
    layers: Rc<[(Rc<DepthLayer>, DepthQueries)]>,
    source: usize,
    earlier_blocks: i32,
}

impl Layer for LaterPass {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        // The loop's input has become the sum of the block before it.
        let before = (self.earlier_blocks + 1) * self.layers[0].1.width();
        let (mut sums, previous) = (narrow(x, 2, 0..before)?, narrow(x, 2, before..x.dim(2))?);
        for (index, (layer, queries)) in self.layers.iter().enumerate() {
            let messages = Some(queries.read(&previous)?);
            let run = |step: &mut Step| {
                step.at_state(index * (MLP_MIXER + 1), |step| layer.run(&sums, messages, step))
            };
            sums = step.for_every_row(run)?;
        }
        step.output_rows(&sums)
    }

    fn states(&self) -> Vec<StateSize> {
        self.layers.iter().flat_map(|(layer, _)| layer.states()).collect()
    }

    fn source(&self) -> Option<usize> {
        Some(self.source)
    }
}
