"""Marks where the lanes of a SIMD group may part ways, for the scheduler in host/scheduler.h.

On a GPU, lanes that take different branches meet again where the branch ends. Fibers only do so if told.
"""

import re

from mlxbridge.msl.tokens import Body, Tokens

SIMD_FUNCTION = re.compile(
    r"simdgroup_(barrier|load|store|multiply|multiply_accumulate)"
    r"|(simd|quad)_(sum|product|min|max|and|or|xor|any|all|ballot|is_first"
    r"|active_threads_mask|(prefix|shuffle|broadcast)\w*)"
)


def mark_divergence(tokens: Tokens) -> None:
    """Scope every branch, loop and function that holds a SIMD function or calls something that does."""
    names = set(filter(SIMD_FUNCTION.fullmatch, tokens.words()))
    for body in tokens.bodies():
        if names.intersection(tokens.words(body.start, body.stop)):
            names.add(body.name)
            if not body.is_macro:
                tokens[body.start].after += " MSL_SCOPE;"
                _drop_constexpr(tokens, body)
    ends_of_do = {tokens.past_statement(i + 1) for i in tokens.find(("do",))}
    for i in tokens.find(("if", "for", "while", "do", "switch")):
        word = tokens.word(i)
        if i in ends_of_do or tokens.word(i + 1) == "constexpr":
            continue
        if not names.intersection(tokens.words(i, tokens.past_statement(i))):
            continue
        if word != "if":
            tokens[i].before = "MSL_LOOP " + tokens[i].before
        if word in ("if", "for", "while"):
            _scope_condition(tokens, i)


def _drop_constexpr(tokens: Tokens, body: Body) -> None:
    """Metal lets a constexpr function call SIMD functions, but C++ lets it hold no scope."""
    for token in tokens.items[body.head : body.start]:
        if token.word == "constexpr":
            token.text = ""


def _scope_condition(tokens: Tokens, i: int) -> None:
    """A variable declared as the condition lives for one pass through the body."""
    start, stop = i + 2, tokens.past(i + 1) - 1
    first_semicolon = tokens.seek(start, (";",))
    if first_semicolon < stop:
        start = first_semicolon + 1
        stop = tokens.seek(start, (";",))
    elif tokens.word(i) == "for":
        return  # over a range, which is the same for every lane
    if start == stop:
        tokens[stop].before = "MSL_BRANCH(true)"
    else:
        tokens[start].before = "MSL_BRANCH(" + tokens[start].before
        tokens[stop - 1].after += ")"
