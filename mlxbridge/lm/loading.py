"""Loads mlx-lm models and their tokenizers, from a folder or from Hugging Face."""

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxbridge.errors import MLXBridgeError
from mlxbridge.lm.adapters import check_adapter_folder, fuse_adapters
from mlxbridge.lm.config import OTHER_MODELS, check_config, positions_of
from mlxbridge.lm.widening import compute_in_float32
from mlxbridge.runtime.options import Progress

# By name, since they are copied to ship with a package, and a model's folder may hold private files too.
TOKENIZER_FILES = (
    *("config.json", "generation_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer*", "vocab.*", "merges.txt", "*.tiktoken", "tiktoken.model", "tekken.json"),
    "chat_template.*",
)
CODE_FILES = ("*.py",)
_NEEDS_TRUST = "it brings its own Python code; to run that, pass --trust-remote-code"


def mlx_lm_module(name: str) -> Any:
    try:
        return importlib.import_module(f"mlx_lm.{name}")
    except ImportError as error:
        raise MLXBridgeError(f"language models need mlx-lm ({error}): run `pip install mlx-lm`") from error


@contextmanager
def _loading(what: object) -> Iterator[None]:
    """Names the culprit. What a damaged file makes the libraries raise may be as vague as Exception."""
    try:
        yield
    except Exception as error:
        raise MLXBridgeError(f"cannot load {what}: {error}") from error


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

    @property
    def max_tokens(self) -> int | None:
        return positions_of(self.config)

    @property
    def vocabulary(self) -> int:
        return (self.config.get("text_config") or {}).get("vocab_size") or self.config.get("vocab_size", 2)

    @property
    def weights(self) -> int:
        return mlx_lm_module("utils").get_total_parameters(self.model)

    def check_length(self, tokens: int) -> None:
        if self.max_tokens and tokens > self.max_tokens:
            raise ValueError(f"the model has positions for {self.max_tokens} tokens, not {tokens}")

    def encode(self, text: str) -> list[int]:
        if not self.has_tokenizer:
            raise MLXBridgeError(f"{self.folder} has no tokenizer")
        quick = self.folder / "tokenizer.json"
        if not quick.is_file():
            return load_tokenizer(self.folder, self.trust_remote_code).encode(text)
        from tokenizers import Tokenizer

        with _loading(quick):
            tokenizer = Tokenizer.from_file(str(quick))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer.encode(text).ids


def load_model(
    source: str | Path,
    *,
    trust_remote_code: bool = False,
    adapter_path: str | Path | None = None,
    progress: Progress = lambda stage: None,
) -> LanguageModel:
    """Load a folder, or download a Hugging Face id. The model's own code runs only if it is trusted."""
    utils = mlx_lm_module("utils")
    adapters = None if adapter_path is None else Path(adapter_path).expanduser()
    if adapters:
        check_adapter_folder(adapters)
    folder = _model_folder(str(source), trust_remote_code)
    progress("Loading")
    with _loading(f"{source} with mlx-lm"):
        try:
            model, config = utils.load_model(folder, trust_remote_code=trust_remote_code)
        except ValueError as error:
            # MLX lists every name, one to a line.
            if not (
                found := re.match(r"(?:Received|Missing) (\d+) parameters.*\n(.*?)[,.]?(\n|$)", str(error))
            ):
                raise
            raise MLXBridgeError(
                f"{found[1]} of its weights, such as {found[2]}, are missing or not named as mlx-lm expects. "
                f"Use a copy that was saved for mlx-lm; {OTHER_MODELS}"
            ) from error
    if adapters:
        with _loading(f"the adapter in {adapters}"):
            fuse_adapters(utils.load_adapters(model, adapters))
    compute_in_float32(model)
    return LanguageModel(model, config, folder, trust_remote_code)


def _check_model(source: str, folder: Path, trust_remote_code: bool) -> None:
    """From its config.json alone, so that no weights are downloaded or read in vain."""
    utils = mlx_lm_module("utils")
    if not (folder / "config.json").is_file():
        raise MLXBridgeError(f"{source} is not an mlx-lm model, as it has no config.json; {OTHER_MODELS}")
    with _loading(f"{source}, whose config.json is not JSON that mlx-lm reads"):
        config = {**utils.load_config(folder)}
    with _loading(f"{source} with mlx-lm"):
        if "model_file" in config:
            if not trust_remote_code:
                raise MLXBridgeError(_NEEDS_TRUST)
            return
        try:
            _, arguments = utils._get_classes(config)
        except (KeyError, TypeError, ValueError) as error:
            kind = config.get("model_type")
            cause = f"it has no models of the type {kind!r}" if kind else "its config.json has no model_type"
            raise MLXBridgeError(
                f"{cause}. A Hub id or folder must be a text generator that mlx-lm runs; {OTHER_MODELS}"
            ) from error
        check_config(config, arguments)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    utils = mlx_lm_module("utils")
    with _loading(f"the tokenizer in {folder}"):
        ends = utils.load_config(folder).get("eos_token_id")
        try:
            return utils.load_tokenizer(folder, {"trust_remote_code": trust_remote_code}, eos_token_ids=ends)
        except ValueError as error:
            if "trust_remote_code" in str(error):
                raise MLXBridgeError(_NEEDS_TRUST) from error
            raise


def _model_folder(source: str, with_code: bool) -> Path:
    """`source` if it exists; otherwise it is a Hugging Face id, to download or find in the cache."""
    path = Path(source).expanduser()
    if not path.exists() and (source.count("/") > 1 or source.startswith((".", "/", "~"))):
        raise MLXBridgeError(f"{source} does not exist")
    _check_model(source, path if path.exists() else _download(source, ["*.json"]), with_code)
    if path.exists():
        return path
    return _download(
        source, ["model*.safetensors", "*.json", *TOKENIZER_FILES, *(CODE_FILES if with_code else ())]
    )


def _download(source: str, wanted: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class WhenSlow(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            hidden = kwargs.get("disable") or not sys.stderr.isatty()
            super().__init__(*args, **kwargs | {"delay": 1, "leave": False, "disable": hidden})

    try:
        return Path(snapshot_download(source, allow_patterns=wanted, tqdm_class=WhenSlow))
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise MLXBridgeError(
            f"{source} is not a folder, and Hugging Face did not supply it: {cause}"
        ) from error
