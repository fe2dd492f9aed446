"""What is called a replica is verified, and what differs is stored for each rank."""

import json
import shutil

import numpy as np
import pytest

import statekeep as sk
from statekeep.distributed import messages
from statekeep.distributed.leader import Leader
from statekeep.distributed.part import Part
from statekeep.native import folder as folders
from statekeep.snapshot.arrays import Array, NumpyPiece
from statekeep.snapshot.tree import Branch, Snapshot
from statekeep.storage.locating import locate
from support import SUPPORT, forking, module

torch = module("torch")
pytestmark = pytest.mark.xdist_group("replicas")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The ranks make their own checks too."""
    folder = tmp_path_factory.mktemp("replicas")
    done = forking.torchrun(3, SUPPORT / "replica_ranks.py", folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_bytes())["statekeep.manifest"]


def files_with(folder, name):
    return [file for file in sorted(folder.glob("*.safetensors")) if name in sk.open(file).arrays]


def test_one_process_gets_rank_0s_values_with_a_warning_that_leaves_out_buffers(job, tmp_path):
    folder = job / "each_rank_gets_its_own_values"

    def converted():
        sk.convert(folder, tmp_path / "one.safetensors")
        return sk.load(tmp_path / "one.safetensors")

    for read in (lambda: sk.load(folder), lambda: sk.open(folder), converted):
        with pytest.warns(sk.CheckpointWarning) as caught:
            assert read()["loose"].tolist() == [0, 0, 0]
        named = [line.strip() for line in str(caught[0].message).splitlines()[1:-1]]
        assert named == ["model/expert.weight", "model/expert.bias", "loose"]
    with pytest.warns(sk.CheckpointWarning, match="expert.weight"):
        sk.diff(folder, tmp_path / "one.safetensors")
    with pytest.warns(sk.CheckpointWarning, match="expert.weight"):
        sk.average([folder, folder], tmp_path / "mean.safetensors", root="model")
    assert sk.load(folder, root="model", include="norm.*")["norm.running_mean"].tolist() == [0, 0]


def test_equal_copies_are_stored_once(job):
    folder = job / "each_rank_gets_its_own_values"
    names = ("model/router.weight", "model/expert.weight", "loose")
    assert [len(files_with(folder, name)) for name in names] == [1, 2, 3]


def test_damage_to_another_ranks_copy_is_found(job, tmp_path):
    shutil.copytree(job / "only_buffers_differ", tmp_path / "copy")
    file = files_with(tmp_path / "copy", "model/running_mean")[-1]
    file.write_bytes(file.read_bytes().replace(np.full(2, 2, "f4").tobytes(), bytes(8)))
    with pytest.raises(sk.CorruptCheckpointError, match="model/running_mean"):
        sk.verify(tmp_path / "copy")


def test_only_what_a_reader_of_format_1_would_misread_is_format_2(job):
    assert manifest_of(job / "only_buffers_differ")["version"] == 1
    contents = manifest_of(job / "each_rank_gets_its_own_values")
    assert (contents["version"], contents["features"]) == (2, ["differing replicas"])


def test_a_feature_that_is_not_known_is_named(job, tmp_path):
    contents = folders.read_manifest(locate(job / "only_buffers_differ"), folders.FolderManifest, None)
    contents.version, contents.features = 2, ["teleport"]
    (tmp_path / "manifest.json").write_bytes(folders.encode(contents, tmp_path, None))
    with pytest.raises(sk.FormatError, match=r"teleport.*Upgrade"):
        sk.load(tmp_path)


def test_a_large_manifest_is_compressed_and_its_step_resumes(tmp_path):
    def launch(until):
        state = {"text": "word " * (7 << 20), "w": np.zeros(2)}
        with sk.Run(tmp_path, state) as run:
            for _ in run.steps(until):
                state["w"] += 1
            run.report(loss=until)
        return run, state

    assert launch(1)[0].latest.metrics == {"loss": 1}
    run, state = launch(2)
    assert (run.resumed.step, state["w"][0]) == (1, 2)
    assert (run.latest.path / "manifest.json").stat().st_size < 1 << 20
    assert manifest_of(run.latest.path)["features"] == ["compressed manifest"]


class OnDevice(NumpyPiece):
    """Its hash is not the host's."""

    is_on_device = True

    def start_fingerprint(self):
        return self.view().tobytes


@pytest.mark.parametrize(
    ("pieces", "values", "writes"),
    [
        ((OnDevice, OnDevice), (0, 0), 1),
        ((OnDevice, OnDevice), (0, 1), 2),
        ((OnDevice, NumpyPiece), (0, 0), 1),
        ((NumpyPiece, OnDevice), (0, 1), 2),
    ],
)
def test_replicas_are_compared_wherever_they_lie(pieces, values, writes):
    arrays = [Array(np.dtype("i8"), (2,), (cls(np.full(2, value)),)) for cls, value in zip(pieces, values, strict=True)]
    parts = [Part(Snapshot(Branch("dict", {"w": array}))) for array in arrays]
    talk = Leader(None).lead(parts[0], [part.offer() for part in parts], str)
    answers = next(talk)
    while not isinstance(answers[0], messages.Order):
        answers = talk.send([part.reply(answer) for part, answer in zip(parts, answers, strict=True)])
    assert sum(order.writes[0] for order in answers) == writes
