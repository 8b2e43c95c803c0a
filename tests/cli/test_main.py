"""Tests the commands that need no campaign and no database."""

import json
import subprocess
import sys

from farm import __version__
from farm.campaign.schema import json_schema


def printed(*arguments):
    return subprocess.check_output([sys.executable, "-m", "farm", *arguments], text=True)


def test_the_version_is_printed():
    assert printed("--version") == f"farm {__version__}\n"


def test_the_schema_is_printed():
    assert json.loads(printed("schema")) == json_schema()
