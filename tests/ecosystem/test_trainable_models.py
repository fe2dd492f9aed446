"""`trainable` with PEFT, quantized bases and metrics, and the Hub's distilgpt2."""

import copy

import bitsandbytes as bnb
import peft
import pytest
import torch
import torchmetrics
import transformers
from torchao import quantization

import statekeep as sk
from support import assert_same
from support.relaunching import assert_resumes_exactly, crash, launch


def lora_program(make_base, targets, inputs):
    def train(folder, tick):
        model = peft.get_peft_model(make_base(), peft.LoraConfig(target_modules=targets, lora_dropout=0.1)).train()
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        optimizer = torch.optim.AdamW(trained.values(), 0.01)
        with sk.Run(folder, {"model": sk.trainable(model), "optimizer": optimizer}, every=1) as run:
            for _ in run.steps(3):
                tick()
                output = model(inputs)
                getattr(output, "logits", output).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return {name: each.detach() for name, each in trained.items()}

    return train


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("is_tied", [True, False])
def test_a_lora_step_of_distilgpt2_takes_a_few_megabytes(is_tied, tmp_path):
    def base():
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        if not is_tied:
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
        return model

    assert_resumes_exactly(lora_program(base, ["c_attn"], torch.arange(2)[None]), tmp_path, 2)
    step = max(path for path in (tmp_path / "broken").iterdir() if path.name.startswith("step"))
    assert sum(file.stat().st_size for file in step.iterdir()) < 3e6


def four_bits(layer):
    new = bnb.nn.Linear4bit(64, 64, quant_type="nf4", compute_dtype=torch.float32)
    new.load_state_dict(layer.state_dict())
    return new.to("cpu")


def eight_bits(layer):
    new = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False)
    new.load_state_dict(layer.state_dict())
    return new.to("cpu")


def torchao(layer):
    quantization.quantize_(holder := torch.nn.Sequential(layer), quantization.Int8WeightOnlyConfig())
    return holder[0]


@pytest.mark.parametrize("quantize", [four_bits, eight_bits, torchao])
def test_a_quantized_base_is_left_out_and_known_again(quantize, tmp_path):
    def program(scale):
        def base():
            layer = torch.nn.Linear(64, 64)
            layer.weight.data *= scale  # A power of two changes only the scales.
            return torch.nn.Sequential(quantize(layer), torch.nn.Linear(64, 2))

        return lora_program(base, ["1"] if quantize is torchao else ["0", "1"], torch.ones(2, 64))

    assert_resumes_exactly(program(1), tmp_path, 2)
    with sk.open(tmp_path / "broken") as step:
        assert [name for name in step.arrays if name.startswith("model/") and "lora_" not in name] == []
    crash(program(1), tmp_path / "other", 2)
    with pytest.raises(sk.MismatchError, match="another base model"):
        launch(program(2), tmp_path / "other")


def test_a_metric_in_the_model_keeps_its_running_values(tmp_path):
    frozen = torch.nn.Linear(2, 2).requires_grad_(False)
    model = torch.nn.ModuleDict({"body": frozen, "mean": torchmetrics.MeanMetric()})
    fresh, other = copy.deepcopy(model), copy.deepcopy(model)
    model["mean"].update(torch.tensor([1.0, 4.0]))
    sk.save(sk.trainable(model), tmp_path / "model.safetensors")
    sk.restore(sk.trainable(fresh), tmp_path / "model.safetensors")
    sk.trainable(other).load_state_dict(sk.trainable(model).state_dict())
    assert_same([fresh["mean"].compute(), other["mean"].compute()], [torch.tensor(2.5)] * 2)


def adalora():
    config = peft.AdaLoraConfig(total_step=9, tinit=1, tfinal=3, init_r=6, target_r=2, target_modules=["0", "1"])
    return peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)), config)


def allocate(model, optimizer, step):
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    model.base_model.update_and_allocate(step)
    optimizer.zero_grad()


@pytest.mark.parametrize("wrap", [sk.trainable, lambda model: model])
def test_adalora_resumes_exactly_in_each_phase(wrap, tmp_path):
    def program(folder, tick):
        model = adalora()
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01)
        with sk.Run(folder, {"model": wrap(model), "optimizer": optimizer}, every=1) as run:
            for step in run.steps(9):
                tick()
                allocate(model, optimizer, step)
        return model.state_dict(), model.peft_config["default"].rank_pattern

    assert_resumes_exactly(program, tmp_path, 1, 3, 2, 2)


def test_adaloras_scores_stay_out_of_its_state_dict_and_are_missed_by_name(path, tmp_path):
    saved, target = adalora(), adalora()
    for step in range(3):
        allocate(saved, torch.optim.SGD(saved.parameters(), 0.1), step)
    sk.save(saved, path)
    assert sk.load(path).keys() == saved.state_dict().keys()
    sk.restore(target, path)
    assert_same(target.base_model.rankallocator.exp_avg_unc, saved.base_model.rankallocator.exp_avg_unc)
    sk.save(saved.state_dict(), path)
    with pytest.warns(sk.CheckpointWarning, match="AdaLoRA's rank allocator in base_model"):
        sk.restore(target, path)


def test_a_step_restores_into_the_model_itself_and_warns_for_its_bare_base(path):
    def base():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(2, 2))

    saved, target = (peft.get_peft_model(base(), peft.LoraConfig(target_modules=["0"])) for _ in range(2))
    torch.nn.init.normal_(saved.base_model.model[0].lora_B["default"].weight)
    sk.save({"model": sk.trainable(saved)}, path)
    sk.restore(target, path, root="model", strict=False)
    assert_same(target.merge_and_unload().state_dict(), saved.merge_and_unload().state_dict())
    with pytest.warns(sk.CheckpointWarning, match="put nothing into the target"):
        sk.restore(base(), path, root="model", strict=False)


def test_scores_too_large_for_a_bare_models_file_are_named_in_the_warning(path, monkeypatch):
    allocate(model := adalora(), torch.optim.SGD(model.parameters(), 0.1), 0)
    monkeypatch.setattr("statekeep.formats.writing._MOST_INLINE", 0)
    with pytest.warns(sk.CheckpointWarning, match=r"running values of these are left out:\n  base_model\n"):
        sk.save(model, path)
