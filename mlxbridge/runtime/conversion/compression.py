"""Chooses the weights to compress and the calls to calibrate them on, and says what came of it."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import mlx.core as mx

from mlxbridge.files import megabytes
from mlxbridge.formats import Compression
from mlxbridge.lowering.packed import Grouped
from mlxbridge.runtime.conversion.build import Settings
from mlxbridge.runtime.draft import Draft
from mlxbridge.runtime.options import Progress
from mlxbridge.runtime.program import Program
from mlxbridge.runtime.signature import Call
from mlxbridge.weights.calibration import Sample, calibrated, uncalibrated
from mlxbridge.weights.encodings import SMALLEST_COMPRESSED
from mlxbridge.weights.heads import head_shapes
from mlxbridge.weights.layers import Layer, Weight, layers_of
from mlxbridge.weights.packing import Packing

# The bits of each weight, and the bits for each weight that those which matter most share on top.
# MLX's own four bits take as many, with their scales.
CALIBRATED = {"palette4": (4, 0.5), "palette6": (6, 0.0)}

# The Neural Engine is reported to take no larger a stride with a palette.
_LARGEST_STRIDE = 2
# A package that is this many times the size of its quantised source, and this many bytes more, is a surprise.
_GROWTH, _NOTICEABLE = 1.25, 1 << 16


def is_lossy(compression: Compression | None) -> bool:
    return compression not in (None, "keep")


def with_palettes(drafts: Mapping[str, Draft], settings: Settings, progress: Progress) -> Settings:
    """The settings with the palettes that their compression asks for, if any."""
    if settings.compression not in (*CALIBRATED, "palette8"):
        return settings
    packing = Packing(head_shapes(draft.graph for draft in drafts.values()))
    wanted = {
        layer.weight.key: packing.stored(layer) for draft in drafts.values() for layer in _compressible(draft)
    }
    if settings.compression not in CALIBRATED:
        blocks = [block for stored in wanted.values() for block in stored]
        return replace(settings, palettes=uncalibrated(blocks, 8))
    samples = []
    for draft, calls in _sources(drafts, settings):
        layers = {
            layer: wanted[layer.weight.key] for layer in _compressible(draft) if layer.weight.key in wanted
        }
        for layer in layers:
            wanted.pop(layer.weight.key, None)
        samples += [Sample(draft.graph, layers, calls)] if layers else []
    return replace(settings, palettes=calibrated(samples, *CALIBRATED[settings.compression], progress))


def _compressible(draft: Draft) -> Iterator[Layer]:
    for node, layer in layers_of(draft.flow.graph).items():
        is_strided = node.op == "Convolution" and max(node.attrs["strides"]) > _LARGEST_STRIDE
        if layer.weight.size >= SMALLEST_COMPRESSED and node not in draft.excluded and not is_strided:
            yield layer


def _sources(
    drafts: Mapping[str, Draft], settings: Settings
) -> Iterator[tuple[Draft, Sequence[Sequence[mx.array]]]]:
    """A function's first call is held out if it has others, so that it shows the loss on new data."""
    if settings.calibration:
        call = Call(settings.calibration)
        yield Draft(call, settings.format, is_float16=False), list(call.examples.values())
    for draft in sorted(drafts.values(), key=lambda draft: -len(draft.call.examples)):
        yield draft, list(draft.call.examples.values())[1:] or [draft.call.inputs]


def remark(program: Program, drafts: Mapping[str, Draft], settings: Settings) -> None:
    """Warn of a size that is not what the user would expect, and note what the measured loss is worth."""
    compression, notes = settings.compression, []
    if compression and all(weights.stored_bytes == weights.dense_bytes for weights in program.weights):
        what = (
            "layer with 2,048 weights or more outside float32 ops"
            if is_lossy(compression)
            else "quantised weights"
        )
        notes.append(f'compression="{compression}" changed nothing, as the function has no {what}.')
    elif growth := _growth(program, drafts, compression):
        notes.append(growth)
    for note in notes:
        warnings.warn(note, stacklevel=3)
    if program.report is None:
        return
    if compression in CALIBRATED and program.report.loss and not settings.calibration:
        has_examples = any(len(draft.call.examples) > 1 for draft in drafts.values())
        notes.append(
            "The palettes were calibrated on examples=, so only the first call shows the loss on new data."
            if has_examples
            else "The palettes were calibrated on the one call that was compared, so other inputs will lose "
            "more: give real data as examples=."
        )
    program.report.notes.extend(notes)


def _growth(program: Program, drafts: Mapping[str, Draft], compression: Compression | None) -> str | None:
    layers = [layer for draft in drafts.values() for layer in layers_of(draft.graph).values()]
    if compression or not any(isinstance(layer.weight.data, Grouped) for layer in layers):
        return None
    weights: dict[bytes, Weight] = {layer.weight.key: layer.weight for layer in layers}
    source = sum(array.nbytes for weight in weights.values() for array in weight.arrays)
    size = sum(stored.stored_bytes for stored in program.weights)
    if size < max(_GROWTH * source, source + _NOTICEABLE):
        return None
    bits = max(weight.data.bits for weight in weights.values() if isinstance(weight.data, Grouped))
    nearest = "palette4" if bits <= 4 else "palette6" if bits <= 6 else "int8"
    return (
        f"The quantised weights were expanded from {megabytes(source)} to {megabytes(size)}, since the "
        f'Neural Engine cannot read MLX\'s format. compression="{nearest}" keeps them small in a form that '
        'it reads, and compression="keep" keeps them exactly, for the CPU and GPU.'
    )
