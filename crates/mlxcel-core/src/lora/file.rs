//! Loads an adapter's folder, and sorts its tensors by module.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::config::{AdapterConfig, Library};
use super::module::Module;
use super::origin::canonical;
use super::tensor::Tensor;
use crate::{Config, Digest, Error, ErrorKind, Result};

/// Picks the field of a module that a tensor belongs in.
type Slot = fn(&mut Module) -> &mut Option<Tensor>;

/// The endings of tensors' names. The first ending that matches is used.
const PEFT_ENDINGS: [(&str, Slot); 11] = [
    (".lora_A.weight", |module| &mut module.a),
    (".lora_B.weight", |module| &mut module.b),
    (".lora_B.bias", |module| &mut module.b_bias),
    (".lora_embedding_A", |module| &mut module.a),
    (".lora_embedding_B", |module| &mut module.b),
    (".lora_magnitude_vector", |module| &mut module.magnitude),
    (".lora_magnitude_vector.weight", |module| &mut module.magnitude),
    (".base_layer.weight", |module| &mut module.weight),
    (".base_layer.bias", |module| &mut module.bias),
    (".weight", |module| &mut module.weight),
    (".bias", |module| &mut module.bias),
];
const MLX_ENDINGS: [(&str, Slot); 3] = [
    (".lora_a", |module| &mut module.a),
    (".lora_b", |module| &mut module.b),
    (".m", |module| &mut module.magnitude),
];

/// Marks the tensors that PEFT saves for VeLoRA's backward pass and for MonteCLoRA's sampling.
const TRAINING_STATE: [&str; 2] = [".lora_velora_", ".lora_monteclora_sampler."];

/// An adapter as its folder stores it.
pub(crate) struct AdapterFile {
    pub(super) library: Library,
    /// The adapted modules, by their canonical names.
    pub(super) modules: BTreeMap<String, Module>,
}

impl AdapterFile {
    pub fn load(folder: &Path) -> Result<Self> {
        let config_path = folder.join("adapter_config.json");
        require_plain_file(&config_path)?;
        let config = AdapterConfig::read(&Config::read(config_path)?)?;
        let tensors = load_tensors(folder, config.library)?;
        let has_two_stacks = |experts: &str| {
            let inner = format!("{experts}.base_layer.lora_A.weight");
            tensors.iter().any(|tensor| tensor.name.ends_with(&inner))
        };
        let mut modules: BTreeMap<String, Module> = BTreeMap::new();
        let is_for_training = |name: &str| TRAINING_STATE.iter().any(|part| name.contains(part));
        for tensor in tensors.iter().filter(|tensor| !is_for_training(&tensor.name)) {
            let (name, slot) = split_name(tensor, config.library)?;
            let (name, pattern_key) = resolve_parameter(name, &config, has_two_stacks);
            let module = modules.entry(canonical(&name)).or_default();
            (module.rank, module.scale) = config.rank_and_scale(&pattern_key);
            if let Some(other) = slot(module).replace(tensor.clone()) {
                return Err(tensor.invalid(format!("is for the same weight as {}", other.name)));
            }
        }
        modules.values().try_for_each(|module| check_complete(module, config.is_dora))?;
        Ok(Self { library: config.library, modules })
    }

    /// A hash of everything that decides what the adapter computes.
    pub fn digest(&self) -> Digest {
        let mut hasher = blake3::Hasher::new();
        for (name, module) in &self.modules {
            for tensor in module.tensors() {
                let bytes = tensor.bytes();
                let header = (name, module.scale, &tensor.name, &tensor.shape, tensor.dtype);
                hasher.update(format!("{header:?}").as_bytes()).update(bytes);
            }
        }
        hasher.finalize().into()
    }
}

/// Reading a pipe or a device might never end.
fn require_plain_file(path: &Path) -> Result<()> {
    if fs::metadata(path).map_err(|error| Error::reading(path, error))?.is_file() {
        return Ok(());
    }
    Err(Error::model(format!("{} is not a plain file", path.display())))
}

fn load_tensors(folder: &Path, library: Library) -> Result<Vec<Tensor>> {
    let path = folder.join(match library {
        Library::Peft => "adapter_model.safetensors",
        Library::MlxLm => "adapters.safetensors",
    });
    if !path.exists() && folder.join("adapter_model.bin").exists() {
        let message = format!(
            "{} has only adapter_model.bin, a pickle; save it with safe_serialization=True",
            folder.display()
        );
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    require_plain_file(&path)?;
    let bytes = fs::read(&path).map_err(|error| Error::reading(&path, error))?;
    let tensors = Tensor::all_in(&path, bytes)?;
    if tensors.is_empty() {
        return Err(Error::model(format!("{} holds no tensors", path.display())));
    }
    Ok(tensors)
}

fn split_name(tensor: &Tensor, library: Library) -> Result<(&str, Slot)> {
    let name = tensor.name.strip_prefix("base_model.model.").unwrap_or(&tensor.name);
    let endings: &[_] = match library {
        Library::Peft => &PEFT_ENDINGS,
        Library::MlxLm => &MLX_ENDINGS,
    };
    let split = endings.iter().find_map(|(ending, slot)| Some((name.strip_suffix(ending)?, *slot)));
    split.ok_or_else(|| tensor.invalid("is no part of a LoRA or a DoRA"))
}

/// PEFT saves an adapted parameter under the name of its module, and wraps the module once more for
/// a second parameter. Returns the name of the matrix, and the name that `rank_pattern` and
/// `alpha_pattern` are matched against.
fn resolve_parameter(
    module: &str,
    config: &AdapterConfig,
    has_two_stacks: impl Fn(&str) -> bool,
) -> (String, String) {
    let is_target = |parameter: &str| {
        let name = format!(".{parameter}");
        config.parameters.iter().any(|target| name.ends_with(&format!(".{target}")))
    };
    let first_stack = |experts: &str| {
        let ungated = format!("{experts}.up_proj");
        if is_target(&ungated) { ungated } else { format!("{experts}.gate_up_proj") }
    };
    let name = match module.strip_suffix(".base_layer") {
        Some(experts) if experts.ends_with(".experts") => first_stack(experts),
        None if module.ends_with(".experts") => {
            let down = format!("{module}.down_proj");
            if has_two_stacks(module) || is_target(&down) { down } else { first_stack(module) }
        }
        _ if is_target(&format!("{module}.weight")) => {
            return (module.into(), format!("{module}.weight"));
        }
        _ => module.into(),
    };
    (name.clone(), name)
}

/// Refuses a module that lacks a factor, or whose tensors disagree with the config about DoRA.
fn check_complete(module: &Module, is_dora: bool) -> Result<()> {
    let Module { a, b, magnitude, b_bias, .. } = module;
    if let Some(tensor) = [a, b, magnitude, b_bias].into_iter().flatten().next()
        && (a.is_none() || b.is_none())
    {
        return Err(tensor.invalid("belongs to a module that lacks one of its two factors"));
    }
    match (a, magnitude, b_bias) {
        (Some(a), None, _) if is_dora => Err(a.invalid("has no magnitudes, which DoRA needs")),
        (_, Some(magnitude), _) if !is_dora => {
            Err(magnitude.invalid("is DoRA's, but adapter_config.json does not ask for DoRA"))
        }
        (_, Some(_), Some(bias)) => Err(bias.invalid("is a bias, which DoRA's factors never have")),
        _ => Ok(()),
    }
}
