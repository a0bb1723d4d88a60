"""mlxbridge and its peers, behind one interface."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import mlx.core as mx
import numpy as np
from harness import ON_GPU

import mlxbridge
from mlxbridge.selftest.rows import row

Function = Callable[..., Any]


class Library(row.Library):
    """One that computes on NumPy arrays."""

    def __init__(self, letter: str, **modules: str) -> None:
        super().__init__(**modules)
        self.letter = letter
        self._fixed = {}

    def load(self) -> "Library | None":
        """This library, imported, if it is installed."""
        if not all(find_spec(module.partition(".")[0]) for module in self.modules.values()):
            return None
        for name in self.modules:
            getattr(self, name)
        return self

    def array(self, values: np.ndarray) -> Any:
        return values

    def host(self, x: Any) -> np.ndarray:
        return np.asarray(x)

    def fixed(self, values: np.ndarray) -> Any:
        """Coefficients as this library takes them best: in float32, and already on its device."""
        key = id(values)
        if key not in self._fixed:
            self._fixed[key] = values, self.array(values.astype(np.float32))
        return self._fixed[key][1]

    def wait(self, results: Any) -> None:
        """Return once `results` have been computed."""

    def release(self) -> None:
        """Hand cached memory back, for the other libraries to use."""

    def prepared(self, function: Function) -> Function:
        return function

    def gradients(self, function: Function, arrays: Sequence[Any], cotangent: Any) -> list[Any]:
        """The result of `function`, then its gradient for each array."""
        raise NotImplementedError("it has no gradients")


class Mlx(Library):
    def array(self, values: np.ndarray) -> mx.array:
        # An op's result is in the device's memory, where a new array may not be yet.
        mx.eval(x := mx.array(values) * 1)
        return x

    def wait(self, results: Any) -> None:
        mx.eval(results)

    def release(self) -> None:
        mx.clear_cache()

    def gradients(self, function: Function, arrays: Sequence[Any], cotangent: Any) -> list[Any]:
        results, gradients = mx.vjp(function, list(arrays), [cotangent])
        return results + gradients


class Ours(Mlx):
    def fixed(self, values: np.ndarray) -> np.ndarray:
        return values


class CompiledMlx(Mlx):
    def prepared(self, function: Function) -> Function:
        return mx.compile(function)


class MetalLibrary(Mlx):
    """One with Metal kernels of its own. On another GPU, mlxbridge runs them."""

    def load(self) -> Library | None:
        if ON_GPU:
            mlxbridge.patch_metal_kernel()
        return super().load()


class MlxSignal(MetalLibrary):
    def load(self) -> Library | None:
        if not super().load():
            return None
        self.signal.set_config(gpu_min_size=0)
        warnings.simplefilter("ignore", self.signal.FallbackWarning)
        return self

    def fixed(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32)


class CuPy(Library):
    def load(self) -> Library | None:
        return super().load() if ON_GPU else None

    def array(self, values: np.ndarray) -> Any:
        return self.xp.asarray(values)

    def host(self, x: Any) -> np.ndarray:
        return x.get()

    def wait(self, results: Any) -> None:
        self.xp.cuda.Device().synchronize()

    def release(self) -> None:
        self.xp.fft.config.get_plan_cache().clear()
        self.xp.get_default_memory_pool().free_all_blocks()


class Torch(Library):
    @property
    def device(self) -> Any:
        return self.xp.accelerator.current_accelerator() if ON_GPU else "cpu"

    def load(self) -> Library | None:
        return self if super().load() and self.device else None

    def array(self, values: np.ndarray) -> Any:
        return self.xp.as_tensor(values, device=self.device)

    def host(self, x: Any) -> np.ndarray:
        return x.numpy(force=True)

    def wait(self, results: Any) -> None:
        if ON_GPU:
            self.xp.accelerator.synchronize()

    def release(self) -> None:
        self.xp.cuda.empty_cache()

    def gradients(self, function: Function, arrays: Sequence[Any], cotangent: Any) -> list[Any]:
        arrays = [x.detach().requires_grad_() for x in arrays]
        result = function(*arrays)
        return [result, *self.xp.autograd.grad(result, arrays, cotangent, materialize_grads=True)]


class SciPy(Library):
    def load(self) -> Library | None:
        return None if ON_GPU else super().load()


OURS = Ours("", **row.OURS.modules)
LIBRARIES = {
    "SciPy": SciPy("S", xp="numpy", fft="scipy.fft", signal="scipy.signal"),
    "CuPy": CuPy("C", xp="cupy", fft="cupyx.scipy.fft", signal="cupyx.scipy.signal"),
    "PyTorch": Torch("T", xp="torch", fft="torch.fft", nn="torch.nn.functional"),
    "torchaudio": Torch(
        "A",
        xp="torch",
        audio="torchaudio.functional",
        transforms="torchaudio.transforms",
        kaldi="torchaudio.compliance.kaldi",
    ),
    "MLX": CompiledMlx("M", xp="mlx.core", fft="mlx.core.fft"),
    "mlx-lm": MetalLibrary("L", ssm="mlx_lm.models.ssm"),
    "mlx-recurrence": MetalLibrary("R", ssm="mlx_recurrence"),
    "mlx-signal-processing": MlxSignal("P", signal="mlx_signal_processing"),
}


@cache
def peer(name: str) -> Library | None:
    """A peer, if it is installed and runs on MLX's device."""
    return LIBRARIES[name].load()
