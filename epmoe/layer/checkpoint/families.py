"""The model families, by their properties. A new one is a line of `FAMILIES`.

Each line says what transformers' own block computes. `tests/layer/test_families.py` compares them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Choice:
    """A field of config.json, and what each of its values means. The first is the default."""

    key: str
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Gate:
    """An `Activation`. Each parameter is a constant, or names the field with it."""

    name: str
    parameters: Mapping[str, Any] = field(default_factory=dict)


_SWIGLU = Gate("swiglu")
_HIDDEN_ACT = Choice(
    "hidden_act", {"silu": _SWIGLU, "swish": _SWIGLU, "gelu_pytorch_tanh": Gate("geglu")}
)


@dataclass(frozen=True)
class Family:
    """The defaults describe Mixtral with Qwen's `moe_intermediate_size`.

    A property's value is a constant, or a string that names the field of config.json with it.
    """

    scoring: str | Choice = "softmax"  # as `route` names it
    renormalize: bool | str = True
    scale: float | str = 1.0
    # How `n_group` groups are ranked. "topk_method" is that field's choice of "best" or none.
    groups: Literal["two_best", "topk_method"] | None = None
    shared_experts: int | str = 0  # side by side in one MLP
    averaged: bool | str = False  # the block returns (routed + shared) / 2
    activation: Gate | Choice = _HIDDEN_ACT
    shared_activation: Gate | Choice | None = None  # if it is another
    late_limits: bool = False  # `LIMITS` clamp the routed and the shared gates after their SiLU
    latent: str | None = None  # the field for the routed experts' H, where that is not the model's
    size: str = "moe_intermediate_size"  # the field for I
    shared_size: str | None = None  # that of one shared expert, if it is another

    # Tensors, named within the block; "../" is the layer around it. The first name is the one
    # that `save_pretrained` writes, and any other is what transformers calls it in memory.
    router: tuple[str, ...] = ("gate.weight",)
    logit_bias: str | None = None
    selection_bias: tuple[str, ...] = ()
    uses_selection_bias: bool | str = True
    hash_table: str | None = None  # chooses the experts in some layers, by the token's id
    shared: tuple[str, ...] = ("shared_experts",)
    shared_form: tuple[str, ...] = ()  # its gate, up and down, if it has names of its own
    shared_gate: str | None = None
    # Of experts that are stacked in one tensor. None: as their shapes show.
    transposed: bool | None = False  # [E, in, out]
    interleaved: bool = False  # gate and up alternate
    expert_bias: bool = False

    # Fields of config.json.
    spellings: Mapping[str, str] = field(default_factory=dict)  # this family's own, for a field
    defaults: Mapping[str, Any] = field(default_factory=dict)  # a field with none is required
    only: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # the first is the default
    per_layer: tuple[str, ...] = ()  # those that may be a list, with a value for each layer
    layer_kinds: str = "mlp_layer_types"  # the list that says which layers have experts

    def but(self, **changes: Any) -> "Family":
        """Mappings are merged."""
        for name, value in changes.items():
            if isinstance(value, dict):
                changes[name] = getattr(self, name) | value
        return replace(self, **changes)


_BIAS = "gate.e_score_correction_bias"
_NORM, _SCALE = "norm_topk_prob", "routed_scaling_factor"
_WIDE, _SHARED_SIZE = "intermediate_size", "shared_expert_intermediate_size"
_NO_MLP_BIAS = {"mlp_bias": (False,)}
# transformers ignores these fields where a family's rule is fixed, but a model's own code or a
# server may not. So a value that contradicts the rule is refused.
_RENORMALIZED = dict.fromkeys((_NORM, "route_norm", "norm_expert_weight"), (True,))
_SCORINGS = ("scoring_func", "score_func", "score_function", "moe_router_activation")
_SIGMOID_SCORES = dict.fromkeys((*_SCORINGS, "moe_router_activation_func"), ("sigmoid",))
_SCORING_FUNC = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}
_SILU = {"hidden_act": ("silu", "swish")}
_OSS_GATE = Gate("clamped_swiglu", {"alpha": "swiglu_alpha", "limit": "swiglu_limit"})
_OSS_DEFAULTS = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}
_CLAMPED = Gate("clamped_swiglu", {"alpha": 1, "beta": 0, "limit": "swiglu_limit"})
_SITU = Gate("situ", {"limit": "activation_situ_beta", "up_limit": "activation_situ_linear_beta"})
LIMITS = ("swiglu_limits", "swiglu_limits_shared")

_MIXTRAL = Family(size=_WIDE)
_GRANITE = _MIXTRAL.but(router=("router.layer.weight", "router.weight"))
_GRANITE_SHARED = _GRANITE.but(
    shared_experts=1, shared=("../shared_mlp",), shared_size="shared_intermediate_size"
)
_GRANITE_OPTIONAL = _GRANITE_SHARED.but(defaults={"shared_intermediate_size": 0})
_GPT_OSS = _MIXTRAL.but(
    router=("router.weight",),
    logit_bias="router.bias",
    activation=_OSS_GATE,
    transposed=True,
    expert_bias=True,
    defaults=_OSS_DEFAULTS,
)

_QWEN = Family(renormalize=_NORM, defaults={_NORM: False})
_QWEN_NORMED = _QWEN.but(defaults={_NORM: True})
_QWEN_SHARED = _QWEN_NORMED.but(
    shared_experts=1, shared=("shared_expert",), shared_size=_SHARED_SIZE
)
_QWEN_GATED = _QWEN_SHARED.but(shared_gate="shared_expert_gate.weight")

_DEEPSEEK_V2 = Family(
    renormalize=False,
    scale=_SCALE,
    groups="topk_method",
    shared_experts="n_shared_experts",
    # The model's own code and transformers disagree about what renormalising means here.
    only={_NORM: (False,), "scoring_func": ("softmax",)} | _NO_MLP_BIAS,
)
_DEEPSEEK_V3 = Family(
    scoring="sigmoid",
    renormalize=_NORM,
    scale=_SCALE,
    groups="two_best",
    shared_experts="n_shared_experts",
    selection_bias=(_BIAS,),
    only=_SIGMOID_SCORES | {"topk_method": ("noaux_tc",)},
)
_ONE_GROUP = {"n_group": 1, "topk_group": 1, _NORM: True}
_GLM = _DEEPSEEK_V3.but(defaults=_ONE_GROUP)
_SARVAM = _GLM.but(spellings={"n_shared_experts": "num_shared_experts"})
_KIMI = _SARVAM.but(
    spellings={
        _NORM: "moe_renormalize",
        "n_group": "num_expert_group",
        "num_experts_per_tok": "num_experts_per_token",
    }
)
_MISTRAL = Family(
    renormalize=_NORM,
    scale=_SCALE,
    groups="two_best",
    shared_experts="n_shared_experts",
    defaults=_ONE_GROUP,
    only={"scoring_func": ("softmax",)},
)
_SIGMOID = Family(scoring="sigmoid", only=_SIGMOID_SCORES | _RENORMALIZED)
_MINIMAX = _SIGMOID.but(size=_WIDE, selection_bias=("e_score_correction_bias", _BIAS))
_GLM_CLAMPED = _GLM.but(activation=_CLAMPED, defaults={"swiglu_limit": 10.0})
_HY_V4 = _GLM_CLAMPED.but(
    shared_activation=_HIDDEN_ACT,
    shared_form=("linear_gate.weight", "up_proj.weight", "down_proj.weight"),
)
_INKLING2 = Family(
    scoring=Choice("scoring_func", {"sigmoid": "sigmoid"} | _SCORING_FUNC),
    scale=_SCALE,
    activation=Gate("situ", {"limit": "mlp_gate_softcap", "up_limit": "mlp_up_softcap"}),
    selection_bias=("gate.bias", _BIAS),
    spellings={_SCALE: "route_scale"},
    defaults={"mlp_gate_softcap": 4.0, "mlp_up_softcap": 25.0},
    only=_RENORMALIZED,
)

# By the `model_type` of the text model.
FAMILIES = {
    "afmoe": _SIGMOID.but(
        scale="route_scale",
        shared_experts="num_shared_experts",
        router=("router.gate.weight",),
        selection_bias=("expert_bias",),
    ),
    "aria_text": _MIXTRAL.but(
        shared_experts="moe_num_shared_experts",
        router=("router.weight",),
        transposed=True,
        spellings={"num_experts_per_tok": "moe_topk", "num_experts": "moe_num_experts"},
        only=_SILU | _NO_MLP_BIAS,  # it moves only the shared experts
    ),
    "axk2": _GLM,
    "bailing_hybrid": _DEEPSEEK_V3.but(
        selection_bias=("gate.expert_bias", _BIAS),
        spellings={
            **_KIMI.spellings,
            "swiglu_limits": "expert_swiglu_limit_list",
            "swiglu_limits_shared": "share_expert_swiglu_limit_list",
        },
        late_limits=True,
        per_layer=LIMITS,
    ),
    "beam": _DEEPSEEK_V3.but(shared_experts=0),
    "cohere2_moe": _MIXTRAL.but(
        scoring=Choice("expert_selection_fn", {"softmax": "softmax", "sigmoid": "sigmoid"}),
        renormalize=_NORM,
        shared_experts="num_shared_experts",
        averaged="shared_expert_combination_strategy",
        defaults={_NORM: True, "num_shared_experts": 0},
    ),
    "dbrx": _GRANITE.but(
        renormalize="ffn_config.moe_normalize_expert_weights",
        size="ffn_config.ffn_hidden_size",
        spellings={
            "hidden_size": "d_model",
            "hidden_act": "ffn_config.ffn_act_fn.name",
            "num_experts": "ffn_config.moe_num_experts",
            "num_experts_per_tok": "ffn_config.moe_top_k",
        },
        only={"ffn_config.moe_normalize_expert_weights": (1, None)},  # the p of a p-norm
    ),
    "deepseek_ocr2_text": _DEEPSEEK_V2,
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "deepseek_v4": Family(
        scoring=Choice("scoring_func", _SCORING_FUNC),
        scale=_SCALE,
        shared_experts=1,
        activation=_CLAMPED,
        selection_bias=("gate.bias", _BIAS),
        hash_table="gate.tid2eid",
        defaults={"swiglu_limit": 10.0, "num_hash_layers": 3},
        only={"n_shared_experts": (1,), "topk_method": ("noaux_tc",)}
        | (_SILU | _NO_MLP_BIAS | _RENORMALIZED),
    ),
    "dots1": _GLM.but(defaults={_NORM: False}),
    "dots3_note_text": _GLM.but(
        shared_size="moe_shared_expert_intermediate_size",
        spellings={"moe_shared_expert_intermediate_size": "shared_experts_intermediate_size"},
    ),
    "ernie4_5_moe": Family(
        shared_experts="moe_num_shared_experts",
        selection_bias=tuple(f"{at}moe_statics.e_score_correction_bias" for at in ("", "gate.")),
        spellings={"num_experts_per_tok": "moe_k", "num_experts": "moe_num_experts"},
        only={"use_bias": (False,), "moe_norm_min": (1e-12, 0)},
    ),
    "exaone_moe": _GLM.but(
        shared_experts="num_shared_experts", selection_bias=("e_score_correction_bias", _BIAS)
    ),
    "flex_olmo": _QWEN.but(size=_WIDE),
    "flint": _QWEN_SHARED.but(scoring="sigmoid"),
    "glm4_moe": _GLM,
    "glm4_moe_lite": _GLM,
    "glm4v_moe_text": _GLM,
    "glm5_next_text": _GLM_CLAMPED.but(only=_SILU),
    "glm_moe_dsa": _GLM,
    "gpt_oss": _GPT_OSS.but(interleaved=True),
    "granitemoe": _GRANITE,
    "granitemoe_swa": _GRANITE_OPTIONAL.but(router=("router.weight",)),
    "granitemoehybrid": _GRANITE_SHARED,
    "granitemoeshared": _GRANITE_OPTIONAL,
    "hunyuan_v1_moe": _MIXTRAL.but(
        shared_experts=1,
        router=("gate.wg.weight",),
        shared=("shared_mlp",),
        spellings={"num_experts_per_tok": "moe_topk"},
        only=_RENORMALIZED,
        per_layer=("num_experts_per_tok",),
    ),
    "hy_v3": _SIGMOID.but(
        scale="router_scaling_factor",
        shared_experts="num_shared_experts",
        router=("router.gate.weight", "gate.weight"),
        selection_bias=("expert_bias", "e_score_correction_bias"),
        shared=("shared_mlp", "shared_experts"),
        only=_NO_MLP_BIAS,
    ),
    "hy_v4": _HY_V4,
    "hy_v4_vl_text": _HY_V4,
    "inkling2_loop_text": _INKLING2,
    "inkling2_text": _INKLING2,
    "jamba": _MIXTRAL.but(renormalize=False, router=("router.weight",)),
    "kimi_k2": _DEEPSEEK_V3,  # transformers reads it so in Kimi K2.5's text_config
    "kimi_linear": _KIMI.but(  # also Kimi K3's text model
        activation=Choice("hidden_act", {**_HIDDEN_ACT.options, "situ": _SITU}),
        latent="routed_expert_hidden_size",
        defaults=dict.fromkeys(_SITU.parameters.values()),
    ),
    "laguna": _SIGMOID.but(
        scale="moe_routed_scaling_factor",
        shared_experts=1,
        shared_size=_SHARED_SIZE,
        selection_bias=("experts.e_score_correction_bias", _BIAS),
        shared=("shared_expert", "shared_experts"),
        only={"moe_router_logit_softcapping": (0,), "moe_apply_router_weight_on_input": (False,)},
    ),
    "lara_mini": _QWEN_SHARED,
    "lfm2_moe": _QWEN_NORMED.but(
        scoring="sigmoid",
        scale=_SCALE,
        activation=_SWIGLU,
        selection_bias=("expert_bias",),
        uses_selection_bias="use_expert_bias",
    ),
    "mellum": _QWEN_NORMED,
    "mimo_v2_flash": _GLM.but(shared_experts=0, defaults={_SCALE: 1.0}),
    "minicpm5_moe": _GLM,
    "minimax": _MIXTRAL,
    "minimax_m2": _MINIMAX,
    "minimax_m3_vl_text": _MINIMAX.but(
        scale=_SCALE,
        shared_experts=1,
        shared_size="shared_intermediate_size",
        activation=_OSS_GATE,
        defaults=_OSS_DEFAULTS,
    ),
    "mistral4": _MISTRAL,
    "mistral_large4_text": _MISTRAL.but(renormalize=True, only=_RENORMALIZED),
    "mixtral": _MIXTRAL,
    "nemotron_h": _GLM.but(
        shared_experts=1,
        shared_size="moe_shared_expert_intermediate_size",
        activation=Gate("relu2"),
        latent="moe_latent_size",
        only={"mlp_hidden_act": ("relu2",)} | _NO_MLP_BIAS,
        layer_kinds="layers_block_type",
    ),
    "olmoe": _QWEN.but(size=_WIDE),
    "openai_privacy_filter": _GPT_OSS,
    "param2moe": _SARVAM.but(selection_bias=("gate.expert_bias", _BIAS)),
    "qwen2_moe": _QWEN_GATED.but(defaults={_NORM: False}),
    "qwen3_5_moe_text": _QWEN_GATED.but(renormalize=True, only=_RENORMALIZED),
    "qwen3_moe": _QWEN,
    "qwen3_next": _QWEN_GATED,
    "qwen3_omni_moe_text": _QWEN_NORMED,  # the thinker
    "qwen3_vl_moe_text": Family(transposed=None, only=_RENORMALIZED),
    "qwen4_exp_text": _QWEN_GATED,
    "qwen4_moe_text": _QWEN_GATED,
    "sarvam_mla": _SARVAM,
    "sarvam_moe": _SARVAM.but(selection_bias=("gate.expert_bias", _BIAS)),
    "solar_open": _GLM,
    "step3p5": _SIGMOID.but(
        scale="moe_router_scaling_factor",
        shared_experts=1,
        shared_size="share_expert_dims",
        activation=_SWIGLU,
        selection_bias=("router_bias", _BIAS),
        shared=("../share_expert", "shared_experts"),
        spellings={
            "num_experts": "moe_num_experts",
            "num_experts_per_tok": "moe_top_k",
            "share_expert_dims": "share_expert_dim",
        },
        only=_NO_MLP_BIAS,
        late_limits=True,
        per_layer=LIMITS,
    ),
    "unlimited_ocr_text": _DEEPSEEK_V2,
}

_GEMMA = "its router normalises its input, and scales each expert's weight"
_LOGIT_SELECTION = "its selection bias is added to the logits, not to the scores"
_CAPACITY = "its experts have no gate, and drop the tokens above their capacity"

# What `MoELayer` cannot compute, by `model_type` less any "_text".
REFUSED = {
    "axk1": "its block normalises its output",
    "diffusion_gemma": _GEMMA,
    "doge": "its experts are single neurons, found by product keys",
    "ergo": "it normalises each expert's output",
    "ernie4_5_vl_moe": "it has one set of experts for text and another for images",
    "gemma4": _GEMMA,
    "inkling": "it renormalises the weights of its routed and shared experts together",
    "jetmoe": "its block adds a bias after the experts' sum",
    "kolibri1": _LOGIT_SELECTION,
    "kolibri1_1": _LOGIT_SELECTION,
    "llama4": "it weighs an expert's input, not its output",
    "longcat_flash": "its router also chooses zero-cost experts, which return their input",
    "muse_spark": "its experts work in a latent space, and each one's output is normalised",
    "nllb-moe": _CAPACITY,
    "phimoe": "it routes by SparseMixer",
    "switch_transformers": _CAPACITY,
    "vitpose_backbone": "it has no router: the data set chooses the expert",
    "zaya": "its router is an MLP that carries a state from layer to layer",
}
