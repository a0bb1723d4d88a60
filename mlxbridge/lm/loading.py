"""Loads mlx-lm models and their tokenizers, from a folder or from Hugging Face."""

import importlib
import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx

from mlxbridge.errors import MLXBridgeError
from mlxbridge.lm.blas import use_numpy_blas

TOKENIZER_FILES = ("*.json", "*.txt", "*.jinja", "*.tiktoken", "tokenizer.model", "tiktoken.model")
CODE_FILES = ("*.py",)


def mlx_lm_module(name: str) -> Any:
    """A module of mlx-lm, without importing transformers unless it is a tokenizer that is wanted.

    mlx-lm's top level imports transformers, and that PyTorch: more time and memory than a conversion takes.
    So the top level and the tokenizer module run only when something is first asked of them.
    """
    if "mlx_lm" not in sys.modules:
        spec = importlib.util.find_spec("mlx_lm")
        if spec is None or spec.loader is None:
            raise MLXBridgeError("language models need mlx-lm: run `pip install mlx-lm`")
        package, loader = importlib.util.module_from_spec(spec), spec.loader

        def finish_import(attribute: str) -> Any:
            del package.__getattr__
            loader.exec_module(package)
            return getattr(package, attribute)

        def load_tokenizer(*args: Any, **kwargs: Any) -> Any:
            return importlib.import_module("mlx_lm.tokenizer_utils").load(*args, **kwargs)

        stand_in = ModuleType("mlx_lm.tokenizer_utils")
        vars(stand_in).update(TokenizerWrapper=Any, load=load_tokenizer)
        sys.modules |= {"mlx_lm": package, stand_in.__name__: stand_in}
        try:
            importlib.import_module("mlx_lm.utils")
        finally:
            del sys.modules[stand_in.__name__]
            vars(package)["__getattr__"] = finish_import
    return importlib.import_module(f"mlx_lm.{name}")


@dataclass(eq=False)
class LanguageModel:
    """An mlx-lm model that computes in float32, whatever its weights are stored in.

    That is the reference to compare a package with: bfloat16 arithmetic is coarser than the package's own.
    """

    model: Any
    config: dict[str, Any]
    folder: Path
    trust_remote_code: bool = False

    def __call__(self, input_ids: mx.array) -> mx.array:
        return self.model(input_ids)

    @property
    def has_tokenizer(self) -> bool:
        return any(self.folder.glob("tokenizer*"))

    def encode(self, text: str) -> list[int]:
        if not self.has_tokenizer:
            raise MLXBridgeError(f"{self.folder} has no tokenizer")
        quick = self.folder / "tokenizer.json"
        if not quick.is_file():
            return load_tokenizer(self.folder, self.trust_remote_code).encode(text)
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(quick))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer.encode(text).ids


def load_model(source: str | Path, *, trust_remote_code: bool = False) -> LanguageModel:
    """Load a folder, or download a Hugging Face id. The model's own code runs only if it is trusted."""
    utils, folder = mlx_lm_module("utils"), model_folder(str(source), trust_remote_code)
    if not (folder / "config.json").is_file():
        raise MLXBridgeError(f"{source} is not an mlx-lm model: it has no config.json")
    try:
        if "model_file" in utils.load_config(folder) and not trust_remote_code:
            raise MLXBridgeError(f"{source} brings its own Python code: to run it, pass --trust-remote-code")
        model, config = utils.load_model(folder, trust_remote_code=trust_remote_code)
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise MLXBridgeError(f"mlx-lm cannot load {source}: {error}") from error
    model.set_dtype(mx.float32)
    use_numpy_blas(model)
    return LanguageModel(model, config, folder, trust_remote_code)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    utils = mlx_lm_module("utils")
    ends = utils.load_config(folder).get("eos_token_id")
    return utils.load_tokenizer(folder, {"trust_remote_code": trust_remote_code}, eos_token_ids=ends)


def model_folder(source: str, with_code: bool) -> Path:
    """`source` if it exists; otherwise it is a Hugging Face id, to download or find in the cache."""
    if (path := Path(source).expanduser()).exists():
        return path
    if source.count("/") > 1 or source.startswith((".", "/", "~")):
        raise MLXBridgeError(f"{source} does not exist")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class WhenSlow(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 1, "leave": False})

    wanted = ["model*.safetensors", *TOKENIZER_FILES, *(CODE_FILES if with_code else ())]
    try:
        return Path(snapshot_download(source, allow_patterns=wanted, tqdm_class=WhenSlow))
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise MLXBridgeError(
            f"{source} is not a folder, and Hugging Face did not supply it: {cause}"
        ) from error
