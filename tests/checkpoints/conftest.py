from dataclasses import dataclass

import pytest

from whynan.cli import main


@dataclass
class Inspected:
    status: int
    stdout: str
    stderr: str

    @property
    def said(self):
        """The report without its line breaks and padding."""
        return " ".join(self.stdout.split())

    @property
    def refusal(self):
        assert (self.status, self.stdout) == (2, "")
        [line] = self.stderr.splitlines()
        return line


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    """inspect("a.pt", "b.pt") runs the command. The test runs in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*paths):
        capsys.readouterr()
        status = main(["inspect", *map(str, paths)])
        result = Inspected(status, *capsys.readouterr())
        print(result.stdout, result.stderr)
        return result

    return run
