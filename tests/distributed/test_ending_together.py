import statekeep as sk
from support import SUPPORT, forking, module

module("torch")


def test_stop_or_finish_on_one_rank_acts_on_all(tmp_path):
    done = forking.torchrun(2, SUPPORT / "ending_ranks.py", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    saved = {folder.name: [step.step for step in sk.Run(folder).checkpoints] for folder in tmp_path.iterdir()}
    assert saved == {"stopped-0": [2, 5], "stopped-1": [2, 5], "finished-0": [2], "finished-1": [2]}
