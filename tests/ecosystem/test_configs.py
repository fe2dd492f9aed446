"""OmegaConf's and pydantic's configs are stored as inert data, and come back through the template."""

import dataclasses
import decimal
import enum
import pathlib

import pytest

import statekeep as sk
from support import module
from support.relaunching import assert_resumes_exactly

omegaconf, pydantic = module("omegaconf"), module("pydantic")
OmegaConf = omegaconf.OmegaConf


class Mode(enum.Enum):
    FAST, SLOW = "fast", "slow"


@pytest.fixture
def calls():
    """The arguments that the resolver `spy` has been called with."""
    seen = []
    OmegaConf.register_new_resolver("spy", lambda value: seen.append(value) or value)
    yield seen
    OmegaConf.clear_resolver("spy")


def hydras(**changes):
    written = {"lr": 0.1, "net": {"rate": "${lr}", "sizes": [1, 2]}, "copy": "${net}", "todo": "???", "to": "${no}"}
    config = OmegaConf.merge(written, {"stages": [{"name": "a"}], **changes})
    OmegaConf.set_struct(config, True)
    OmegaConf.set_readonly(config, True)
    return config


def test_a_config_loads_as_its_values_and_comes_back_as_it_was_written(tmp_path):
    config, template = hydras(lr=0.5, net={"sizes": [3]}, stages=[{"name": "b"}]), hydras()
    sk.save({"config": config, "sizes": config.net.sizes}, tmp_path / "a")
    plain = sk.load(tmp_path / "a")
    assert (plain["config"]["copy"], plain["sizes"]) == ({"rate": 0.5, "sizes": [3]}, [3])
    made = sk.load(tmp_path / "a", like={"config": template, "sizes": OmegaConf.create([])})
    assert OmegaConf.to_container(made["config"]) == OmegaConf.to_container(config)
    assert (type(made["sizes"]), made["sizes"], template.lr) == (omegaconf.ListConfig, [3], 0.1)
    net = template.net
    sk.restore(template, tmp_path / "a", root="config")
    assert (net.rate, OmegaConf.is_readonly(net), OmegaConf.is_struct(net)) == (0.5, True, True)


def test_a_value_that_replaced_a_link_wins(tmp_path):
    sk.save(OmegaConf.create({"a": 2, "b": 1, "c": "${b}"}), tmp_path / "a")
    made = sk.load(tmp_path / "a", like=OmegaConf.create({"a": 1, "b": "${a}", "c": "${b}"}))
    assert OmegaConf.to_container(made) == {"a": 2, "b": 1, "c": "${b}"}


def test_a_structured_config_keeps_its_class(tmp_path):
    @dataclasses.dataclass
    class Schema:
        mode: Mode = Mode.FAST
        where: pathlib.Path = pathlib.Path("a")
        sizes: list[int] = dataclasses.field(default_factory=list)

    changed = Schema(Mode.SLOW, pathlib.Path("b"), [1])
    sk.save(OmegaConf.structured(changed), tmp_path / "a")
    assert OmegaConf.to_object(sk.load(tmp_path / "a", like=OmegaConf.structured(Schema))) == changed


def test_other_keys_are_a_mismatch(tmp_path):
    sk.save(OmegaConf.create({"a": 1, "net": {"b": 1}}), tmp_path / "a")
    template = OmegaConf.create({"a": 0, "net": {"c": 1}})
    with pytest.raises(sk.MismatchError, match="net/c"):
        sk.restore(template, tmp_path / "a")
    assert template.a == 0


@pytest.mark.parametrize("text", ["${spy:file}", r"\${spy:file}", r"a\\${spy:${spy:file}} ${"])
def test_text_from_a_file_calls_no_resolver(text, calls, tmp_path):
    sk.save({"a": text, "b": [text], "c": {"d": [{"e": text}]}, "own": "x"}, tmp_path / "a")
    made = sk.load(tmp_path / "a", like=OmegaConf.create({"a": "", "b": [], "c": None, "own": "${spy:x}"}))
    assert (made.a, made.b[0], made.c.d[0].e) == (text,) * 3
    assert OmegaConf.is_interpolation(made, "own")
    assert set(calls) == {"x"}


def test_nor_is_it_given_to_one_of_the_templates(calls, tmp_path):
    sk.save({"code": "file", "result": "own"}, tmp_path / "a")
    made = sk.load(tmp_path / "a", like=OmegaConf.create({"code": "own", "result": "${spy:${code}}"}))
    assert made == {"code": "file", "result": "own"}
    assert set(calls) == {"own"}


class Layer(pydantic.BaseModel, frozen=True):
    width: int = pydantic.Field(1, alias="w")


class Settings(pydantic.BaseModel, extra="allow"):
    mode: Mode = Mode.FAST
    first: Layer = Layer()
    last: Layer | None = None
    more: list[Layer] = pydantic.Field([])
    share: decimal.Decimal = decimal.Decimal(1)
    mirrors: list[pydantic.HttpUrl] = pydantic.Field(["http://localhost/a"], validate_default=True)
    token: pydantic.SecretStr = pydantic.SecretStr("hunter2")


def test_a_pydantic_model_comes_back_with_its_types_and_its_secret_is_not_stored(tmp_path):
    layers = {"first": Layer(w=2), "last": Layer(w=3), "more": [Layer(w=4)]}
    settings = Settings(mode="slow", share="0.1", mirrors=["http://localhost/b"], note=1, **layers)
    sk.save(settings, tmp_path / "a")
    assert b"hunter2" not in (tmp_path / "a").read_bytes()
    assert sk.load(tmp_path / "a")["last"] == {"width": 3}
    template = Settings(note=0)
    assert sk.load(tmp_path / "a", like=template) == settings
    assert template == Settings(note=0)
    sk.restore(template, tmp_path / "a")
    assert template == settings
    assert Settings().first.width == 1


@pytest.mark.parametrize(("annotation", "stored"), [(Layer, {"width": "wide"}), (pydantic.ImportString, "this")])
def test_a_field_that_cannot_take_the_value_is_a_mismatch(annotation, stored, tmp_path):
    template = pydantic.create_model("Model", a=(int, 0), b=(annotation | None, None))()
    sk.save({"a": 1, "b": stored}, tmp_path / "a")
    with pytest.raises(sk.MismatchError):
        sk.restore(template, tmp_path / "a")
    assert (template.a, template.b) == (0, None)


def test_configs_that_change_in_a_run_resume(tmp_path):
    def program(folder, tick):
        config, settings = OmegaConf.create({"lr": 1.0, "net": {"rate": "${lr}"}, "seen": []}), Settings()
        with sk.Run(folder, {"config": config, "settings": settings}, every=1) as run:
            for step in run.batches(range(5)):
                tick()
                config.lr /= 2
                config.seen.append(config.net.rate)
                config[f"at{step}"] = step
                settings.last = Layer(w=step + (settings.last.width if settings.last else 0))
        return OmegaConf.to_container(config), settings.model_dump_json()

    assert_resumes_exactly(program, tmp_path, 3)


class Rule(pydantic.BaseModel):
    lr: float = 0.1


class Adam(Rule):
    pass


class SGD(Rule):
    pass


class Recipe(pydantic.BaseModel):
    rule: Adam | SGD = Adam()
    base: Rule = Adam()
    stages: list[Adam | SGD] = pydantic.Field([Adam()])
    later: dict[str, Adam | SGD] | None = None
    clip: Adam | None = Adam()


def test_a_field_gets_the_class_that_was_saved_or_none(tmp_path):
    recipe = Recipe(rule=SGD(lr=0.5), base=SGD(), stages=[SGD(), Adam()], later={"a": SGD()}, clip=None)
    sk.save(recipe, tmp_path / "a")
    template = Recipe()
    assert sk.load(tmp_path / "a", like=template) == recipe
    assert template == Recipe()
    sk.restore(template, tmp_path / "a")
    assert template == recipe


def test_a_class_that_the_union_lacks_is_a_mismatch(tmp_path):
    sk.save(pydantic.create_model("Other", rule=(Rule, Rule()))(), tmp_path / "a")
    with pytest.raises(sk.MismatchError, match="a Rule in the file"):
        sk.load(tmp_path / "a", like=pydantic.create_model("Other", rule=(Adam | SGD, Adam()))())


def test_a_field_that_changes_its_class_in_a_run_resumes(tmp_path):
    def program(folder, tick):
        recipe = Recipe()
        with sk.Run(folder, {"recipe": recipe}, every=1) as run:
            for step in run.batches(range(5)):
                tick()
                if step == 1:
                    recipe.rule, recipe.clip = SGD(), None
        return repr(recipe)

    assert_resumes_exactly(program, tmp_path, 3)


def test_an_outermost_model_of_another_class_warns(tmp_path):
    sk.save(SGD(lr=0.5), tmp_path / "a")
    with pytest.warns(sk.CheckpointWarning, match="class SGD in the file, Adam in the target"):
        assert sk.load(tmp_path / "a", like=Adam()) == Adam(lr=0.5)


@dataclasses.dataclass
class Linear:
    steps: int = 1


@dataclasses.dataclass
class Cosine:
    steps: int = 1


@dataclasses.dataclass
class Warmed:
    then: Linear | Cosine


class Plan(pydantic.BaseModel):
    decay: Linear | Cosine | Warmed | None = None


@pytest.mark.parametrize("saved", [Cosine(5), Warmed(Cosine(5))])
@pytest.mark.parametrize("own", [None, Linear()])
def test_a_dataclass_in_a_models_union_gets_the_class_that_was_saved(saved, own, tmp_path):
    sk.save(Plan(decay=saved), tmp_path / "a")
    assert sk.load(tmp_path / "a", like=Plan(decay=own)).decay == saved


def test_a_link_in_a_file_calls_no_resolver(calls, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("statekeep.adapters.configs.omegaconf.references", lambda _: {"a": "${spy:file}"})
        sk.save(OmegaConf.create({"a": "file"}), tmp_path / "a")
    assert sk.load(tmp_path / "a", like=OmegaConf.create({"a": ""})).a == "file"
    assert not calls
