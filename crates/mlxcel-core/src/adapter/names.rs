//! One spelling for each module, since an adapter and its base may come from different libraries.

const WRAPPERS: [&str; 5] = ["base_model", "model", "language_model", "text_model", "backbone"];

pub(super) fn canonical(module: &str) -> String {
    let mut parts: Vec<&str> = Vec::new();
    for part in module.split('.').skip_while(|part| WRAPPERS.contains(part)) {
        let is_expert = parts.contains(&"experts");
        parts.push(match part {
            "switch_glu" => continue,
            "block_sparse_moe" => "mlp",
            "switch_mlp" => "experts",
            "w1" => "gate_proj",
            "w2" => "down_proj",
            "w3" => "up_proj",
            "fc1" if is_expert => "up_proj",
            "fc2" if is_expert => "down_proj",
            other => other,
        });
    }
    parts.join(".")
}
