import re
import runpy

import pytest

import statekeep as sk
from support import ROOT, assert_same
from support.relaunching import Crash

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


def test_the_example_ends_the_same_after_a_kill(tmp_path, capsys, monkeypatch):
    def die(*_):
        raise Crash

    main = runpy.run_path(ROOT / "examples" / "accelerate_loop.py")["main"]
    main(tmp_path / "unbroken")
    unbroken = capsys.readouterr().out.splitlines()
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr("os.kill", die)
        main(tmp_path / "broken", "90")
    main(tmp_path / "broken")
    assert capsys.readouterr().out.splitlines() == unbroken
    first, _, last = (float(line.split()[-1]) for line in unbroken)
    assert last < first
    ends = [sk.Run(tmp_path / name, {}).latest for name in ("broken", "unbroken")]
    assert [end.step for end in ends] == [3 * 57] * 2
    assert_same(*(sk.load(end.path)["model"] for end in ends))


def test_the_code_on_the_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs" / "accelerate.md").read_text(), re.DOTALL | re.MULTILINE
    )
    names = runpy.run_path(ROOT / "tests" / "support" / "docs_prelude.py")
    exec("\n".join(blocks), names)
    assert names["run"].latest.step == 6
