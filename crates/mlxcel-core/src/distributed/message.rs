//! A message as bytes: a safetensors file, whose metadata holds the plan.

use std::collections::HashMap;
use std::fmt::Display;

use mlx_rs::{Array, Dtype, transforms};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use super::pass::{Pass, Shape};
use crate::cache::Edit;
use crate::{Error, Result};

const PLAN: &str = "plan";
const HIDDEN: &str = "hidden";
const LAYER_INPUTS: &str = "layer_inputs";
const IDS: &str = "ids";
const TYPES: [(Dtype, safetensors::Dtype); 4] = [
    (Dtype::Uint32, safetensors::Dtype::U32),
    (Dtype::Float32, safetensors::Dtype::F32),
    (Dtype::Float16, safetensors::Dtype::F16),
    (Dtype::Bfloat16, safetensors::Dtype::BF16),
];

pub(super) struct Message {
    /// The edits to replay on the cache before the pass.
    pub edits: Vec<Edit>,
    pub pass: Option<Pass>,
}

impl Message {
    /// Waits for the device to compute the pass's arrays, and `state` with them.
    pub fn encode<'a>(&self, state: impl IntoIterator<Item = &'a Array>) -> Result<Vec<u8>> {
        let arrays = self.named_arrays();
        let as_bytes = |(_, array): &(_, &Array)| array.contiguous()?.view_dtype(Dtype::Uint8);
        let bytes = arrays.iter().map(as_bytes).collect::<Result<Vec<_>, _>>()?;
        let mut outputs: Vec<&Array> = state.into_iter().collect();
        outputs.extend(&bytes);
        transforms::eval(outputs)?;

        let mut tensors = Vec::new();
        for ((name, array), bytes) in arrays.iter().zip(&bytes) {
            let known = TYPES.into_iter().find(|(dtype, _)| *dtype == array.dtype());
            let (_, dtype) =
                known.ok_or_else(|| malformed(format!("{name} has an unknown type")))?;
            let shape = array.shape().iter().map(|&size| size as usize).collect();
            let view = TensorView::new(dtype, shape, bytes.try_as_slice().map_err(malformed)?);
            tensors.push((name, view.map_err(malformed)?));
        }
        let plan = (&self.edits, self.pass.as_ref().map(|pass| &pass.shape));
        let plan = serde_json::to_string(&plan).map_err(malformed)?;
        safetensors::serialize(tensors, Some(HashMap::from([(PLAN.into(), plan)])))
            .map_err(malformed)
    }

    /// No sequence of the pass may be longer than `max_tokens`.
    pub fn decode(bytes: &[u8], max_tokens: usize) -> Result<Self> {
        let (_, header) = SafeTensors::read_metadata(bytes).map_err(malformed)?;
        let plan = header.metadata().as_ref().and_then(|metadata| metadata.get(PLAN));
        let (edits, shape): (_, Option<Shape>) =
            serde_json::from_str(plan.map_or("", String::as_str)).map_err(malformed)?;
        let Some(shape) = shape else {
            return Ok(Self { edits, pass: None });
        };
        let tensors = SafeTensors::deserialize(bytes).map_err(malformed)?;
        let array = |name: &str| tensors.tensor(name).ok().map(to_array).transpose();
        let pass = Pass {
            hidden: array(HIDDEN)?,
            layer_inputs: array(LAYER_INPUTS)?,
            ids: array(IDS)?,
            shape,
        };
        pass.check(max_tokens)?;
        Ok(Self { edits, pass: Some(pass) })
    }

    fn named_arrays(&self) -> Vec<(&'static str, &Array)> {
        let Some(pass) = &self.pass else {
            return Vec::new();
        };
        let arrays = [(HIDDEN, &pass.hidden), (LAYER_INPUTS, &pass.layer_inputs), (IDS, &pass.ids)];
        arrays.into_iter().filter_map(|(name, array)| Some((name, array.as_ref()?))).collect()
    }
}

fn to_array(tensor: TensorView) -> Result<Array> {
    let bytes = tensor.data();
    let known = TYPES.into_iter().find(|(_, stored)| *stored == tensor.dtype());
    match (known, tensor.shape(), i32::try_from(bytes.len())) {
        (Some((dtype, _)), &[sets, rows, _], Ok(len @ 1..)) => {
            let shape = [sets as i32, rows as i32, len / (sets * rows) as i32];
            Ok(Array::from_slice(bytes, &shape).view_dtype(dtype)?)
        }
        _ => Err(malformed(format!("it has {} of shape {:?}", tensor.dtype(), tensor.shape()))),
    }
}

fn malformed(cause: impl Display) -> Error {
    Error::input(format!("a message between hosts is malformed: {cause}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::SequenceId;
    use crate::step::Segment;

    const MAX_TOKENS: usize = 100;

    fn message() -> Message {
        let segment = Segment { expected_len: 12, ..Segment::new(SequenceId::new(3), 10, 2) };
        let floats = |shape: &[i32]| {
            let values = (0..shape.iter().product()).map(|value: i32| value as f32);
            Some(Array::from_iter(values, shape).as_dtype(Dtype::Bfloat16).unwrap())
        };
        let pass = Pass {
            shape: Shape { segments: vec![segment], width: 4, is_narrowed: false },
            hidden: floats(&[1, 2, 4]),
            layer_inputs: floats(&[3, 2, 1]),
            ids: Some(Array::from_slice(&[7_u32, 9], &[1, 2, 1])),
        };
        Message { edits: vec![Edit::Remove(SequenceId::new(2))], pass: Some(pass) }
    }

    #[test]
    fn a_message_arrives_as_it_was_sent() {
        let sent = message();
        let received = Message::decode(&sent.encode([]).unwrap(), MAX_TOKENS).unwrap();
        assert_eq!(received.edits, sent.edits);
        assert_eq!(received.named_arrays().len(), 3);
        for ((_, got), (_, want)) in received.named_arrays().into_iter().zip(sent.named_arrays()) {
            assert!(got.dtype() == want.dtype() && got.eq_values(want).unwrap());
        }
        assert_eq!(received.pass.unwrap().shape, sent.pass.unwrap().shape);
    }

    #[test]
    fn every_length_must_agree_with_the_arrays_and_the_limit() {
        let changes: [fn(&mut Shape); 9] = [
            |shape| shape.width = 5,
            |shape| shape.is_narrowed = true,
            |shape| shape.segments.clear(),
            |shape| shape.segments[0].length = 3,
            |shape| shape.segments[0].wanted = 1..3,
            |shape| shape.segments[0].position = MAX_TOKENS - 1,
            |shape| shape.segments[0].position = usize::MAX,
            |shape| shape.segments[0].draft_tokens = MAX_TOKENS + 1,
            |shape| shape.segments[0].expected_len = MAX_TOKENS + 1,
        ];
        for (index, change) in changes.into_iter().enumerate() {
            let mut message = message();
            change(&mut message.pass.as_mut().unwrap().shape);
            assert!(Message::decode(&message.encode([]).unwrap(), MAX_TOKENS).is_err(), "{index}");
        }
    }

    proptest! {
        #![proptest_config(Config {
            cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
        })]

        #[test]
        fn a_damaged_message_is_refused_or_has_the_rows_that_it_names(
            place: prop::sample::Index,
            byte in prop_oneof![any::<u8>(), b'0'..=b'9'],
        ) {
            let mut bytes = message().encode([]).unwrap();
            let place = place.index(bytes.len());
            prop_assert!(Message::decode(&bytes[..place], MAX_TOKENS).is_err());
            bytes[place] = byte;
            if let Ok(Message { pass: Some(pass), .. }) = Message::decode(&bytes, MAX_TOKENS) {
                let rows = pass.rows().unwrap();
                prop_assert_eq!(rows.shape(), [1, pass.shape.segments[0].length as i32, 4]);
            }
        }
    }
}
