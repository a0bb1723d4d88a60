"""MiniLM's sentence embeddings as a Core ML package, and a small search with it.

The model code is mlx-vlm's. The package has a function for each of three lengths, which share their weights.
It is loaded again to embed other sentences, and those embeddings are checked against the PyTorch original.

pip install '.[examples]' && python examples/sentence_embeddings.py [QUESTION ...] [-o minilm.mlpackage]
"""

import argparse
import sys
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
import torch
from mlx_vlm.embedding_loader import load_embedding_model
from mlx_vlm.utils import get_model_path
from transformers import AutoModel, AutoTokenizer, PreTrainedTokenizerBase

import mlxbridge

# In tokens. The model was trained on texts of up to the last, and longer ones are cut there.
LENGTHS = 16, 64, 256
LEAST_COSINE = 0.9999
EXAMPLE = "The ferry leaves the harbour at dawn, and reaches the island before noon. "
PASSAGES = [
    "Knead the dough for ten minutes, then let it rise in a warm place until it has doubled.",
    "Restart the router if the light keeps blinking.",
    "Jupiter is the largest planet, with more than twice the mass of all the others together.",
    "Refunds reach your account within 5–7 working days.",
    "A marathon is 42.195 km long. " + "Runners train for months, and most take over four hours. " * 8,
]
QUESTIONS = ["How do I bake bread?", "my wifi is down", "When will I get my money back?"]


def tokenized(tokenizer: PreTrainedTokenizerBase, text: str, length: int) -> list[mx.array]:
    """The ids and the mask, each [1, length]."""
    tokens = tokenizer([text], padding="max_length", truncation=True, max_length=length)
    return [mx.array(tokens["input_ids"]), mx.array(tokens["attention_mask"])]


def convert(name: str, tokenizer: PreTrainedTokenizerBase, path: str) -> None:
    model = load_embedding_model(get_model_path(name))

    def embed(input_ids: mx.array, attention_mask: mx.array) -> dict[str, mx.array]:
        return {"embedding": model(input_ids, attention_mask).text_embeds[0]}

    functions = {
        f"length_{n}": mlxbridge.Example(embed, tokenized(tokenizer, EXAMPLE * (n // 16), n)) for n in LENGTHS
    }
    program = mlxbridge.convert_functions(functions)
    program.save(path)
    print(program.report)


def embeddings(
    program: mlxbridge.Program, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]
) -> np.ndarray:
    """Each text is padded to the shortest length that holds it, and the program picks that function."""
    rows = []
    for text in texts:
        count = len(tokenizer.encode(text, truncation=True, max_length=LENGTHS[-1]))
        length = min(n for n in LENGTHS if n >= count)
        rows.append(program(*tokenized(tokenizer, text, length))["embedding"])
    return np.stack(rows)


def in_pytorch(name: str, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> np.ndarray:
    tokens = tokenizer(
        list(texts), padding=True, truncation=True, max_length=LENGTHS[-1], return_tensors="pt"
    )
    with torch.no_grad():
        states = AutoModel.from_pretrained(name)(**tokens).last_hidden_state
    return torch.nn.functional.normalize((states * tokens["attention_mask"][..., None]).sum(1)).numpy()


def main(arguments: list[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a Hugging Face id or a folder"
    )
    parser.add_argument("-o", "--output", default="minilm.mlpackage")
    options = parser.parse_args(arguments)
    tokenizer = AutoTokenizer.from_pretrained(options.model)

    convert(options.model, tokenizer, options.output)
    texts = [*PASSAGES, *options.questions]
    found = embeddings(mlxbridge.load(options.output), tokenizer, texts)
    passages, questions = np.split(found, [len(PASSAGES)])
    for question, scores in zip(options.questions, questions @ passages.T, strict=True):
        print(f"{question}\n    {scores.max():.2f}  {PASSAGES[scores.argmax()][:90]}")
    cosine = (found * in_pytorch(options.model, tokenizer, texts)).sum(1).min()
    print(f"Over {len(texts)} texts, the least cosine with PyTorch's embedding is {cosine:.6f}.")
    return cosine >= LEAST_COSINE


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
