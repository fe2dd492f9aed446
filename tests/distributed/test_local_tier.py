from support import SUPPORT, forking, module

module("torch")
from support.tier_ranks import PHASES  # noqa: E402


def test_a_kill_in_any_phase_and_the_loss_of_any_folders_cost_only_undrained_steps(tmp_path):
    for phase in PHASES:
        killed = forking.torchrun(3, SUPPORT / "tier_ranks.py", tmp_path, phase)
        assert "SIGKILL" in killed.stderr, killed.stderr
    done = forking.torchrun(3, SUPPORT / "tier_ranks.py", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr[-9000:]
