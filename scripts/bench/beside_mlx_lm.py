"""Print every measure that stands beside mlx-lm, with its samples. scripts/mac-report runs it."""

import sys
import traceback

from harness import WORK
from measures import MEASURES


def main() -> int:
    WORK.mkdir(parents=True, exist_ok=True)
    status = 0
    for measure in (one for one in MEASURES if one.device == "metal"):
        print(measure.title, flush=True)
        try:
            for row in measure.take():
                print(f"  {row.title}: {row.ratio:.3g} times {row.against}")
                for side, samples in [("mlxcel", row.ours), (row.against, row.baseline)]:
                    print(f"    {side}:", *(f"{sample:.4g}" for sample in samples), row.unit, flush=True)
        except Exception:
            traceback.print_exc()
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
