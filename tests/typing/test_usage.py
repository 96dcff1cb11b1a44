import subprocess
import sys
from pathlib import Path


def test_mypy_accepts_public_usage_and_catches_the_marked_mistakes():
    usage = Path(__file__).with_name("usage.py")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(usage)]
    done = subprocess.run(command, cwd=usage.parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
