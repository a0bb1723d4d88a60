"""What is replaced in each of mlx-lm's models."""

from mlxbridge import ssm
from mlxbridge.lm.patch import convolutions, recurrences
from mlxbridge.lm.patch.swap import Swap

# The release that the fingerprints were taken from, by `swap.fingerprint`.
WRITTEN_FOR = "0.32.2"

_MAMBA1 = (
    Swap("mamba.MambaBlock", recurrences.mamba, _process_sequence="4cdafb9c635c", ssm_step="e8ca9164095b"),
)
_SSM_UPDATE = Swap("ssm", ssm.ssm_update, ssm_update="638188056f99", ssm_attn="a69d74d5bf03")
_DELTA_RULE = (
    Swap(
        "gated_delta",
        recurrences.gated_delta,
        gated_delta_ops="d7697c18f8ef",
        _gated_delta_step_ops="7b47a0fc6c59",
    ),
    Swap(
        "gated_delta",
        recurrences.gated_delta,
        gated_delta_kernel="b3c0d1efbae5",
        _gated_delta_step_ops="7b47a0fc6c59",
    ),
)
_QWEN3_5 = (*_DELTA_RULE, Swap("qwen3_5.GatedDeltaNet", recurrences.qwen3_5, __call__="0d6f97f05c2a"))
_KIMI = (*_DELTA_RULE, Swap("kimi_linear.ShortConv1d", convolutions.kimi, __call__="abe41f7f278b"))
_LFM2 = (Swap("lfm2.ShortConv", convolutions.lfm2, __call__="0ffaacb9472c"),)


def _mamba2(mixer: str, convolution: str = "054333d881ac") -> tuple[Swap, ...]:
    """Each model's module holds `ssm_update` under a name of its own."""
    update = Swap(mixer.partition(".")[0], ssm.ssm_update, ssm_update=_SSM_UPDATE.expected["ssm_update"])
    return _SSM_UPDATE, update, Swap(mixer, convolutions.mamba2, _conv=convolution)


# By the `model_type` of a model's configuration.
MODELS: dict[str, tuple[Swap, ...]] = {
    "mamba": _MAMBA1,
    "falcon_mamba": _MAMBA1,
    "jamba": (
        Swap(
            "jamba.JambaMambaMixer",
            recurrences.jamba,
            _process_sequence="40f366b77eed",
            ssm_step="813549c2cacf",
        ),
    ),
    "mamba2": _mamba2("mamba2.Mamba2Block"),
    "falcon_h1": _mamba2("falcon_h1.FalconH1Mixer"),
    "granitemoehybrid": _mamba2("granitemoehybrid.GraniteMoeHybridMamba2Mixer"),
    "nemotron_h": _mamba2("nemotron_h.NemotronHMamba2Mixer"),
    "plamo2": _mamba2("plamo2.Mamba", "29f249171d82"),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_next": (
        *_DELTA_RULE,
        Swap("qwen3_next.Qwen3NextGatedDeltaNet", recurrences.qwen3_next, __call__="e9d6aae0d2a2"),
    ),
    "olmo_hybrid": (
        *_DELTA_RULE,
        Swap("olmo_hybrid.GatedDeltaNet", convolutions.olmo, _apply_conv1d="2e8708dc9b07"),
    ),
    "kimi_linear": _KIMI,
    "kimi_k3": _KIMI,
    "bailing_moe_v3": (
        *_DELTA_RULE,
        Swap("bailing_moe_v3.BailingKDA", convolutions.bailing, _causal_conv="fc6c5d39458f"),
    ),
    "rwkv7": (Swap("rwkv7.Rwkv7TimeMixing", recurrences.rwkv7, _wkv7="bfa0dc17c75d"),),
    "bailing_hybrid": (
        Swap(
            "bailing_hybrid",
            recurrences.lightning_attention,
            recurrent_gla="4447c932b70e",
            _recurrent_gla_step="70d524f0304c",
        ),
    ),
    "bailing_moe_linear": (
        Swap("bailing_moe_linear", recurrences.lightning_attention, recurrent_gla="fb98c72db0f0"),
    ),
    "recurrent_gemma": (
        Swap("recurrent_gemma", recurrences.rg_lru, rnn_scan="d47179889be8"),
        Swap("recurrent_gemma.Conv1d", convolutions.recurrent_gemma, __call__="98a6759935d4"),
    ),
    "lfm2": _LFM2,
    "lfm2-vl": _LFM2,
    "lfm2_moe": (Swap("lfm2_moe.ShortConv", convolutions.lfm2, __call__="0ffaacb9472c"),),
    "gear": (Swap("gear.ConvKVGatedMixer", convolutions.gear, _conv="f2c0fd7f4c1b"),),
}
