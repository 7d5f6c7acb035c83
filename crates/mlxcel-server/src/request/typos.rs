//! Tells a misspelt name from an unknown one.

/// Whether `name` is likely a typo for `known`.
pub fn is_typo_of(name: &str, known: &str) -> bool {
    if name.len() > 2 * known.len() {
        return false;
    }
    let plain = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
    let sorted = |name: &str| {
        let mut letters: Vec<char> = name.trim_end_matches('s').chars().collect();
        letters.sort_unstable();
        letters
    };
    let (name, known) = (plain(name), plain(known));
    let distance = strsim::osa_distance(&name, &known);
    // Short names are often one letter apart without a typo: `step` and `stop`, `idx` and `id`.
    match known.len() {
        0..=2 => distance == 0,
        3..=5 => distance == 0 || distance == 1 && sorted(&name) == sorted(&known),
        6..=10 => distance <= 1,
        _ => distance <= 2,
    }
}
