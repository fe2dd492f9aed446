"""Objects that a program makes while it runs. A resume cannot make them, so the program must."""

import warnings

import pytest

import statekeep as sk
from support import assert_same, module
from support.relaunching import assert_resumes_exactly, crash, launch

torch = module("torch")
models = module("support.small_models")

WARNING = r"(?s)A resume cannot make these objects.*optimizer +a torch.optim.adam.Adam.*before entering it.*run.resumed"


def adding_an_optimizer(*, made="in the loop", **options):
    def program(folder, tick):
        model = models.network()
        state = {"model": model}

        def make(is_due):
            if is_due:
                state["optimizer"] = torch.optim.Adam(model.parameters())

        make(made == "before entering")
        with sk.Run(folder, state, every=2, **options) as run:
            make(made == "when due" and run.resumed is not None and run.resumed.step > 1)
            for step in run.steps(6):
                tick()
                make(step == 1 and made != "before entering")
                models.learn(model, *([state["optimizer"]] if step and "optimizer" in state else []))
        return models.values(state)

    return program


@pytest.fixture
def unbroken(tmp_path):
    """What the program comes to. It has also crashed once, in the folder "broken"."""
    with pytest.warns(sk.CheckpointWarning, match=WARNING):
        crash(adding_an_optimizer(), tmp_path / "broken", 3)
        return launch(adding_an_optimizer(), tmp_path / "unbroken")


def test_the_first_save_that_holds_such_an_object_warns_and_no_later_one(tmp_path):
    crash(adding_an_optimizer(), tmp_path / "early", 1)
    for items in (2, 5):
        with pytest.warns(sk.CheckpointWarning, match=WARNING) as caught:
            crash(adding_an_optimizer(), tmp_path / str(items), items)
        assert len(caught) == 1


def test_a_resume_without_the_object_is_refused_before_any_item(unbroken, tmp_path):
    advice = r"(?s)optimizer +a torch.optim.adam.Adam.*Make them after entering the run and before its first loop"
    with pytest.raises(sk.MismatchError, match=advice + ".*strict=False"):
        launch(adding_an_optimizer(), tmp_path / "broken", pytest.fail)
    assert sk.Run(tmp_path / "broken").latest.step == 2


@pytest.mark.parametrize("made", ["before entering", "when due"])
def test_following_the_advice_resumes_the_stored_step_exactly(made, unbroken, tmp_path):
    crash(adding_an_optimizer(made=made), tmp_path / "broken", 3)
    assert_same(launch(adding_an_optimizer(made=made), tmp_path / "broken"), unbroken)


def test_following_the_advice_from_the_start_ends_the_warning(unbroken, tmp_path):
    assert_resumes_exactly(adding_an_optimizer(made="before entering"), tmp_path / "anew", 3, expected=unbroken)


def test_without_strict_it_resumes_without_the_object_and_logs_it(unbroken, tmp_path, caplog):
    resumed = launch(adding_an_optimizer(strict=False), tmp_path / "broken")
    assert_same(dict(resumed["model"]), dict(sk.load(tmp_path / "broken" / "step_00000002")["model"]))
    assert "optimizer" in caplog.text.partition("not restored")[2]


def test_in_a_loop_of_the_programs_own_the_advice_is_to_make_it_before_entering(tmp_path):
    model = models.network()
    state = {"model": model}
    with warnings.catch_warnings(), sk.Run(tmp_path, state) as run:
        warnings.simplefilter("ignore", sk.CheckpointWarning)
        state["optimizer"] = torch.optim.Adam(model.parameters())
        models.learn(model, state["optimizer"])
        run.save(1)
    model = models.network()
    refused = pytest.raises(sk.MismatchError, match="Make them before entering the run")
    with refused, sk.Run(tmp_path, {"model": model}):
        pass
    with sk.Run(tmp_path, again := {"model": model, "optimizer": torch.optim.Adam(model.parameters())}):
        assert_same(models.values(again), models.values(state))


@pytest.mark.parametrize("crashes", [(1, 4), (3,), (5, 2)], ids=str)
def test_objects_that_are_made_between_phases_resume_exactly_with_no_warning(crashes, tmp_path):
    def program(folder, tick):
        model = models.network()
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
        with sk.Run(folder, state, every=1) as run:
            for _ in run.steps(3):
                tick()
                models.learn(model, state["optimizer"])
            model.append(torch.nn.Linear(1, 2))
            state["optimizer"] = torch.optim.Adam(model.parameters())
            state["schedule"] = torch.optim.lr_scheduler.ExponentialLR(state["optimizer"], 0.5)
            for _ in run.steps(8):
                tick()
                models.learn(model, state["optimizer"])
                state["schedule"].step()
        return models.values(state)

    assert_resumes_exactly(program, tmp_path, *crashes)


def test_an_object_that_is_made_when_due_is_not_warned_of_again(tmp_path):
    def program(steps):
        with sk.Run(tmp_path, state := {}) as run:
            if run.resumed:
                state["teacher"] = torch.nn.Linear(1, 1)
            for step in run.steps(steps):
                if step == 0:
                    state["teacher"] = torch.nn.Linear(1, 1)

    with pytest.warns(sk.CheckpointWarning, match="cannot make"):
        program(1)
    program(2)
