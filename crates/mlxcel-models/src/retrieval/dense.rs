//! A projection of pooled vectors: a `Dense` module, or a layer of a classifier.

use mlx_rs::{Array, Dtype, nn, ops};
use mlxcel_core::backend::ops::cast;
use mlxcel_core::layers::{Linear, NO_LORA};
use mlxcel_core::{Config, Result, Weights};

/// A PyTorch activation that a config names.
#[derive(Clone, Copy)]
pub(super) enum Function {
    Identity,
    Tanh,
    Sigmoid,
    Relu,
    Gelu,
}

impl Function {
    /// The activation whose class `key` names, or `None` if the config lacks `key`.
    pub fn read(config: &Config, key: &str) -> Result<Option<Self>> {
        let Some(class) = config.optional::<String>(key)? else {
            return Ok(None);
        };
        Ok(Some(match class.strip_prefix("torch.").and_then(|path| path.rsplit('.').next()) {
            Some("Identity") => Self::Identity,
            Some("Tanh") => Self::Tanh,
            Some("Sigmoid") => Self::Sigmoid,
            Some("ReLU") => Self::Relu,
            Some("GELU") => Self::Gelu,
            _ => return Err(config.unsupported(key)),
        }))
    }

    pub fn apply(self, x: Array) -> Result<Array> {
        Ok(match self {
            Self::Identity => x,
            Self::Tanh => ops::tanh(x)?,
            Self::Sigmoid => ops::sigmoid(x)?,
            Self::Relu => ops::maximum(x, Array::from_f32(0.0))?,
            Self::Gelu => nn::gelu(x)?,
        })
    }
}

pub(super) struct Dense {
    linear: Linear,
    function: Function,
    dtype: Dtype,
    pub outputs: i32,
}

impl Dense {
    pub fn load(
        weights: &Weights,
        [inputs, outputs]: [i32; 2],
        bias: bool,
        function: Function,
    ) -> Result<Self> {
        let linear = Linear::load(weights, inputs, outputs, bias)?;
        Ok(Self { linear, function, dtype: weights.dtype(), outputs })
    }

    /// The module that `config` describes, which follows one with `inputs` outputs.
    pub fn of_module(config: &Config, weights: &Weights, inputs: i32) -> Result<Self> {
        config.only("use_residual", false)?;
        config.only("module_input_name", "sentence_embedding")?;
        config.only("module_output_name", "sentence_embedding")?;
        if config.size("in_features")? != inputs {
            let complaint = format!("does not match the {inputs} values of the module before");
            return Err(config.invalid("in_features", complaint));
        }
        let shape = [inputs, config.size("out_features")?];
        let function = Function::read(config, "activation_function")?.unwrap_or(Function::Tanh);
        Self::load(&weights.at("linear"), shape, config.optional("bias")?.unwrap_or(true), function)
    }

    /// From `f32` to `f32`: a sigmoid in half precision would tie the best scores.
    pub fn forward(&self, x: &Array) -> Result<Array> {
        self.function
            .apply(cast(&self.linear.forward(&cast(x, self.dtype)?, NO_LORA)?, Dtype::Float32)?)
    }
}
