"""The campaign in short form. `python -m chaos` runs it at full size."""

import random
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from chaos import campaign, faults
from chaos.plan import Plan
from chaos.servers import MissingProgram
from tests.support.requirements import missing

SHORT = Plan("sqlite", 1000, 1, gap=0.3, longest_fault=2, lease=1.5, patience=30, time_limit=100)
EVERY_KIND = len(faults.PROCESS_FAULTS | faults.SERVER_FAULTS)


def run(**changes):
    # Not `tmp_path`, which a server that runs as another user cannot enter.
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o711)
        try:
            report = campaign.run(replace(SHORT, **changes), folder)
        except MissingProgram as error:
            missing(str(error))
        children = psutil.Process().children(recursive=True)
        assert [child for child in children if name in child.as_dict(["cwd"], "")["cwd"]] == []
        return report


def test_every_promise_outlasts_every_kind_of_fault():
    report = run(database="postgres", messages=1500, faults=EVERY_KIND)
    assert not report.broken, str(report)
    assert report.figures["all faults"].startswith(f"{EVERY_KIND},")


def test_the_checker_notices_broken_fencing():
    report = run(messages=100, only=("stale_owner",), relays=2, producers=1, sabotage="fencing")
    assert "wrongly dead" in report.broken, str(report)


def test_the_checker_notices_broken_ordering():
    report = run(messages=2000, only=("kill_relay",), relays=2, sabotage="ordering")
    assert "out of order" in report.broken, str(report)


@pytest.mark.parametrize("database", ["postgres", "sqlite"])
def test_the_seed_fixes_the_faults(database):
    plan = Plan(database, 1, 50)
    first, again, other = (faults.schedule(plan, random.Random(seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert set(first) >= faults.PROCESS_FAULTS.keys()
    assert (set(first) >= faults.SERVER_FAULTS.keys()) == (database != "sqlite")
