"""The tokenizer's folder beside a package: m.tokenizer for m.mlpackage."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from mlxbridge.errors import MLXBridgeError
from mlxbridge.lm.loading import CODE_FILES, TOKENIZER_FILES, LanguageModel
from mlxbridge.runtime.bundle.atomic import replacing

DIGEST_KEY = "mlxbridge.tokenizer"
_LISTING = "mlxbridge.json"


def tokenizer_files(model: LanguageModel) -> list[Path]:
    patterns = TOKENIZER_FILES + (CODE_FILES if model.trust_remote_code else ())
    found = {file for pattern in patterns for file in model.folder.glob(pattern) if model.has_tokenizer}
    return sorted(file for file in found if file.is_file())


def digest_of(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)).hexdigest()


def _listing(folder: Path) -> dict[str, list[str]]:
    """What we wrote there, as {digest: names}; nothing if the folder is not ours."""
    try:
        return dict(json.loads((folder / _LISTING).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


def check_tokenizer_destination(package: Path) -> Path:
    folder = package.with_suffix(".tokenizer")
    ours = {_LISTING, ".DS_Store"}.union(*_listing(folder).values())
    if folder.exists() and not (folder.is_dir() and {entry.name for entry in folder.iterdir()} <= ours):
        raise MLXBridgeError(f"{folder} holds something that mlxbridge did not write: move it first")
    return folder


def save_tokenizer(model: LanguageModel, package: Path) -> Path:
    folder, files = check_tokenizer_destination(package), tokenizer_files(model)
    with replacing(folder.resolve()) as new:
        new.mkdir()
        for file in files:
            shutil.copyfile(file, new / file.name)
        (new / _LISTING).write_text(json.dumps({digest_of(files): [file.name for file in files]}))
    return folder


def find_tokenizer(package: Path, digest: str) -> Path:
    """The folder that was saved with the package whose metadata holds `digest`."""
    folder = package.with_suffix(".tokenizer")
    if digest not in _listing(folder):
        problem = "belongs to another model" if folder.exists() else "is missing"
        raise MLXBridgeError(f"the tokenizer {folder} {problem}: convert again, or pass --tokenizer")
    return folder
