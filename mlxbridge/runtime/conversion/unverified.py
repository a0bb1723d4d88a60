"""Writes a program with the safeguards that need no run of it."""

from collections.abc import Mapping

from mlxbridge.precision import Precisions
from mlxbridge.precision.ranges import from_weights
from mlxbridge.runtime.conversion.build import Settings, build
from mlxbridge.runtime.conversion.compression import with_palettes
from mlxbridge.runtime.draft import Draft
from mlxbridge.runtime.options import Progress
from mlxbridge.runtime.program import Program


def unverified(drafts: Mapping[str, Draft], settings: Settings, progress: Progress) -> Program:
    settings = with_palettes(drafts, settings, progress)
    progress("Writing")
    precisions = {
        name: Precisions(draft.float16, from_weights(draft.flow) if draft.float16 else {})
        for name, draft in drafts.items()
    }
    program = build(drafts, precisions, settings)
    for function in program.functions.values():
        function.is_lossy = any(weights.error for weights in program.weights)
    return program
