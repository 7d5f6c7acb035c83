"""Decode with mlx-lm as it would on Metal, under the counter that scripts/count_dispatches.py preloads.

Standard input is a JSON list of runs: a model's folder, prompts, a number of tokens and the counter's log.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models import gated_delta, ssm
from mlx_lm.utils import load_model


def one_dispatch(
    inputs: list[Any], output_shapes: list[Any], output_dtypes: list[Any], **_: Any
) -> list[mx.array]:
    """Stands in for a custom Metal kernel, which copies any input that is not contiguous. It gives zeros."""
    zeros = [mx.zeros(shape, dtype) for shape, dtype in zip(output_shapes, output_dtypes, strict=True)]
    log = os.environ.pop("DISPATCH_LOG")
    mx.eval(zeros)
    os.environ["DISPATCH_LOG"] = log
    first = mx.abs(mx.depends(zeros[0], [mx.contiguous(x) for x in inputs]))
    return [first, *(mx.depends(other, [first]) for other in zeros[1:])]


def delta_rule(*operands: Any) -> list[mx.array]:
    _, _, values, _, _, state, _ = operands
    inputs = [operand for operand in operands if operand is not None]
    return one_dispatch(inputs, [values.shape, state.shape], [values.dtype, state.dtype])


def scan(x: mx.array, *operands: Any, **options: Any) -> Any:
    is_decoding = x.shape[1] == 1 and operands[6] is not None
    return (
        ssm.ssm_update_kernel(x, *operands) if is_decoding else scan_with_operations(x, *operands, **options)
    )


# On a CPU, mlx-lm turns to these in place of its two kernels.
scan_with_operations = ssm.ssm_attn
gated_delta.gated_delta_ops, ssm.ssm_attn, ssm._ssm_kernel = delta_rule, scan, one_dispatch

for folder, prompts, tokens, log in json.load(sys.stdin):
    os.environ["DISPATCH_LOG"] = log
    model, _ = load_model(Path(folder))
    if len(prompts) == 1:
        list(generate_step(mx.array(prompts[0]), model, max_tokens=tokens))
        continue
    generator = BatchGenerator(model, prefill_batch_size=len(prompts))
    generator.insert(prompts, [tokens] * len(prompts))
    while generator.next_generated():
        pass
    generator.close()
