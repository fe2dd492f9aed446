"""What can be wrong with a ZeRO checkpoint. tests/real_frameworks has DeepSpeed judge its weights and moments."""

import shutil

import pytest

import statekeep as sk
from support import corpus, flip

SAMPLES = corpus.SAMPLES / "deepspeed"
RANK_1 = "global_step2/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"


@pytest.fixture(params=["stage2", "stage3"])
def folder(request, tmp_path):
    return shutil.copytree(SAMPLES / request.param, tmp_path / "copy")


def test_each_trained_parameter_has_its_moments_and_its_group(folder):
    state = sk.load(folder / "global_step2", into="numpy")
    trained = set(state["model"]) - {"scale", "0.bias", "3.weight"}
    assert {name for group in state["optimizer"]["param_groups"] for name in group["params"]} == trained
    for name in trained:
        slots = state["optimizer"]["state"][name]
        assert (slots["step"], slots["exp_avg"].shape) == (2, state["model"][name].shape)
    assert state["engine"]["global_steps"] == 2


def test_a_missing_rank_is_damage(folder):
    (folder / RANK_1).unlink()
    with pytest.raises(sk.CorruptCheckpointError, match="of rank 1, which is missing"):
        sk.open(folder)


def test_one_parameter_is_checked_when_it_alone_is_read(folder):
    stored = sk.load(folder, into="numpy")["model"]["2.weight"]
    flip(folder / RANK_1, (folder / RANK_1).read_bytes().index(stored[-1, -2:].tobytes()))
    with sk.open(folder) as found, pytest.raises(sk.CorruptCheckpointError, match="CRC"):
        found["model/2.weight"]


def test_tensor_parallelism_is_refused_by_name(folder):
    shutil.copy(folder / RANK_1, folder / RANK_1.replace("mp_rank_00", "mp_rank_01"))
    with pytest.raises(sk.FormatError, match="DeepSpeed checkpoint with tensor"):
        sk.open(folder)


def test_latest_leads_nowhere_outside_the_folder(folder):
    for tag in (SAMPLES / "stage2" / "global_step2", "../copy/global_step2"):
        (folder / "latest").write_text(str(tag))
        with pytest.raises(sk.FormatError, match="Name a checkpoint in it"):
            sk.open(folder)
