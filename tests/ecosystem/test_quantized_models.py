"""torchao's and bitsandbytes' layers come back bit for bit, into models whose weights differ."""

import copy
import io

import pytest

import statekeep as sk
from support import assert_same, module, python
from support.relaunching import assert_resumes_exactly

torch = module("torch")
bnb = module("bitsandbytes")
ao = module("torchao.quantization")
peft = module("peft")
nn = torch.nn


def torchao(config):
    model = nn.Sequential(nn.Linear(64, 128))
    ao.quantize_(model, config)
    return model


def eight_bit():
    return nn.Sequential(bnb.nn.Linear8bitLt(64, 128, has_fp16_weights=False)).to("cpu")


def four_bit(inputs=64, outputs=128, **options):
    return nn.Sequential(bnb.nn.Linear4bit(inputs, outputs, **options)).to("cpu")


MODELS = {
    "int8": lambda: torchao(ao.Int8WeightOnlyConfig(version=2)),
    "int8 activations": lambda: torchao(ao.Int8DynamicActivationInt8WeightConfig(version=2)),
    "int4": lambda: torchao(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
    "float8": lambda: torchao(ao.Float8WeightOnlyConfig()),
    "bnb nf4": lambda: four_bit(quant_type="nf4"),
    "bnb fp4": lambda: four_bit(compress_statistics=False, quant_storage=torch.bfloat16),
    "bnb int8": eight_bit,
}

BATCH = torch.linspace(-1, 1, 3 * 64).view(3, 64)


def output(model):
    return model(BATCH).detach()


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_model_comes_back(make, is_used, path):
    saved, target = make(), make()
    if is_used:
        output(saved), output(target)
    if pending := sk.save(saved, path, background=is_used):
        pending.result()
    assert_same(output(sk.load(path, like=target)), output(saved))
    assert not torch.equal(output(copy.deepcopy(target)), output(saved))
    sk.restore(target, path)
    assert_same(output(target), output(saved))
    sk.save(target, again := path.with_name("again"))
    assert again.read_bytes() == path.read_bytes()


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("name", ["bnb nf4", "bnb int8"])
def test_a_layer_with_a_load_hook_gets_its_scales(name, is_used, path):
    saved, target = MODELS[name](), MODELS[name]()
    target[0].register_load_state_dict_pre_hook(lambda *_: None)
    if is_used:
        output(target)
    sk.save(saved, path)
    sk.restore(target, path)
    assert_same(output(target), output(saved))


def test_four_bit_settings_that_name_no_dtype_are_a_mismatch(path):
    state = four_bit().state_dict()
    key = next(key for key in state if "quant_state" in key)
    state[key] = torch.tensor(list(bytes(state[key].tolist()).replace(b"float32", b"randint")), dtype=torch.uint8)
    sk.save(state, path)
    with pytest.raises(sk.MismatchError, match="dtype randint in the file"):
        sk.restore(four_bit(), path)


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_model_comes_back_from_what_torch_saved(make, tmp_path):
    saved, target = make(), make()
    torch.save(saved.state_dict(), path := tmp_path / "model.pt")
    assert_same(output(sk.load(path, like=target)), output(saved))
    sk.restore(target, path)
    sk.save(target, ours := io.BytesIO())
    sk.save(saved, theirs := io.BytesIO())
    assert ours.getvalue() == theirs.getvalue()
    assert_same(output(target), output(saved))


@pytest.mark.parametrize("save", [sk.save, torch.save])
def test_torchao_weights_load_as_themselves_and_import_nothing(save, path):
    saved, target = MODELS["int8 activations"](), MODELS["int8 activations"]()
    save(saved.state_dict(), path)
    target.load_state_dict(sk.load(path), assign=True)
    assert_same(output(target), output(saved))
    code = "import sys, statekeep as sk; w = sk.load(sys.argv[1])['0.weight']; print(type(w), 'torchao' in sys.modules)"
    assert python(code, path).stdout.strip() == "<class 'dict'> False"


@pytest.mark.parametrize("exclude", [None, "*.base_layer.*", "*.base_layer.weight"])
@pytest.mark.parametrize("name", ["bnb nf4", "bnb int8", "int8"])
def test_a_lora_run_on_a_quantized_base_resumes(name, exclude, tmp_path):
    def program(folder, tick):
        base = MODELS[name]()
        base.is_loaded_in_4bit, base.is_loaded_in_8bit = name == "bnb nf4", name == "bnb int8"
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"]))
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
        with sk.Run(folder, {"model": model, "optimizer": optimizer}, every=1, exclude=exclude) as run:
            for _ in run.steps(4):
                tick()
                model(torch.randn(3, 64)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return output(model)

    assert_resumes_exactly(program, tmp_path, 2)


@pytest.mark.parametrize(
    ("other", "options"),
    [
        (lambda: four_bit(quant_type="nf4"), {}),
        (lambda: four_bit(128, 64), {}),
        (lambda: four_bit(compress_statistics=False), {}),
        (four_bit, {"exclude": "*absmax"}),
    ],
)
def test_a_weight_is_never_restored_without_its_scales(other, options, path):
    sk.save({"layer": other(), "more": torch.ones(1)}, path)
    target = {"layer": four_bit(), "more": torch.zeros(1)}
    before = copy.deepcopy(target["layer"].state_dict())
    with pytest.raises(sk.MismatchError, match="0.weight +quantized in another way"):
        sk.restore(target, path, **options)
    sk.restore(target, path, strict=False, **options)
    assert_same(*({k: v for k, v in s.items() if "weight" in k} for s in (target["layer"].state_dict(), before)))
