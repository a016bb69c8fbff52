import json
from dataclasses import dataclass

import pytest

from tests.helpers import byte_tokenizer, stock
from ttt.cli.main import main


@dataclass
class Result:
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def fails_with(self, message):
        """One line that names the cause, and nothing on standard output."""
        assert (self.code, self.out, self.err.count("Error: ")) == (1, "", 1), self
        return message in self.err.splitlines()[-1]


@pytest.fixture
def cli(capsys):
    def call(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return Result(stop.value.code, *capsys.readouterr())

    return call


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def ttt(cli, store):
    return lambda *args: cli(*args, "--store", store)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    stock().save_pretrained(folder)
    byte_tokenizer(adds_start=True).save_pretrained(folder)
    return folder
