//! Which arithmetic a model's states are made by. States of another must not be mixed with them.
//!
//! `tests/end_to_end/server/engine/stored_state.rs` fails when a family's state changes and this does not.

use mlxcel_core::Config;
use serde_json::{Map, Value};

/// Change it when the states of all families change. It does not follow the crate's version, so that
/// an upgrade keeps the prefixes that are still right.
const OF_ALL_FAMILIES: &str = "0.1.0";

/// By `model_type`. Add a family, or raise its number, when it computes any state otherwise.
const BY_FAMILY: &[(&str, u32)] = &[];

/// Of the model's family, and of each family that it has a part of, such as a vision model's text.
pub(crate) fn revision(config: &Config) -> String {
    describe(config.fields(), BY_FAMILY)
}

fn describe(config: &Map<String, Value>, by_family: &[(&str, u32)]) -> String {
    let own = by_family.iter().filter(|(family, _)| mentions(config, family));
    own.fold(OF_ALL_FAMILIES.into(), |all, (family, number)| format!("{all}, {family} {number}"))
}

fn mentions(config: &Map<String, Value>, family: &str) -> bool {
    config.get("model_type").is_some_and(|own| own == family)
        || config.values().filter_map(Value::as_object).any(|part| mentions(part, family))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_revision_reaches_the_models_that_have_a_part_of_that_family_and_no_others() {
        let config = json!({"model_type": "llava", "text_config": {"model_type": "llama"}});
        let with = |by_family| describe(config.as_object().unwrap(), by_family);
        assert_eq!(with(&[("qwen3", 1)]), with(&[]));
        let all = [&[][..], &[("llama", 1)], &[("llama", 2)], &[("llava", 1)]].map(with);
        assert_eq!(std::collections::HashSet::from(all).len(), 4);
    }
}
