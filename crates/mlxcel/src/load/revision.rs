//! The revision of a model's arithmetic. Stored states and a batch's records are tied to it, so that
//! results of different arithmetic are never mixed.
//!
//! `tests/end_to_end/server/engine/stored_state.rs` fails when a family's state changes and its revision does not.

use mlxcel_core::Config;
use serde_json::{Map, Value};

/// Change this when the states of all families change. It does not follow the crate's version, so that
/// an upgrade keeps the prefixes that are still right.
const OF_ALL_FAMILIES: &str = "0.1.0";

/// By `model_type`. Add a family, or raise its number, when its states change.
const BY_FAMILY: &[(&str, u32)] = &[];

/// The revision of the model's family, and of each family within it, such as a vision model's text model.
pub(crate) fn revision(config: &Config) -> String {
    describe(config.fields(), BY_FAMILY)
}

fn describe(config: &Map<String, Value>, by_family: &[(&str, u32)]) -> String {
    let revised = by_family.iter().filter(|(family, _)| mentions(config, family));
    revised
        .fold(OF_ALL_FAMILIES.into(), |all, (family, number)| format!("{all}, {family} {number}"))
}

fn mentions(config: &Map<String, Value>, family: &str) -> bool {
    config.get("model_type").is_some_and(|name| name == family)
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
