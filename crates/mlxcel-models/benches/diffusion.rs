//! The end-of-thinking boost against a loop that waits at each position, and a step against one
//! with full logits.

mod support;

use criterion::Criterion;
use mlx_rs::{Array, ops, transforms};
use mlxcel_core::backend::ops::{narrow, overwrite, token_row};
use mlxcel_core::generate::{
    EndThinkBoost, Generation, Options, Request, SchedulerConfig, apply_end_think_logit_boost,
};
use mlxcel_core::{Cache, KernelChoice};
use serde_json::json;
use support::random::random_model;
use support::{Result, compare};

const MASK: u32 = 5;
const END_THINK: [u32; 3] = [7, 8, 9];
const BLOCK: i32 = 32;
const VOCABULARY: i32 = 155_136;

/// The boost of the last block of one row, with the device asked about each position in turn.
fn boost_per_position(logits: &Array, tokens: &Array) -> Result<Array> {
    let length = tokens.dim(1);
    let holds = |start: i32, wanted: &[u32]| -> Result<bool> {
        Ok(narrow(tokens, 1, start..start + wanted.len() as i32)?
            .eq(token_row(wanted))?
            .all(None)?
            .try_item_exact()?)
    };
    for start in 0..=length - END_THINK.len() as i32 {
        if holds(start, &END_THINK)? {
            return Ok(logits.clone());
        }
    }
    for position in length - BLOCK..length {
        if !holds(position, &[MASK])? {
            continue;
        }
        let mut matched = END_THINK.len() - 1;
        while matched > 0 && !holds(position - matched as i32, &END_THINK[..matched])? {
            matched -= 1;
        }
        let entry = (position - (length - BLOCK)) * logits.dim(2) + END_THINK[matched] as i32;
        let (flat, amount) =
            (logits.reshape(&[-1])?, 100.0 * ((position + 1) as f32 / length as f32).powi(3));
        let boosted = narrow(&flat, 0, entry..entry + 1)?.add(Array::from_f32(amount))?;
        return Ok(overwrite(&flat, 0, entry, &boosted)?.reshape(logits.shape())?);
    }
    Ok(logits.clone())
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    let boost = EndThinkBoost::new(END_THINK.into(), 100.0, 3.0)?;
    // At the real vocabulary, both versions also pay for one copy of the block's logits.
    for (length, vocabulary) in [(2048, 1024), (4096, 1024), (4096, VOCABULARY)] {
        let start = length - BLOCK as usize;
        let tokens = token_row(&[vec![1; start], vec![MASK; BLOCK as usize]].concat());
        let logits = ops::zeros::<f32>(&[1, BLOCK, vocabulary])?;
        let boosted = |side| match side {
            0 => Ok(apply_end_think_logit_boost(&logits, &tokens, MASK, start, 0..length, &boost)?),
            _ => boost_per_position(&logits, &tokens),
        };
        assert!(
            boosted(0)?.subtract(boosted(1)?)?.abs()?.max(None)?.try_item_exact::<f32>()? < 1e-4
        );
        compare(
            &mut criterion,
            &format!("boost {length} {vocabulary}"),
            ["batched", "per position"],
            |side| Ok(boosted(side)?.eval()?),
        );
    }

    let model = random_model(json!({
        "model_type": "illada", "hidden_size": 1024, "intermediate_size": 3584, "vocab_size": VOCABULARY,
        "num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 2, "mask_token_id": MASK,
    }))?;
    let (prompt, mut options) = (vec![1; 2048 - BLOCK as usize], Options::default());
    options.end_think = Some(boost.clone());
    let kernels = KernelChoice::from_env()?;
    let canvas = token_row(&[&prompt[..], &[MASK; BLOCK as usize]].concat());
    compare(&mut criterion, "step", ["block", "full logits"], |side| {
        if side == 0 {
            // The first event follows the first step.
            let config = SchedulerConfig { kernels, ..SchedulerConfig::default() };
            Generation::with_config(
                model.as_ref(),
                &mut Cache::new(),
                Request::new(&prompt, &options),
                config,
            )?
            .next()
            .transpose()?;
            return Ok(());
        }
        let all = model.forward(&canvas, &mut Cache::new())?;
        let block = narrow(&all, 1, prompt.len() as i32..canvas.dim(1))?;
        let boosted = apply_end_think_logit_boost(
            &block,
            &canvas,
            MASK,
            prompt.len(),
            prompt.len()..2048,
            &boost,
        )?;
        Ok(transforms::eval([&all, &ops::indexing::argmax_axis(boosted, -1, false)?])?)
    });
    criterion.final_summary();
    Ok(())
}
