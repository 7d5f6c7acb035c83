//! Writes LaTeX as MathML.

use std::sync::LazyLock;

use math_core::{LatexToMathML, MathCoreConfig, MathDisplay};

/// A longer formula stays text. This also bounds how deeply one can nest.
pub(super) const MAX_FORMULA_BYTES: usize = 4096;

/// Commands that models write and the converter lacks. Each uses its argument once, so that nesting
/// cannot multiply the work.
const MACROS: [(&str, &str); 2] = [
    ("boxed", r"\begin{array}{|c|}\hline\displaystyle #1\end{array}"),
    ("substack", r"\begin{subarray}{c}#1\end{subarray}"),
];

static CONVERTER: LazyLock<LatexToMathML> = LazyLock::new(|| {
    let macros = MACROS.iter().map(|&(name, body)| (name.into(), body.into())).collect();
    LatexToMathML::new(MathCoreConfig { macros, ..MathCoreConfig::default() }).unwrap_or_default()
});

pub(super) fn to_mathml(latex: &str, display: MathDisplay) -> Option<String> {
    if latex.len() > MAX_FORMULA_BYTES {
        return None;
    }
    let latex = latex.replace("{split}", "{aligned}").replace(r"\mbox{", r"\text{");
    Some(CONVERTER.convert_with_local_state(&latex, display).ok()?.mathml)
}
