"""How a match treats a place of the target, which depends on what the place lies in."""

from typing import NamedTuple

from statekeep.adapters.base import LiveBranch, Role


class Mode(NamedTuple):
    copy: bool = False
    """The place is left alone, and something new is made for it."""
    in_reported_state: bool = False
    """These containers came from an object's `state_dict`, and may be its own, so they must not be changed."""
    takes_extra_entries: bool = False
    """Entries that only the file has are handed over too."""
    is_in_model: bool = False
    may_untie: bool = False
    """A tie here does not bind: `load_state_dict` can be handed two arrays where the object has one."""

    @property
    def may_change_containers(self) -> bool:
        return not (self.copy or self.in_reported_state)

    def inside(self, live: LiveBranch) -> "Mode":
        """The mode of a branch's children."""
        inner = self
        if live.role.reports_its_state:
            inner = Mode(
                in_reported_state=True,
                takes_extra_entries=live.role is Role.STATEFUL,
                is_in_model=live.has_fixed_keys,
                may_untie=not live.has_fixed_keys and hasattr(live.owner, "load_state_dict"),
            )
        if inner.may_untie and "_metadata" in live.attrs:  # A model's state dict, which the object passes on.
            return inner._replace(may_untie=False)
        return inner
