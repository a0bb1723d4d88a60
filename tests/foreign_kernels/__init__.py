"""For each Metal kernel in the installed packages, a call that launches it and the values to expect."""

from foreign_kernels import (
    audio,
    lm,
    recurrence,
    rwkv,
    signal,
    turboquant,
    vlm_attention,
    vlm_layers,
    vlm_products,
)

_PARTS = (lm, recurrence, signal, audio, rwkv, vlm_layers, vlm_attention, vlm_products, turboquant)
ROWS = [row for part in _PARTS for row in part.ROWS]
