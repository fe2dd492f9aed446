"""The loaders that a program gives to `run.batches`."""

from typing import NamedTuple

from support.programs.script import Statement

# Made once, before the run is entered.
_LASTING = {
    "list": "list(range({1}, {1} + {0}))",
    "range": "range({1}, {1} + {0})",
    "ndarray": "np.arange(2.0 * {0}).reshape(-1, 2) + {1}",
    "lazy sequence": "parts.Lazy({0}, {1})",
    "stateless iterable": "parts.Stateless({0}, {1})",
    "restarting stream": "parts.Restarting({0}, {1})",
    "continuing stream": "parts.Continuing({0}, {1})",
    "bookmarked stream": "parts.Bookmarked({0}, {1})",
    "lossy stream": "parts.Lossy({0}, {1})",
}

_DATA_LOADERS = {
    "shuffled DataLoader": "training.Samples({0}), 5, shuffle=True",
    "iterable DataLoader": "training.Stream({0}), 4",
    "DataLoader with a sampler": "training.Samples({0}), 5, sampler=torch.utils.data.RandomSampler("
    "range(20), generator=torch.Generator().manual_seed(5))",
}

_WORKERS = {
    "no workers": "",
    "workers": ", num_workers=2",
    "persistent workers": ", num_workers=1, persistent_workers=True",
}

_PERMUTATIONS = {
    "permutation from random": "random.sample(range({0}), {0})",
    "permutation from np.random": "np.random.permutation({0})",
    "permutation from a Generator": 'state["rng"].permutation({0})',
}

_SHUFFLES = ("random.shuffle", "np.random.shuffle", 'state["rng"].shuffle')


class Loader(NamedTuple):
    expression: str
    length: int
    """The most items that a pass has."""
    features: tuple[str, ...]
    preparation: Statement | None = None
    """To be run some time before the loop."""


class Loaders:
    def __init__(self, dice, uses_torch):
        self._dice, self._uses_torch = dice, uses_torch
        self._reusable = []
        self._permutations = 0
        self.definitions = {}

    def choose(self, *, has_until, in_epoch, in_helper, is_early):
        dice = self._dice
        may_be_remade_under_a_name = not (has_until and in_epoch)
        choices = [self._lasting] * (10 if self._uses_torch else 6)
        if may_be_remade_under_a_name:
            choices.append(self._named_permutation)
        if may_be_remade_under_a_name or not in_helper:
            choices.append(self._permutation)
        if not has_until and not in_helper:
            choices.append(self._generator)
        if not is_early:
            choices.append(self._shuffled_list)
        if in_epoch:
            choices.append(self._alternating)
        return dice.choice(choices)(has_until)

    def _lasting(self, has_until):
        if self._reusable and self._dice.chance(0.5):
            loader = self._dice.choice(self._reusable)
            return loader._replace(features=(*loader.features, "loader used in several loops"))
        return self._new_lasting(has_until)

    def _new_lasting(self, has_until):
        dice, name = self._dice, f"loader{len(self.definitions) + 1}"
        offset = len(self.definitions) * (1 if self._uses_torch else 100)
        if self._uses_torch and dice.chance(0.75):
            kind, workers = dice.choice(list(_DATA_LOADERS)), dice.choices(list(_WORKERS), [4, 1, 1])[0]
            text = f"torch.utils.data.DataLoader({_DATA_LOADERS[kind].format(offset)}{_WORKERS[workers]})"
            loader = Loader(name, 5, (kind, workers))
        else:
            kind = dice.choice(list(_LASTING))
            loader = Loader(name, dice.randint(4, 6) if kind == "lossy stream" else dice.randint(1, 5), (kind,))
            text = _LASTING[kind].format(loader.length, offset)
        self.definitions[name] = Statement(f"{name} = {text}")
        self._reusable.append(loader)
        return loader

    def _alternating(self, has_until):
        even, odd = self._lasting(has_until), self._new_lasting(has_until)
        expression = f"({even.expression}, {odd.expression})[epoch % 2]"
        return Loader(expression, max(even.length, odd.length), ("alternating loaders",))

    def _permutation(self, _has_until):
        kind, length = self._dice.choice(list(_PERMUTATIONS)), self._dice.randint(3, 5)
        return Loader(_PERMUTATIONS[kind].format(length), length, (kind,))

    def _named_permutation(self, has_until):
        self._permutations += 1
        loader, name = self._permutation(has_until), f"indices{self._permutations}"
        return loader._replace(expression=name, preparation=Statement(f"{name} = {loader.expression}"))

    def _generator(self, _has_until):
        length = self._dice.randint(2, 4)
        return Loader(f"parts.augmented({length})", length, ("one-shot generator",))

    def _shuffled_list(self, _has_until):
        shuffle = Statement(f'{self._dice.choice(_SHUFFLES)}(state["order"])')
        return Loader('state["order"]', 4, ("list shuffled in place",), shuffle)
