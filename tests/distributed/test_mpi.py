import statekeep as sk
from support import ROOT, SUPPORT, needs, raw_bytes
from support.servers import mpiexec


def test_an_mpi_job_resumes_exactly_writes_a_file_a_rank_and_names_an_absent_one(tmp_path):
    needs((ROOT / ".tools" / "ready").exists(), "MPI (`make tools`)")
    script, whole, broken = SUPPORT / "mpi_job.py", tmp_path / "whole", tmp_path / "broken"
    done = mpiexec(3, script, whole, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("rank 1 did not arrive within 1 s") == 2
    assert sorted(path.name for path in whole.iterdir()) == ["net.bin.rank.0", "net.bin.rank.2", "run"]
    assert mpiexec(3, script, broken, 2, capture_output=True).returncode != 0
    assert sk.Run(broken / "run").latest.step == 3
    assert mpiexec(3, script, broken, capture_output=True).returncode == 0
    for rank in range(3):
        assert raw_bytes.read(f"{whole}.rank{rank}") == raw_bytes.read(f"{broken}.rank{rank}")
    assert len({array.tobytes() for array in sk.load(whole / "run")["own"].values()}) == 3
