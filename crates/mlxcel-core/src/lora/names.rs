//! One spelling for each module, since an adapter and its base may come from different libraries.

const WRAPPERS: [&str; 5] = ["base_model", "model", "language_model", "text_model", "backbone"];

pub(super) fn canonical(module: &str) -> String {
    let mut parts: Vec<&str> = Vec::new();
    let mut previous = "";
    for part in module.split('.').skip_while(|part| WRAPPERS.contains(part)) {
        let is_expert = parts.contains(&"experts");
        let parent = std::mem::replace(&mut previous, part);
        if parent == "block_sparse_moe" && matches!(part, "input_linear" | "output_linear") {
            parts.push("experts");
        }
        parts.push(match part {
            "layer" if parent == "router" => continue,
            "switch_glu" => continue,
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
        });
    }
    parts.join(".")
}
