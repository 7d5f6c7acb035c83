"""The class that reads a text checkpoint. Kimi K2 and some text models have none in transformers."""

from typing import Any

import torch
import transformers as hf
from common import Json
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.modeling_outputs import CausalLMOutput


class TextWithHead(hf.PreTrainedModel):
    base_model_prefix = "model"
    _supports_sdpa = True
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: hf.PreTrainedConfig) -> None:
        super().__init__(config)
        self.model = hf.AutoModel.from_config(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def from_config(cls, config: hf.PreTrainedConfig) -> "TextWithHead":
        return cls(config)

    def forward(self, input_ids: torch.Tensor, use_cache: bool) -> CausalLMOutput:
        hidden = self.model(input_ids=input_ids, use_cache=use_cache).last_hidden_state
        return CausalLMOutput(logits=self.lm_head(hidden))


class Qwen3VLForCausalLM(TextWithHead):
    config_class = hf.Qwen3VLTextConfig


class Qwen3VLMoeForCausalLM(TextWithHead):
    config_class = hf.Qwen3VLMoeTextConfig


class Qwen2VLForCausalLM(TextWithHead):
    config_class = hf.Qwen2VLTextConfig


class Qwen25VLForCausalLM(TextWithHead):
    config_class = hf.Qwen2_5_VLTextConfig


class GlmOcrForCausalLM(TextWithHead):
    config_class = hf.GlmOcrTextConfig


class Glm5NextForCausalLM(TextWithHead):
    config_class = hf.Glm5NextTextConfig


class MuseGlimmerForCausalLM(TextWithHead):
    config_class = hf.MuseGlimmerTextConfig

    def forward(self, input_ids: torch.Tensor, use_cache: bool) -> CausalLMOutput:
        logits = super().forward(input_ids, use_cache).logits * self.config.output_multiplier
        cap = self.config.final_logit_softcapping
        return CausalLMOutput(logits=cap * torch.tanh(logits / cap))


class KimiK2Config(hf.DeepseekV3Config):
    """Kimi K2's checkpoints bring DeepSeek V3's code under a name of their own."""

    model_type = "kimi_k2"


class KimiK2ForCausalLM(hf.DeepseekV3ForCausalLM):
    config_class = KimiK2Config


hf.AutoConfig.register("kimi_k2", KimiK2Config)
hf.AutoModelForCausalLM.register(KimiK2Config, KimiK2ForCausalLM)
register_checkpoint_conversion_mapping("kimi_k2", get_checkpoint_conversion_mapping("deepseek_v3"))


def causal_class(config: Json) -> Any:
    own = {
        "glm5_next_text": Glm5NextForCausalLM,
        "glm_ocr_text": GlmOcrForCausalLM,
        "muse_glimmer_text": MuseGlimmerForCausalLM,
        "qwen2_vl_text": Qwen2VLForCausalLM,
        "qwen2_5_vl_text": Qwen25VLForCausalLM,
        "qwen3_vl_text": Qwen3VLForCausalLM,
        "qwen3_vl_moe_text": Qwen3VLMoeForCausalLM,
        "mistral4": hf.AutoModelForImageTextToText,
    }
    return own.get(config["model_type"], hf.AutoModelForCausalLM)
