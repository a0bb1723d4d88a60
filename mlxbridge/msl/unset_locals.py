"""Marks the local variables that are declared without a value, for host/unset_locals.h."""

from collections.abc import Iterator

from mlxbridge.msl.tokens import Token, Tokens

_MOST_VARIABLES = 255  # the emulator numbers them in a byte; later ones share the last number
_NOT_OF_A_LOCAL = {
    *("case", "do", "else", "goto", "return", "typedef", "using"),
    *("class", "enum", "struct", "union"),
    *("constexpr", "extern", "static"),
}


def mark_unset_locals(tokens: Tokens) -> None:
    count = 0
    for body in tokens.bodies():
        if body.is_macro:
            continue
        # A marked name becomes a reference, which decltype would tell.
        typed = {tokens.word(i + 2) for i in range(body.start, body.stop) if tokens.word(i) == "decltype"}
        for i in range(body.start + 1, body.stop):
            if tokens.word(i - 1) not in (";", "{", "}") or not _is_in_block(tokens, i):
                continue
            for name in _declared_without_value(tokens, i):
                if name.word not in typed:
                    count = min(count + 1, _MOST_VARIABLES)
                    name.text = f"msl_storage_of_{name.word}"
                    tokens[tokens.seek(i, (";",))].after += f" MSL_UNSET({name.word}, {name.text}, {count});"


def _is_in_block(tokens: Tokens, i: int) -> bool:
    """And not among a struct's members."""
    opener = tokens.opener(i)
    while opener > 0 and tokens.word(opener - 1) not in (";", "{", "}", "class", "enum", "struct", "union"):
        opener -= 1
    return tokens.enclosing(i) == "{" and tokens.word(opener - 1) in (";", "{", "}", "")


def _declared_without_value(tokens: Tokens, start: int) -> Iterator[Token]:
    """The names in the statement at `start`, if it is one like `float a, b[4], c = 0;`."""
    end = start
    while tokens.word(end).isidentifier() or tokens.word(end) == "::" or tokens.past(end) > end + 1:
        if tokens.word(end) in ("(", "[", "{"):
            break
        end = tokens.past(end)
    words, stop = tokens.words(start, end), tokens.seek(start, (";",))
    is_declaration = len(words) > 1 and words[-1].isidentifier() and words[-2] != "::"
    if not is_declaration or not _NOT_OF_A_LOCAL.isdisjoint(words) or tokens.word(stop) != ";":
        return
    if {"threadgroup", "constant"}.intersection(words) or tokens.word(end) not in ("[", ",", ";", "="):
        return
    name = end - 1
    while name < stop:
        after = name + 1
        while tokens.word(after) == "[":
            after = tokens.past(after)
        # In `float c, s = sincos(x, c);` the statement itself sets `c`.
        if tokens.word(after) in (",", ";") and tokens.word(name) not in tokens.words(after, stop):
            yield tokens[name]
        name = tokens.seek(after, (",", ";")) + 1
