"""Print mlxcel's speeds beside mlx-lm's, for batches of 1, 8 and 32. scripts/mac-report runs it."""

from measures.batches import mlx_lm_batches

if __name__ == "__main__":
    for row in mlx_lm_batches():
        print(f"{row.title}: {row.ratio:.3g} times mlx-lm's speed")
        for side, samples in [("mlxcel", row.ours), ("mlx-lm", row.baseline)]:
            print(f"    {side}, tokens/s:", *(f"{sample:.1f}" for sample in samples), flush=True)
