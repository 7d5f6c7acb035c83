//! Granite's residual multiplier, which `f16` applies otherwise than the wider types do.

use mlxcel_core::Precision;

use crate::support::*;

#[test]
fn f16_agrees_with_f32_even_where_the_stream_is_near_its_limit() {
    for multiplier in [1.5, 30_000.0] {
        let folder =
            edited("granite-other", |config| config["embedding_multiplier"] = multiplier.into());
        for kernels in BOTH_KERNELS {
            let [half, exact] = [Precision::F16, Precision::F32].map(|precision| {
                let model = try_load(folder.path(), precision, kernels).unwrap();
                full_logits(model.as_ref(), &prompt(20))
            });
            let error = difference(&half, &exact);
            assert!(error < 0.05, "{multiplier} {kernels:?}: off by {error}");
        }
    }
}
