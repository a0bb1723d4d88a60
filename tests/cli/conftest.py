import json
from dataclasses import dataclass

import pytest

from mlxbridge.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def error(self):
        """The one line that a failure prints, besides progress and notes."""
        (line,) = [line for line in self.err.splitlines() if not line.startswith(("[", "mlxbridge: note"))]
        assert self.status != 0 and not self.out
        return line


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def command(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return command
