#!/usr/bin/env python3
"""Write tiny random checkpoints of every family, each with the results it must give.

    make.py OUT_DIR [--seed N] [--mlx-python PYTHON] [NAME ...]

Expected values come from Hugging Face transformers in float32 (from mlx-lm for the
*-mlx* folders, which need --mlx-python: an interpreter that has mlx-lm).
Needs: torch, torchvision, transformers 5, timm, pillow.
"""

import argparse
import json
import shutil
import subprocess
from copy import deepcopy
from pathlib import Path

import families
import torch
import transformers as hf
from llada import make_diffusion
from recipes import RECIPES
from text import make_text
from vision import make_vision


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mlx-python")
    args = parser.parse_intermixed_args()
    torch.set_grad_enabled(False)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for name in args.names or [*families.TEXT, *families.VISION, *RECIPES, "llada", "illada"]:
        folder = args.out / name
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(args.seed + (RECIPES[name].seed if name in RECIPES else 0))
        if name in families.TEXT:
            make_text(deepcopy(families.TEXT[name]), folder)
        elif name in families.VISION:
            make_vision(name, deepcopy(families.VISION[name]), folder)
        elif name in RECIPES:
            RECIPES[name].make(folder)
        else:
            make_diffusion(name, folder)
        converted = RECIPES[name].converted if name in RECIPES else name in families.MLX_CONVERTED
        if args.mlx_python and converted:
            subprocess.run([args.mlx_python, Path(__file__).with_name("make_mlx.py"), folder], check=True)
        print(name, [len(c["expect"]["token_ids"]) for c in json.loads((folder / "cases.json").read_text())])


if __name__ == "__main__":
    main()
