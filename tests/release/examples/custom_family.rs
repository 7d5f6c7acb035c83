//! A family of your own: Llama written from its tensors, with an entry point overridden.
//!
//! It has only what SmolLM2 needs. To change less, wrap `family::Llama3Model` instead.

use mlxcel::family::mlx_rs::{Array, fast, ops};
use mlxcel::family::{Cache, Config, LanguageModel, Layout, SequenceId, Step, Weights};
use mlxcel::{Chat, GenerateOptions, Loader, Message, Precision, Result};

struct Layer {
    norms: [Array; 2],
    attention: [Array; 4],
    mlp: [Array; 3],
}

struct MyLlama {
    layout: Layout,
    embedding: Array,
    layers: Vec<Layer>,
    norm: Array,
    /// Radians a position, for each pair of a head's features.
    frequencies: Array,
    head_width: i32,
    epsilon: f32,
}

impl MyLlama {
    fn load(config: &Config, weights: &Weights) -> Result<Box<dyn LanguageModel>> {
        let size = |key: &str| config.get::<i32>(key);
        let (width, hidden, vocabulary) =
            (size("hidden_size")?, size("intermediate_size")?, size("vocab_size")?);
        let head_width = width / size("num_attention_heads")?;
        let (keys, theta) =
            (head_width * size("num_key_value_heads")?, config.get::<f32>("rope_theta")?);
        let layer = |index: i32| {
            let weights = weights.at("model.layers").at(index);
            let tensor = |name: &str, shape: &[i32]| weights.at(name).tensor("weight", shape);
            Ok(Layer {
                norms: [
                    tensor("input_layernorm", &[width])?,
                    tensor("post_attention_layernorm", &[width])?,
                ],
                attention: [
                    tensor("self_attn.q_proj", &[width, width])?,
                    tensor("self_attn.k_proj", &[keys, width])?,
                    tensor("self_attn.v_proj", &[keys, width])?,
                    tensor("self_attn.o_proj", &[width, width])?,
                ],
                mlp: [
                    tensor("mlp.gate_proj", &[hidden, width])?,
                    tensor("mlp.up_proj", &[hidden, width])?,
                    tensor("mlp.down_proj", &[width, hidden])?,
                ],
            })
        };
        let pairs = head_width / 2;
        Ok(Box::new(Self {
            layout: Layout::new(vocabulary as usize, config.get("max_position_embeddings")?),
            embedding: weights.tensor("model.embed_tokens.weight", &[vocabulary, width])?,
            layers: (0..size("num_hidden_layers")?).map(layer).collect::<Result<_>>()?,
            norm: weights.tensor("model.norm.weight", &[width])?,
            frequencies: Array::from_iter(
                (0..pairs).map(|pair| theta.powf(-pair as f32 / pairs as f32)),
                &[pairs],
            ),
            head_width,
            epsilon: config.get("rms_norm_eps")?,
        }))
    }
}

fn linear(x: &Array, weight: &Array) -> Result<Array> {
    Ok(x.matmul(weight.swap_axes(0, 1)?)?)
}

impl LanguageModel for MyLlama {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        Ok(self.embedding.take_axis(ids, 0)?)
    }

    /// The rows may belong to several sequences. `step` knows their positions and their caches.
    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        let angles = step.positions().expand_dims(1)?.multiply(&self.frequencies)?;
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        let rotate = |x: Array| -> Result<Array> {
            let halves = x.split_at_indices(&[self.head_width / 2], -1)?;
            let (a, b) = (&halves[0], &halves[1]);
            Ok(ops::concatenate(&[a * &cos - b * &sin, a * &sin + b * &cos], -1)?)
        };
        let mut x = embeddings.clone();
        for (index, Layer { norms, attention: [q, k, v, o], mlp: [gate, up, down] }) in
            self.layers.iter().enumerate()
        {
            let normed = fast::rms_norm(&x, Some(&norms[0]), self.epsilon)?;
            let heads = |weight| -> Result<Array> {
                Ok(linear(&normed, weight)?
                    .reshape(&[x.dim(0), x.dim(1), -1, self.head_width])?
                    .swap_axes(1, 2)?)
            };
            let qkv = [&rotate(heads(q)?)?, &rotate(heads(k)?)?, &heads(v)?];
            x += linear(&step.attend(index, qkv, (self.head_width as f32).powf(-0.5))?, o)?;
            let normed = fast::rms_norm(&x, Some(&norms[1]), self.epsilon)?;
            let gated = linear(&normed, gate)?;
            x += linear(&(ops::sigmoid(&gated)? * gated * linear(&normed, up)?), down)?;
        }
        Ok(fast::rms_norm(&x, Some(&self.norm), self.epsilon)?)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        linear(hidden, &self.embedding)
    }

    fn forward_last_logits_with_sequence_id(
        &self,
        ids: &Array,
        cache: &mut Cache,
        sequence: SequenceId,
        last_pos: usize,
    ) -> Result<Array> {
        if cache.len(sequence) == 0 {
            println!("reading {} tokens", ids.dim(1));
        }
        self.forward_last_logits_with_embeddings_and_sequence_id(
            ids, None, cache, sequence, last_pos,
        )
    }
}

fn main() -> Result<()> {
    let loader = Loader::new("HuggingFaceTB/SmolLM2-135M-Instruct").precision(Precision::F32);
    let model = loader.family("llama", MyLlama::load).load()?;
    let chat = Chat::new([Message::user("What is the capital of France?")]);
    println!("{}", model.generate(chat, &GenerateOptions::default())?.finish()?.text);
    Ok(())
}
