"""Launch the job that tries some seeds."""

import json
import tempfile
from pathlib import Path

from support import forking
from support.layouts.cases import WORLD


def try_seeds(seeds):
    """Returns the failures, and how often each phase of each check has passed."""
    with tempfile.TemporaryDirectory() as folder:
        done = forking.torchrun(WORLD, Path(__file__).with_name("job.py"), folder, *seeds)
        assert done.returncode == 0, done.stderr + done.stdout[-4000:]
        result = json.loads(Path(folder, "result.json").read_text())
    return result["failures"], result["passed"]
