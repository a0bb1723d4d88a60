"""What this machine can run, found out by running it."""

import os
import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any, Literal, cast

import mlx.core as mx

from mlxbridge.coreml.runner import probe
from mlxbridge.msl import GPU, Target, backend, metal_kernel, toolchain
from mlxbridge.msl.target import memory_bytes

State = Literal["ready", "absent", "broken"]


@dataclass(frozen=True)
class BackEnd:
    """One line of a `Status`. For a broken back end, `detail` is the reason."""

    name: str
    state: State
    detail: str


@dataclass(frozen=True)
class Status:
    """What `status()` returns. Print it, or look a part up by name: `status()["CUDA"].state`."""

    versions: dict[str, str]
    device: str
    memory_bytes: int
    parts: tuple[BackEnd, ...]

    @property
    def broken(self) -> tuple[BackEnd, ...]:
        return tuple(part for part in self.parts if part.state == "broken")

    def __getitem__(self, name: str) -> BackEnd:
        by_name = {part.name: part for part in self.parts}
        if name not in by_name:
            raise KeyError(f"{name!r} is none of {', '.join(by_name)}")
        return by_name[name]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [
            ", ".join(f"{name} {version}" for name, version in self.versions.items()),
            f"{'Device':<15}{self.device}, {self.memory_bytes / 2**30:.0f} GiB",
        ]
        for part in self.parts:
            state = "BROKEN" if part.state == "broken" else part.state
            lines.append(f"{part.name:<15}{state:<8}{part.detail}".rstrip())
        return "\n".join(lines)


def status() -> Status:
    """Find out what this machine can run, by running a small kernel or model on each back end.

    `mlxbridge doctor` prints the same. Neither `patch_metal_kernel` nor `backend` changes the answer.

    Returns:
        A `Status`, with the versions, the device and its memory. Its parts are "Metal", "CUDA",
        "C++ compiler", "Emulator", "Core ML" and "Neural Engine": each is "ready", "absent", or "broken"
        with the reason in its `detail`.

    Example:
        >>> status()["C++ compiler"].state in ("ready", "absent")
        True
    """
    info = mx.device_info()
    checks: dict[str, Callable[[], str | None]] = {
        "Metal": lambda: _gpu("metal"),
        "CUDA": lambda: _gpu("cuda"),
        "C++ compiler": _compiler,
        "Emulator": _emulator,
    }
    parts = [_examine(name, check) for name, check in checks.items()]
    parts += [BackEnd(name, cast(State, state), detail) for name, (state, detail) in probe().items()]
    return Status(
        {
            "mlxbridge": metadata.version("mlxbridge"),
            "MLX": metadata.version("mlx"),
            "Python": platform.python_version(),
            "on": platform.platform(terse=True),
        },
        str(info.get("device_name") or platform.machine()),
        memory_bytes(info),
        tuple(parts),
    )


def _examine(name: str, check: Callable[[], str | None]) -> BackEnd:
    try:
        detail = check()
    except Exception as error:  # whatever went wrong is the finding
        return BackEnd(name, "broken", str(error).strip() or type(error).__name__)
    if detail is None:
        return BackEnd(name, "absent", toolchain.HOW_TO_GET_A_COMPILER if check is _compiler else "")
    return BackEnd(name, "ready", detail)


def _gpu(target: Target) -> str | None:
    if target == GPU:
        _run_a_kernel(mx.gpu)
        return str(mx.device_info(mx.Device(mx.gpu))["device_name"])
    if target == "cuda" and any(any(metadata.distributions(name=f"mlx-cuda-{n}")) for n in (12, 13)):
        raise RuntimeError(
            "MLX's CUDA back end is installed but finds no GPU: check the driver, or reinstall it"
        )
    return None


def _compiler() -> str | None:
    compiler = toolchain.host_compiler()
    if compiler is None:
        if os.environ.get("CXX"):
            raise RuntimeError(f"$CXX names {os.environ['CXX']!r}, which was not found")
        return None
    _run_a_kernel(mx.cpu)
    return compiler.version


def _emulator() -> str | None:
    if toolchain.host_compiler() is None:
        return None
    _run_a_kernel(mx.cpu, "emulator")
    return (
        "all checks on"
        if toolchain.address_space_checker()
        else "address spaces are not checked: install clang"
    )


def _run_a_kernel(device: mx.DeviceType, path: Literal["auto", "emulator"] = "auto") -> None:
    source = "uint i = thread_position_in_grid.x; out[i] = simd_sum(x[i]) + i;"
    with mx.stream(device), backend(path):
        (out,) = metal_kernel("probe", ["x"], ["out"], source)(
            inputs=[mx.ones(32)],
            output_shapes=[(32,)],
            output_dtypes=[mx.float32],
            grid=(32, 1, 1),
            threadgroup=(32, 1, 1),
        )
        if out.tolist() != list(range(32, 64)):
            raise RuntimeError("a test kernel ran but gave a wrong result")
