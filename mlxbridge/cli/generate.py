"""Stream text from a language model that was converted with a cache."""

import io
import os
import sys
import time
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from mlxbridge.cli.arguments import add_compute_units, add_package, add_trust, count_up_to, not_negative
from mlxbridge.cli.output import report

# No token is longer, so a prompt with more for each slot cannot fit.
_CHARACTERS_A_TOKEN = 256


def add_arguments(parser: ArgumentParser) -> None:
    add_package(parser)
    parser.add_argument("prompt", help="the text, or - to read it from standard input")
    parser.add_argument(
        "--max-tokens", type=count_up_to(2**31), default=256, metavar="N", help="(default: 256)"
    )
    parser.add_argument(
        "--temperature", type=not_negative, default=0.0, help="(default: 0, the likeliest token)"
    )
    parser.add_argument("--seed", type=int, help="for sampling")
    parser.add_argument(
        "--raw", action="store_true", help="continue the prompt as it is, without the chat template"
    )
    parser.add_argument(
        "--tokenizer", type=Path, metavar="FOLDER", help="(default: the one beside the package)"
    )
    add_compute_units(parser)
    add_trust(parser)


def run(options: Namespace) -> int:
    from mlxbridge.lm.loading import load_tokenizer
    from mlxbridge.lm.session import Session
    from mlxbridge.lm.tokenizer_files import DIGEST_KEY, find_tokenizer
    from mlxbridge.runtime import load

    program = load(
        options.package, allow_kernels=options.trust_remote_code, compute_units=options.compute_units
    )
    session = Session.of(program)
    question = _prompt(options.prompt, session.context)
    folder = options.tokenizer or find_tokenizer(options.package, program.metadata[DIGEST_KEY])
    tokenizer = load_tokenizer(folder, options.trust_remote_code)
    prompt = _encode(tokenizer, question, options.raw)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")

    text, tokens, start = tokenizer.detokenizer, [], time.perf_counter()
    for token in islice(_tokens(session, prompt, options), options.max_tokens):
        if token in tokenizer.eos_token_ids:
            stop = "end"
            break
        tokens.append(token)
        text.add_token(token)
        if not options.json:
            print(text.last_segment, end="", flush=True)
    else:
        stop = "max_tokens" if len(tokens) == options.max_tokens else "context"
    text.finalize()
    if options.json:
        facts = {"text": text.text, "tokens": tokens, "prompt_tokens": len(prompt), "stop": stop}
        report(
            options,
            facts
            | {"seconds": time.perf_counter() - start, "compute_units": program["decode"].compute_units},
            (),
        )
    else:
        print(text.last_segment)
    if stop == "context":
        warnings.warn(f"the text stops here because the context of {session.context} is full", stacklevel=1)
    return 0


def _prompt(argument: str, context: int) -> str:
    """In UTF-8, whatever the locale is."""
    longest = _CHARACTERS_A_TOKEN * context
    try:
        if argument != "-":
            prompt = os.fsencode(argument).decode("utf-8-sig")
        elif isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
            prompt = sys.stdin.read(longest + 1)
        else:
            prompt = sys.stdin.read(longest + 1) if sys.stdin else ""
    except UnicodeError:
        raise ValueError("the prompt is not UTF-8 text") from None
    if len(prompt) > longest:
        raise ValueError(f"over {longest:,} characters do not fit the context of {context}")
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    return prompt


def _encode(tokenizer: Any, prompt: str, raw: bool) -> list[int]:
    if raw or not tokenizer.has_chat_template:
        return tokenizer.encode(prompt)
    messages = [{"role": "user", "content": prompt}]
    chat = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return tokenizer.encode(chat, add_special_tokens=False)


def _tokens(session: Any, prompt: list[int], options: Namespace) -> Iterator[int]:
    import mlx.core as mx

    if not options.temperature:
        return session.generate(prompt)
    if options.seed is not None:
        mx.random.seed(options.seed % 2**64)
    return session.generate(prompt, lambda logits: mx.random.categorical(logits / options.temperature))
