"""Settings that training turns on and off, and no `state_dict` has: `requires_grad`, and a module's mode."""

from collections.abc import Mapping

from statekeep.run.state.parts import Parts, Path, name_of


class Switches:
    """A step has only those that the loops have changed. The rest are the program's to set, so it may be edited."""

    def __init__(self, parts: Parts, switched: Mapping[str, bool]) -> None:
        self._parts = parts
        self.switched = dict(switched)
        """Those that differ from what they were before training, when they were last read."""
        self._before_training: dict[str, bool] = {}
        self.note_before_training()
        self.put_back()

    def note_before_training(self) -> None:
        self._before_training = self._now() | {name: not value for name, value in self.switched.items()}

    def read(self) -> None:
        before = self._before_training
        self.switched = {name: value for name, value in self._now().items() if value != before.get(name, True)}

    def put_back(self) -> None:
        wanted = self._before_training | self.switched
        for path, found in self._parts.training_objects().items():
            prefix = _prefix(path)
            found.set_switches(
                {name.removeprefix(prefix): on for name, on in wanted.items() if name.startswith(prefix)}
            )

    def _now(self) -> dict[str, bool]:
        objects = self._parts.training_objects().items()
        return {_prefix(path) + name: on for path, found in objects for name, on in found.switches().items()}


def _prefix(path: Path) -> str:
    return f"{name_of(path)}/" if path else ""
