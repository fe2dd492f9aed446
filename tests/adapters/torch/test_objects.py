import copy

import pytest

import statekeep as sk
from support import assert_same, module, python

torch = module("torch")
nn = torch.nn

DTYPES = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex32 complex64"
DTYPES += " complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def net(seed=0, outputs=2):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, outputs))


def train(model, optimizer, steps=2):
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        batch = torch.randn(8, 4, generator=generator).to(next(model.parameters()).dtype)

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            return loss

        optimizer.step(closure)


@pytest.mark.parametrize("format", ["statekeep", "torch"])
@pytest.mark.parametrize("name", [name for name in DTYPES.split() if hasattr(torch, name)])
def test_every_dtype_and_layout_round_trips(name, format, path):
    dtype = getattr(torch, name)
    base = torch.randint(2 if name == "bool" else 100, (4, 6 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    state = {"plain": base, "0-d": base[1, 1], "empty": base[:0], "transposed": base.T, "sliced": base[1:, ::2]}
    state["expanded"] = base[0].expand(3, 6)
    sk.save(state, path, format=format)
    assert_same(sk.load(path), state)
    target = {key: torch.zeros(value.shape[::-1], dtype=dtype).t() for key, value in state.items()}
    sk.restore(target, path)
    assert_same(target, state)


def test_conjugate_and_negative_views_hold_their_values(path):
    values = torch.randn(900, 700, dtype=torch.complex64)
    state = {"plain": values, "conj": values.conj(), "neg": values.conj().imag}
    sk.save(state, path)
    assert_same(sk.load(path), state)
    target = torch.zeros_like(values).conj()
    sk.restore(target, path, root="plain")
    assert torch.equal(target, values)


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize(
    ("make", "word"),
    [
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged), "own way"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: nn.LazyLinear(2).weight, "lazy"),
    ],
)
def test_tensors_without_plain_bytes_are_refused_by_name(make, word, path):
    with pytest.raises(sk.UnsupportedValueError, match=f"odd/t is .*{word}"):
        sk.save({"odd": {"t": make()}}, path)


def test_saving_leaves_a_tensor_resizable(path):
    sk.save(tensor := torch.ones(2), path)
    assert len(tensor.resize_(1000)) == 1000


def test_torch_values_and_into(path):
    state = {"size": torch.Size([2, 3]), "dtype": torch.bfloat16, "device": torch.device("cuda:1"), "t": torch.ones(1)}
    sk.save(state, path)
    assert_same(sk.load(path), state)
    assert_same(
        sk.load(path, into="numpy"),
        {"size": (2, 3), "dtype": "torch.bfloat16", "device": "cuda:1", "t": torch.ones(1).numpy()},
    )
    code = "import sys; sys.modules['torch'] = None; import statekeep; statekeep.load(sys.argv[1])"
    assert 'torch is not installed. Pass into="numpy"' in python(code, path, check=False).stderr


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(500, 64), nn.Linear(64, 500, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("mask", torch.ones(2), persistent=False)
        self.notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_ties_extra_state_and_versions_survive(path):
    model, fresh = Tied(), Tied()
    model.notes = {"seen": torch.arange(3), "name": "x"}
    sk.save(model, path)
    loaded = sk.load(path)
    assert path.stat().st_size < 1.1 * model.embed.weight.nbytes
    assert loaded["embed.weight"] is loaded["head.weight"]
    assert loaded._metadata == model.state_dict()._metadata
    address = fresh.embed.weight.data_ptr()
    sk.restore(fresh, path)
    assert fresh.head.weight.data_ptr() == address
    assert_same(fresh.state_dict(), model.state_dict())


def test_a_model_on_meta_is_filled_and_what_stays_there_is_reported(path):
    sk.save(model := Tied(), path)
    with torch.device("meta"):
        fresh = Tied()
    weight = fresh.embed.weight
    with pytest.warns(sk.CheckpointWarning, match="still on the meta device:\n  mask"):
        report = sk.restore(fresh, path)
    assert report.on_meta == ["mask"]
    assert fresh.embed.weight is fresh.head.weight is weight
    assert weight.requires_grad
    assert torch.equal(weight, model.embed.weight)


def test_a_lazy_module_takes_its_shape_from_the_file(path):
    sk.save(model := nn.Linear(3, 2), path)
    sk.restore(fresh := nn.LazyLinear(2), path)
    assert_same(fresh.state_dict(), model.state_dict())


def test_floats_are_cast_as_torch_would_and_that_is_reported(path):
    sk.save(model := net(), path)
    report = sk.restore(fresh := net(1).bfloat16(), path)
    assert_same(fresh.state_dict(), model.bfloat16().state_dict())
    assert set(report.restored) - set(report.cast) == {"1.num_batches_tracked"}


@pytest.mark.parametrize("format", ["statekeep", "torch"])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "NAdam", "RMSprop", "Adagrad", "Adafactor", "ASGD", "Rprop", "LBFGS"])
def test_a_fresh_optimizer_goes_on_exactly(name, format, path):
    def make(seed):
        model = net(seed)
        optimizer = getattr(torch.optim, name)(
            model.parameters(), lr=0.01 + seed, **({"momentum": 0.9} if name == "SGD" else {})
        )
        return {"model": model, "optimizer": optimizer}

    saved, fresh = make(0), make(1)
    train(**saved)
    sk.save(saved, path, format=format)
    sk.restore(fresh, path)
    for state in (saved, fresh):
        train(**state)
    assert_same(fresh["model"].state_dict(), saved["model"].state_dict())


def test_slots_follow_parameter_names_also_under_root_and_rename(path):
    model, fresh = net(), net(1)
    train(model, optimizer := torch.optim.Adam(model.parameters()))
    sk.save({"a": {"net": model, "optimizer": optimizer}}, path)
    backwards = torch.optim.Adam(list(fresh.parameters())[::-1])
    sk.restore({"optimizer": backwards, "model": fresh}, path, root="a", rename={"^net/": "model/"})
    for old, new in zip(model.parameters(), fresh.parameters(), strict=True):
        assert_same(backwards.state[new], optimizer.state[old])


def test_slots_keep_their_own_dtype(path):
    model = net().bfloat16()
    train(model, optimizer := torch.optim.NAdam(model.parameters()))
    optimizer.state[model[0].weight]["master"] = torch.randn(4, 4)
    sk.save({"model": model, "optimizer": optimizer}, path)
    fresh = torch.optim.NAdam(model.parameters())
    sk.restore({"model": model, "optimizer": fresh}, path)
    assert_same(fresh.state_dict(), optimizer.state_dict())


def test_an_optimizer_that_does_not_fit_changes_nothing(path):
    model = net()
    train(model, optimizer := torch.optim.Adam(model.parameters()))
    sk.save({"model": model, "optimizer": optimizer}, path)
    other = net(1, outputs=3)
    for parameters, message in [
        (other.parameters(), r"shape \(2, 4\) in the file"),
        (other[0].parameters(), "6 parameters in the file, 2"),
    ]:
        with pytest.raises(sk.MismatchError, match=message):
            sk.restore(wrong := torch.optim.Adam(parameters), path, root="optimizer")
        assert not wrong.state
    sk.restore(
        {"model": other, "optimizer": (partly := torch.optim.Adam(other.parameters()))}, path, exclude="model/2.*"
    )
    assert len(partly.state) == 4


def test_schedulers_scalers_and_generators(path):
    def make(seed):
        optimizer = torch.optim.SGD(net().parameters(), lr=0.1)
        schedulers = torch.optim.lr_scheduler
        inner = [schedulers.LambdaLR(optimizer, lambda n: 0.5**n), schedulers.MultiStepLR(optimizer, [1, 3])]
        return {
            "optimizer": optimizer,
            "scheduler": schedulers.SequentialLR(optimizer, inner, [2]),
            "plateau": schedulers.ReduceLROnPlateau(optimizer),
            "scaler": torch.amp.GradScaler("cpu", init_scale=2.0**seed),
            "generator": torch.Generator().manual_seed(seed),
        }

    saved, fresh = make(3), make(4)
    for _ in range(4):
        saved["optimizer"].step()
        saved["scheduler"].step()
    saved["plateau"].step(0.5)
    sk.save(saved, path)
    sk.restore(fresh, path)
    assert torch.equal(saved.pop("generator").get_state(), fresh.pop("generator").get_state())
    assert_same(*({key: item.state_dict() for key, item in state.items()} for state in (fresh, saved)))


class Holder(nn.Module):
    def __init__(self, seed, name="module"):
        super().__init__()
        self.add_module(name, net(seed))


def wrapped(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = copy.deepcopy(model)
    model.module[0], model.module[2] = torch.compile(model.module[0]), checkpoint_wrapper(model.module[2])
    return torch.compile(nn.DataParallel(model))


@pytest.mark.parametrize("ours", [True, False])
def test_wrappers_are_seen_through_and_a_real_child_called_module_survives(ours, tmp_path):
    model, path = Holder(0), tmp_path / "file"
    sk.save(wrapped(model), path) if ours else torch.save(wrapped(model).state_dict(), path)
    assert (list(sk.open(path).arrays) == list(model.state_dict())) == ours
    for target in (Holder(1), wrapped(Holder(1))):
        sk.restore(target, path)
        assert_same(list(target.state_dict().values()), list(model.state_dict().values()))


@pytest.mark.parametrize(
    ("saved", "target", "arguments"),
    [
        (lambda: {"model": net(), "epoch": 1}, net, 'root="model"'),
        (lambda: Holder(0, "model"), net, r'rename={r"^model\.": ""}'),
        (net, lambda: Holder(0, "model"), 'rename={r"^": "model."}'),
        (lambda: {"state_dict": Holder(0, "model")}, net, r'root="state_dict", rename={r"^model\.": ""}'),
    ],
)
def test_the_mismatch_error_suggests_arguments_that_fit(saved, target, arguments, path):
    sk.save(saved(), path)
    with pytest.raises(sk.MismatchError) as caught:
        sk.restore(target(), path)
    assert str(caught.value).endswith(f"The names would fit with {arguments}.")
    assert len(sk.restore(target(), path, **eval(f"dict({arguments})")).restored) == 9


def test_like_copies_a_model_and_its_optimizer_together(path):
    model, template = net(), net(1)
    train(model, optimizer := torch.optim.Adam(model.parameters()))
    sk.save((model, optimizer), path)
    made, made_optimizer = sk.load(path, like=(template, torch.optim.Adam(template.parameters())))
    assert_same(made.state_dict(), model.state_dict())
    assert_same(template.state_dict(), net(1).state_dict())
    assert_same(made_optimizer.state[made[0].weight], optimizer.state[model[0].weight])


def test_a_scheduler_whose_tensors_are_tied_only_at_first_goes_on_as_if_unbroken(path):
    def make():
        schedulers, model = torch.optim.lr_scheduler, net()
        optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.01))
        parts = [schedulers.LinearLR(optimizer, total_iters=3), schedulers.CosineAnnealingLR(optimizer, 9)]
        return [model, optimizer, schedulers.SequentialLR(optimizer, parts, [3])]

    def train(model, optimizer, scheduler):
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.eye(4)).square().sum().backward()
            optimizer.step()
            scheduler.step()
        return model.state_dict(), scheduler.state_dict()

    train(*(saved := make()))
    sk.save(saved, path)
    sk.restore(target := make(), path)
    assert_same(train(*target), train(*saved))


class Tracker:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("last", [1.0, 2.0])
def test_a_stateful_object_gets_the_ties_of_the_file_and_leaves_a_shared_tensor_to_its_owner(last, path):
    best = torch.tensor(1.0)
    sk.save([Tracker(best=best, first=best, last=torch.tensor(last)), torch.tensor(3.0)], path)
    shared = torch.tensor(0.0)
    sk.restore([tracker := Tracker(best=shared, first=shared, last=shared), shared], path)
    assert (tracker.state, shared) == ({"best": 1, "first": 1, "last": last}, 3)
    assert tracker.state["best"] is tracker.state["first"] is not tracker.state["last"]


def test_tied_weights_bind_in_a_state_dict_that_an_object_passes_on(path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    sk.save(Tracker(model=model.state_dict()), path)
    model[1].weight = model[0].weight
    with pytest.raises(sk.MismatchError, match="tied to model/0.weight"):
        sk.restore(Tracker(model=model.state_dict()), path)
