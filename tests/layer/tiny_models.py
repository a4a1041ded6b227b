"""A tiny model of each MoE family in the installed transformers, shrunk from its default config."""

import copy
import re
from pathlib import Path

import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.models.auto import configuration_auto, modeling_auto

E, K, H, INNER, LAYER, LAYERS = 8, 2, 64, 16, 1, 2
_HEADS = "IMAGE_TEXT_TO_TEXT MULTIMODAL_LM CAUSAL_LM SEQ_TO_SEQ_CAUSAL_LM TOKEN_CLASSIFICATION"
_MOE_CLASS = re.compile(rb"\nclass \w+(Experts|MoE|Moe)\(")


def _find_families():
    """A family is a folder of `transformers.models`. Gives its whole model's type and class."""
    paths = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    folders = {path.parent.name for path in paths if _MOE_CLASS.search(path.read_bytes())}
    folders.add("kimi_k25")  # a wrapper, whose text model is of another family
    found = {}
    for head in [*_HEADS.split(), "BACKBONE"]:
        for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES").items():
            own = configuration_auto.model_type_to_module_name(model_type)
            # Some folders hold only a config, for the model of another.
            home = transformers._class_to_module.get(name, "").split(".")[1:2]
            if folders & {own, *home} and (own not in found or model_type == own != found[own][0]):
                found[own] = model_type, name
    return dict(sorted(({name: (name, None) for name in folders} | found).items()))


MODELS = _find_families()

# The first pattern that matches the whole name of an integer field gives its value.
_SIZES = {
    "(text_|out_|thinker_)?hidden_size|d_model|adapter_(in|input|out)_(dim|size)": H,
    "(moe_)?num_(local_)?experts|n_routed_experts": E,
    "num_experts_per_tok(en)?|moe_(topk|top_k|k)|top_k_experts": K,
    "(n|num|moe_num)_shared_experts": 2,
    "n_group|num_expert_group": 4,
    "topk_group": 2,
    "(moe_)?share.*(intermediate_size|dim)": 40,
    "moe_intermediate_size": INNER,
    ".*intermediate_size.*|.*ffn_(hidden_size|dim)|d_ff|mlp_dim": 24,
    "(num_hidden|n|num|encoder|decoder|num_decoder)_layers|depth": LAYERS,
    "first_k_dense_replace|num_dense_layers": 1,
    "index(er)?_.*heads": 1,
    ".*_heads|.*_rank": 4,
    ".*head_dim|kv_channels": 16,
    ".*vocab_size.*|.*(projector|projection|output|embed).*_(size|dim)|.*codebook_(size|dim)": 32,
    "decoder_dim|part_features": 16,
    ".*_token_id": 0,
}
_SCALE = re.compile(".*route[dr]?_scal(e|ing_factor)")
_MROPE = {"rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_GEMMA_VISION = {"model_type": "gemma4_vision", "hidden_size": H, "intermediate_size": INNER}
_GEMMA_VISION |= {"num_hidden_layers": 1, "position_embedding_size": 32}
_QSA = {"text_config.indexer_budget": 8, "text_config.indexer_compress_ratio": 4}
_OCR = {"text_config.topk_method": "group_limited_greedy"}
_OCR |= {"vision_config.sam_config.downsample_channels": [8, 8]}
# What a family's defaults leave out, or do not let shrink. Dots lead into nested configs.
_SPECIAL = {
    "dbrx": {"attn_config.rope_theta": 1e4},
    "deepseek_ocr2": _OCR,
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"], "n_shared_experts": 1},
    "diffusion_gemma": {"vision_config": _GEMMA_VISION},
    "doge": {"is_moe": True, "num_experts": 16},
    "ernie4_5_vl_moe": {
        "text_config.moe_intermediate_size": [INNER, INNER],
        "text_config.rope_parameters": _MROPE,
    },
    "gemma4": {"text_config.enable_moe_block": True},
    "glm5_next": {"text_config.qk_rope_head_dim": 0},
    "hy_v4_vl": {"text_config.rope_parameters": _MROPE},
    "inkling": {"vision_config.patch_size": 2, "vision_config.n_layers": 3},
    "jamba": {"attn_layer_period": 1, "attn_layer_offset": 0},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "muse_spark": {"audio_config.num_hidden_layers": 4, "audio_config.hidden_sizes": [8] * 4},
    "nllb_moe": {"encoder_sparse_step": 2},
    "qwen3_omni_moe": {
        "talker_config.text_config.shared_expert_intermediate_size": 40,
        "talker_config.spatial_merge_size": 2,
    },
    "qwen4_exp": _QSA,
    "switch_transformers": {"num_sparse_encoder_layers": 1},
    "unlimited_ocr": _OCR,
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config):
    values = {}
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            values[key] = _shrunk(value) | {"model_type": value.model_type}
        elif _SCALE.fullmatch(key):
            values[key] = 1.75  # the default of many is 1, which would hide its loss
        elif key == "mlp_layer_types":
            values[key] = ["dense", "sparse"]
        elif key == "mlp_only_layers":
            values[key] = [0]
        elif value is None or type(value) is int:
            values |= next(({key: v} for p, v in _SIZES.items() if re.fullmatch(p, key)), {})
    return values


def parent_of(values, path):
    """The nested object that holds a dotted path's field, and that field's name."""
    *outer, key = path.split(".")
    for name in outer:
        values = values[name]
    return values, key


def tiny_config(family, changes=None):
    cls = transformers.CONFIG_MAPPING[MODELS[family][0]]
    values = _shrunk(cls())
    for path, value in (_SPECIAL.get(family, {}) | (changes or {})).items():
        parent, key = parent_of(values, path)
        parent[key] = copy.deepcopy(value)
    return cls(**values)


def build(family, config, experts="eager"):
    """Its weights are not initialised."""
    cls = getattr(transformers, MODELS[family][1])
    with no_init_weights():
        return cls._from_config(config, experts_implementation=experts).eval()


def random_model(family, changes=None):
    """Biases are not zero, and some values pass a clamp at 7."""
    model = build(family, tiny_config(family, changes))
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(std=0.5 if "gate_up" in name else 0.15)
    return model


class Block(torch.nn.Module):
    """A decoder layer's MoE block, with the shared expert that Granite keeps beside it."""

    def __init__(self, layer):
        super().__init__()
        self.block = next((part for part in layer.children() if hasattr(part, "experts")), None)
        self.beside = getattr(layer, "shared_mlp", None)

    @torch.no_grad()
    def forward(self, x):
        out = self.block(x[None].clone())
        out = (out[0] if isinstance(out, tuple) else out)[0]
        return out + self.beside(x) if self.beside else out


def text_layer(model):
    """Layer `LAYER` of the text model."""
    pattern = re.compile(rf"(thinker\.)?(model|transformer)\.(language_model\.)?\w+\.{LAYER}")
    (layer,) = (part for name, part in model.named_modules() if pattern.fullmatch(name))
    return layer
