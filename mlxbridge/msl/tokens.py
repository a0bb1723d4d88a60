"""MSL as a list of tokens that can be edited and joined again, every line staying where it was."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

_LEXEME = re.compile(
    r"""
      (?P<directive>^[ \t]*\#(?![ \t]*define\b)(?:\\\n|[^\n])*)
    | (?P<define>^[ \t]*\#[ \t]*define\b)
    | (?P<newline>\n)
    | (?P<space>[^\S\n]+|\\\n|//(?:\\\n|[^\n])*|/\*.*?\*/)
    | (?P<token>
          "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])+'
        | \.?\d(?:[eEpP][+-]|[\w.'])*
        | \w+
        | :: | -> | \+\+ | -- | && | \|\| | <<=? | >>= | [-+*/%&|^=!<>]= | .
      )
    """,
    re.MULTILINE | re.DOTALL | re.VERBOSE,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}

END_OF_MACRO = ""


@dataclass
class Token:
    """`word` is what the source said. Rewrites replace `text`, or add text around it."""

    word: str
    line: int
    space: str  # the blanks, comments and directives before it
    text: str
    before: str = ""
    after: str = ""


@dataclass(frozen=True)
class Body:
    """A function or macro: its declaration begins at `head`, and its body is `start` to `stop`."""

    name: str
    head: int
    start: int
    stop: int
    is_macro: bool


class Tokens:
    def __init__(self, source: str) -> None:
        self.items: list[Token] = []
        line, space, in_macro = 1, "", False
        for match in _LEXEME.finditer(source):
            kind, text = match.lastgroup, match[0]
            if kind == "token" or (kind == "newline" and in_macro):
                in_macro &= kind == "token"
                self.items.append(Token(text if kind == "token" else END_OF_MACRO, line, space, text))
                space = ""
            else:
                in_macro |= kind == "define"
                space += text
            line += text.count("\n")
        self._trailing = space
        self._partner: dict[int, int] = {}
        self._openers: list[int] = []
        opened: list[int] = []
        for i, token in enumerate(self.items):
            if opened and token.word == _CLOSERS[self.word(opened[-1])]:
                self._partner[opened.pop()] = i
            self._openers.append(opened[-1] if opened else -1)
            if token.word in _CLOSERS:
                opened.append(i)

    def __getitem__(self, i: int) -> Token:
        return self.items[i]

    def __str__(self) -> str:
        return "".join(t.space + t.before + t.text + t.after for t in self.items) + self._trailing

    def word(self, i: int) -> str:
        """The word at `i`. Past either end, everything looks like the end of a macro."""
        return self.items[i].word if 0 <= i < len(self.items) else END_OF_MACRO

    def words(self, start: int = 0, stop: int | None = None) -> list[str]:
        return [token.word for token in self.items[start:stop]]

    def find(self, words: Collection[str]) -> Iterator[int]:
        return (i for i, token in enumerate(self.items) if token.word in words)

    def opener(self, i: int) -> int:
        """The position of the innermost bracket that is open at `i`, or -1."""
        return self._openers[i]

    def enclosing(self, i: int) -> str:
        """That bracket itself, or ""."""
        return self.word(self.opener(i))

    def is_member(self, i: int) -> bool:
        """Whether the declaration at `i` is in a struct, and not in a namespace or at the top."""
        scope = self.opener(i)
        return scope >= 0 and "namespace" not in self.words(self.start_of_specifiers(scope), scope)

    def past(self, i: int) -> int:
        """The position after the token at `i`, or after the bracket or template arguments that it opens."""
        if self.word(i) != "<" or not self.word(i - 1).isidentifier():
            return self._partner.get(i, i) + 1
        at = i + 1
        while self.word(at) not in (">", ";", ")", "]", "{", "}", "&&", "||", END_OF_MACRO):
            at = self.past(at)
        compares = "?" in self.words(i, at) and self.word(at + 1) not in ("(", "::", "{")  # a < b ? c : d > e
        return at + 1 if self.word(at) == ">" and not compares else i + 1

    def seek(self, i: int, stops: Collection[str]) -> int:
        """The first of `stops` from `i` on, outside nested brackets; or where the enclosing one closes."""
        while self.word(i) not in stops and self.word(i) not in (")", "]", "}", END_OF_MACRO):
            i = self.past(i)
        return i

    def past_statement(self, i: int) -> int:
        word = self.word(i)
        if word == "{":
            return self.past(i)
        if word == "do":
            return self.seek(self.past_statement(i + 1), (";",)) + 1
        if word not in ("if", "for", "while", "switch"):
            return self.seek(i, (";",)) + 1
        end = self.past_statement(self.past(self.seek(i, ("(",))))
        return self.past_statement(end + 1) if word == "if" and self.word(end) == "else" else end

    def erase(self, start: int, stop: int) -> None:
        """Leave nothing of these tokens, for the compiler or for later rewrites."""
        for token in self.items[start:stop]:
            token.word, token.text = ";", ""

    def start_of_specifiers(self, i: int) -> int:
        while self.word(i - 1).isidentifier() or self.word(i - 1) == "::":
            i -= 1
        return i

    def end_of_specifiers(self, i: int) -> int:
        return self.seek(i + 1, ("*", "&", "&&", "=", ";", ",", "(", "[", "{", ">", ":"))

    def declares_variable(self, i: int) -> bool:
        """Whether the address space at `i` is a variable's own, not that of what a pointer points to."""
        end = self.end_of_specifiers(i)
        return end > i + 1 and self.word(end) in ("=", ";", ",", "[", "{") and self.enclosing(i) != "("

    def in_angle_brackets(self) -> set[int]:
        """The positions among a template's parameters or arguments."""
        return {at for i in self.find(("<",)) for at in range(i, self.past(i))}

    def template_structs(self) -> list[tuple[int, int]]:
        """Where each `template <...> struct ...;` starts and stops."""
        starts = [i for i in self.find(("template",)) if self.word(self.past(i + 1)) in ("struct", "class")]
        return [(i, self.seek(i, (";",)) + 1) for i in starts]

    def bodies(self) -> list[Body]:
        """The functions, member functions and macros, in order. The last is the kernel."""
        found, i, head, name = [], 0, 0, None
        while i < len(self.items):
            word = self.word(i)
            if self[i].space.rstrip().endswith("define"):
                stop = self.words().index(END_OF_MACRO, i)
                found.append(Body(word, i, i + 1, stop, is_macro=True))
                i = stop
            elif word == "(" and self.word(i - 1) not in ("__attribute__", "alignas"):
                name = name or self.word(i - 1)
                i = self.past(i) - 1
            elif word == "{" and name:
                found.append(Body(name, head, i, self.past(i), is_macro=False))
                i = self.past(i) - 1
            if self.word(i) in (";", "{", "}", END_OF_MACRO):
                head, name = i + 1, None
            i += 1
        return found
