"""Make a failing program short."""

from support.programs.judge import judge


def shrink(program, failure, launch):
    """Drops stops, and statements from `program` itself, while it fails in the same way. Returns the last failure."""

    def attempt(stops):
        nonlocal failure
        source = program.source()
        if any(f"tick(run, {stop.label})" not in source for stop in stops):
            return False
        found = judge(source, lambda _: stops, launch)
        is_same = found is not None and found.kind == failure.kind
        failure = found if is_same else failure
        return is_same

    def thin(statements):
        for index in reversed(range(len(statements))):
            statement = statements.pop(index)
            if statement.is_pinned or not attempt(failure.stops):
                statements.insert(index, statement)
                thin(statement.body or [])

    before = None
    while before != (before := (program.source(), failure.stops)):
        for index in reversed(range(len(failure.stops))):
            attempt(failure.stops[:index] + failure.stops[index + 1 :])
        thin(program.body)
        for definition in program.definitions.values():
            thin(definition.body or [])
    return failure
