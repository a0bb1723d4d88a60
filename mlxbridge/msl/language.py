"""What C++ accepts and Metal does not, as far as a kernel's tokens show it."""

import re

from mlxbridge.msl.generated import Generated
from mlxbridge.msl.tokens import Tokens

_BUILT_IN_TYPE = re.compile(
    r"(packed_)?(bool|u?(char|short|int|long)|half|b?float)[234]?|(u?int\d+|b?float16)_t"
)
# Any other word among a declaration's specifiers is an address space, or may be a macro for one.
_PLAIN_SPECIFIERS = {"const", "constexpr", "inline", "static", "unsigned", "volatile"}


def check_language(tokens: Tokens, generated: Generated) -> None:
    *others, kernel = tokens.bodies()
    in_helper = {i for body in others if not body.is_macro for i in range(body.start, body.stop)}
    in_code = {i for body in (*others, kernel) for i in range(body.start, body.stop)}
    in_code |= tokens.in_angle_brackets()
    for i, token in enumerate(tokens.items):
        word, following = token.word, tokens.word(i + 1)
        problem = None
        if re.fullmatch("double[234]?", word) or word == following == "long":
            problem = f"Metal has no {'long long' if word == 'long' else word}"
        elif word == "threadgroup" and i in in_helper and tokens.declares_variable(i):
            problem = "Metal allows threadgroup variables in the kernel's own body only"
        elif _BUILT_IN_TYPE.fullmatch(word) or (i >= kernel.start and word in generated.type_names):
            specifiers = set(tokens.words(tokens.start_of_specifiers(i), i))
            if specifiers <= _PLAIN_SPECIFIERS:
                if following in ("*", "&"):
                    problem = "a pointer or reference needs an address space in Metal"
                elif i not in in_code and _declares_global(tokens, i, specifiers):
                    problem = "in Metal a variable outside a function must be `constant`"
        if problem:
            raise generated.error(problem, token.line)


def _declares_global(tokens: Tokens, i: int, specifiers: set[str]) -> bool:
    """Whether the type at `i`, outside any function, begins a variable that is not an ordinary member."""
    if tokens.enclosing(i) == "(" or tokens.word(i + 1) == "operator" or tokens.word(i + 2) not in ("=", "["):
        return False
    return bool(specifiers if tokens.enclosing(i) == "" else specifiers & {"static", "constexpr"})
