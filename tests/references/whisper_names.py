"""mlx-whisper's names for the sizes and the tensors of a transformers checkpoint."""

import json
from pathlib import Path

import mlx.core as mx

PARTS = {
    "layers": "blocks",
    "self_attn": "attn",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn": "cross_attn",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp1",
    "fc2": "mlp2",
    "embed_tokens": "token_embedding",
}
WHOLE = {
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "decoder.embed_positions.weight": "decoder.positional_embedding",
}
SIZES = {
    "n_mels": "num_mel_bins",
    "n_audio_ctx": "max_source_positions",
    "n_audio_state": "d_model",
    "n_audio_head": "encoder_attention_heads",
    "n_audio_layer": "encoder_layers",
    "n_vocab": "vocab_size",
    "n_text_ctx": "max_target_positions",
    "n_text_state": "d_model",
    "n_text_head": "decoder_attention_heads",
    "n_text_layer": "decoder_layers",
}


def renamed(name: str) -> str:
    name = ".".join(PARTS.get(part, part) for part in name.split(".")[1:])
    for old, new in WHOLE.items():
        name = name.replace(old, new)
    return name


def in_mlx_whisper(source: Path) -> tuple[dict[str, int], dict[str, mx.array]]:
    """Its convolutions have their channels last, and it stores no positions for the encoder."""
    config = json.loads((source / "config.json").read_text())
    stored = mx.load(str(source / "model.safetensors"))
    del stored["model.encoder.embed_positions.weight"]
    tensors = {
        renamed(name): value.swapaxes(1, 2) if value.ndim == 3 else value for name, value in stored.items()
    }
    return {name: config[usual] for name, usual in SIZES.items()}, tensors
