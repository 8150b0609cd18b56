import os

import pytest

from whynan import faults

os.environ[faults.STRICT] = "1"


@pytest.fixture
def faults_become_notes(monkeypatch):
    """Turn strict mode off, for a test of what a user sees when whynan has a bug."""
    monkeypatch.delenv(faults.STRICT)
