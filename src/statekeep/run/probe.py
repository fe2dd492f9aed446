"""The drill's part inside the program that is drilled."""

from statekeep.run.observer import Observer


def observer_for_this_process(*, has_state: bool = True) -> Observer:
    return Observer()
