"""The step of make_mlx_vlm.py that needs mlx-vlm: its own `convert`, at 4 bits in groups of 32."""

import argparse
import json
from pathlib import Path

from mlx_vlm.convert import convert
from mlx_vlm.models import fastvlm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--quantize-tower", action="store_true")
    parser.add_argument("--fastvit", type=json.loads, help="the tower's layers and embed_dims")
    args = parser.parse_args()
    if args.fastvit:
        # mlx-vlm has the published tower's sizes as constants, which no config can change.
        fastvlm.VisionConfig.layers = args.fastvit["layers"]
        fastvlm.VisionConfig.embed_dims = args.fastvit["embed_dims"]
    convert(
        str(args.source),
        str(args.out),
        quantize=True,
        q_group_size=32,
        q_bits=4,
        quant_predicate=(lambda *_: True) if args.quantize_tower else None,
    )


if __name__ == "__main__":
    main()
