//! Any damage to a config gives a model that runs or an error, and never a panic.

use mlxcel_core::generate::Generation;
use mlxcel_core::{Cache, Config, ErrorKind, KernelChoice, Precision, Result, Weights};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::support::*;

fn measure_and_run(name: &str, config: &Config) -> Result<()> {
    mlxcel_models::load(config, &Weights::blueprint(config, Precision::Auto, KernelChoice::Auto)?)?;
    let model = mlxcel_models::load(
        config,
        &Weights::open(fixture(name), config, Precision::Auto, KernelChoice::Auto)?,
    )?;
    Generation::new(model.as_ref(), &mut Cache::new(), &prompt(5), &up_to(2))?
        .try_for_each(|event| event.map(drop))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 1500,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_field_is_survived_or_refused(
        name in select([table(), DIFFUSION.map(String::from).to_vec()].concat()),
        field: Index,
        value in select(json!([null, 0, 1, 3, -1, 0.5, 1e-40, 4096, 4194304, 1e19, true, "", "x",
            [], [0], [1, 2, 3], {}, {"factor": 0}]).as_array().unwrap().clone()),
    ) {
        let original = Config::read(fixture(&name).join("config.json")).unwrap();
        let key = *field.get(&original.keys().collect::<Vec<_>>());
        if let Err(error) =
            measure_and_run(&name, &original.with_fields(Value::from_iter([(key, value)])))
        {
            prop_assert!(error.kind() != ErrorKind::Backend, "{key}: {error}");
        }
    }
}
