import logging
import os
from types import SimpleNamespace
from unittest import mock

import pytest

from micefleet.cli import main
from tests.services import clean_environment


@pytest.fixture
def micefleet_command(capsys, monkeypatch, tmp_path):
    """Runs the command in this process and an empty folder, and undoes what it sets up."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger(), "handlers", [])

    def run(*arguments, code=0):
        found = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert found == code, err
        return SimpleNamespace(out=out, err=err)

    with mock.patch.dict(os.environ, clean_environment(), clear=True):
        yield run
