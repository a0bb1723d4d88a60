"""Rewrites the parts of MSL that are not C++ into the macros and calls of custom_kernels/dialect."""

import re
from dataclasses import dataclass

from mlxbridge.msl.divergence import SIMD_FUNCTION, mark_divergence
from mlxbridge.msl.generated import Generated
from mlxbridge.msl.language import check_language
from mlxbridge.msl.tokens import END_OF_MACRO, Tokens
from mlxbridge.msl.unset_locals import mark_unset_locals

ADDRESS_SPACES = ("constant", "device", "thread", "threadgroup")

_SHORT_FLOAT = re.compile(r"(packed_)?(half|bfloat)[234]?|b?float16_t|[\d.]+(h|bf)")
_FLOAT_LITERAL = re.compile(
    r"((?:\d+\.\d*|\.\d+|\d+(?=e))(?:e[+-]?\d+)?|0x[\da-f.]+p[+-]?\d+)(h|bf|)", re.IGNORECASE
)
_WAITS_FOR_OTHERS = re.compile(
    rf"threadgroup_barrier|(make_filled_)?simdgroup_(matrix|\w+8x8)|{SIMD_FUNCTION.pattern}"
)
_SWIZZLE = re.compile(r"[xyzw]{2,4}|[rgba]{2,4}")
_ASSIGNMENT = re.compile(r"([-+*/%&|^]|<<|>>)?=")
_METAL_INCLUDE = re.compile(r"#[ \t]*include[ \t]*<(metal_\w+|simd/simd\.h)>")
_UNROLL = re.compile(r"#[ \t]*pragma[ \t]+clang[ \t]+loop[ \t]+unroll\((full|enable)\)")


@dataclass(frozen=True)
class Translation:
    code: str
    cooperative: bool  # threads share memory or wait for each other


def translate(
    generated: Generated, *, fibers: bool = False, unset_locals: bool = False, address_spaces: bool = False
) -> Translation:
    """C++ for the kernel, line for line.

    `fibers` adds what the host's scheduler needs in order to follow SIMD lanes, and `unset_locals` what
    the emulator needs to find a read of one. `address_spaces` is for the build that checks them, where
    they too keep the arms of a conditional from having one type.
    """
    tokens = Tokens(_UNROLL.sub("#pragma unroll", _METAL_INCLUDE.sub("", generated.text)))
    check_language(tokens, generated)
    if not address_spaces:
        _drop_address_space_overloads(tokens)
    _rewrite_signature(tokens)
    shares_memory = _rewrite_address_spaces(tokens)
    _rewrite_literals(tokens)
    _rewrite_swizzles(tokens)
    words = set(tokens.words())
    if address_spaces or any(
        map(_SHORT_FLOAT.fullmatch, words | set(re.findall(r"\w+", generated.function)))
    ):
        _rewrite_conditionals(tokens)
    if unset_locals:
        mark_unset_locals(tokens)
    if fibers:
        mark_divergence(tokens)
    waits = any(_WAITS_FOR_OTHERS.fullmatch(word) for word in words)
    return Translation(str(tokens), shares_memory or waits)


def _drop_address_space_overloads(tokens: Tokens) -> None:
    """Where there are no address spaces, functions or structs that differ in nothing else are the same."""
    spans = [(body.head, body.stop) for body in tokens.bodies() if not body.is_macro]
    seen = set()
    for start, stop in [*spans, *tokens.template_structs()]:
        ignored = {*ADDRESS_SPACES} if tokens.is_member(start) else {*ADDRESS_SPACES, "const"}
        key = tokens.opener(start), *(word for word in tokens.words(start, stop) if word not in ignored)
        if key in seen:
            tokens.erase(start, stop)
        seen.add(key)


def _rewrite_signature(tokens: Tokens) -> None:
    """Drop Metal's attributes, and tell the compiler that buffers do not overlap."""
    kernel = tokens.bodies()[-1]
    start = tokens.words().index("[", kernel.head)
    tokens[start].before = "MSL_INLINE"
    for i in tokens.find(("[",)):
        if tokens.word(i + 1) == "[" and (i == start or tokens.enclosing(i) == "("):
            tokens.erase(i, tokens.past(i))
    for i in range(start, kernel.start):
        if tokens.word(i) == "*":
            is_input = tokens.word(tokens.start_of_specifiers(i)) == "const"
            tokens[i].after = " MSL_INPUT" if is_input else " MSL_OUTPUT"


def _rewrite_address_spaces(tokens: Tokens) -> bool:
    """Returns whether the kernel declares threadgroup memory."""
    shares_memory = False
    for i in tokens.find(ADDRESS_SPACES):
        token = tokens[i]
        end = tokens.end_of_specifiers(i)
        if _qualifies_method(tokens, i):
            token.text = ""
        elif token.word == "threadgroup" and tokens.declares_variable(i):
            _declare_threadgroup_variables(tokens, i)
            shares_memory = True
        elif token.word == "constant" and "const" not in tokens.words(tokens.start_of_specifiers(i), end):
            token.text = "const MSL_CONSTANT"
        else:
            token.text = f"MSL_{token.word.upper()}"
    return shares_memory


def _qualifies_method(tokens: Tokens, i: int) -> bool:
    follows_parameters = tokens.word(tokens.start_of_specifiers(i) - 1) == ")"
    return follows_parameters and tokens.word(i + 1) in ("{", ":", ";", "=", "->", "noexcept")


def _declare_threadgroup_variables(tokens: Tokens, i: int) -> None:
    """`threadgroup T a[4], b;` names its types with a typedef, and leaves the storage to the target."""
    tokens[i].text = "typedef"
    start, end = max(i - 4, 0), tokens.seek(i, (";",))
    while i < end:
        name = tokens[tokens.seek(i, ("[", ",", ";")) - 1]
        name.text = f"msl_type_of_{name.word}"
        tokens[end].after += f" MSL_THREADGROUP_VARIABLE({name.word}, {name.text});"
        i = tokens.seek(i, (",", ";")) + 1
    for at in range(start, end):
        if tokens.word(at) == "alignas":
            tokens.erase(at, tokens.past(at + 1))


def _rewrite_literals(tokens: Tokens) -> None:
    """With no double in Metal, `0.5` is a float."""
    for token in tokens.items:
        if match := _FLOAT_LITERAL.fullmatch(token.word):
            kind = {"": "", "h": "half", "bf": "bfloat"}[match[2].lower()]
            token.text = f"{kind}({match[1]}f)" if kind else f"{match[1]}f"


def _rewrite_swizzles(tokens: Tokens) -> None:
    members = set()
    for i in tokens.find(("struct", "class", "union")):
        body = tokens.seek(i, ("{", ";", ",", ">"))
        members |= {tokens.word(at) for at in range(body, tokens.past(body)) if tokens.word(at - 1) != "."}
    for i in tokens.find((".", "->")):
        word = tokens.word(i + 1)
        if _SWIZZLE.fullmatch(word) and word not in members:
            method = "part" if _ASSIGNMENT.fullmatch(tokens.word(i + 2)) else "swizzle"
            tokens[i + 1].text = f"{method}({', '.join(str('xyzwrgba'.index(c) % 4) for c in word)})"


def _rewrite_conditionals(tokens: Tokens) -> None:
    """Give the arms of each `c ? a : b` one type, should one be a half or bfloat. Inner ones go first."""
    in_template = tokens.in_angle_brackets()
    for i in reversed([i for i in tokens.find(("?",)) if i not in in_template]):
        colon = _past_arm(tokens, i + 1)
        end = _past_arm(tokens, colon + 1)
        is_assigned_to = tokens.word(end) == ")" and _ASSIGNMENT.fullmatch(tokens.word(end + 1))
        if tokens.word(colon) != ":" or end == colon + 1 or is_assigned_to:
            continue
        arms = [tokens.items[i + 1 : colon], tokens.items[colon + 1 : end]]
        texts = ["".join(" " * bool(t.space) + t.before + t.text + t.after for t in arm) for arm in arms]
        # Each link of a chain doubles the text, so a long chain keeps its outer links as they are.
        if any(len(text) > 4000 for text in texts):
            continue
        for arm, other in zip(arms, reversed(texts), strict=True):
            arm[0].before = f"msl::detail::arm<decltype(msl::detail::by_value({other}))>(" + arm[0].before
            arm[-1].after += ")"


def _past_arm(tokens: Tokens, i: int) -> int:
    while tokens.word(i := tokens.seek(i, ("?", ":", ",", ";", END_OF_MACRO))) == "?":
        i = _past_arm(tokens, i + 1) + 1
    return i
