"""Targets for tests to run, on any operating system."""

from tensorkiln import targets


def native(*names):
    """Those of these Linux targets, or of their twins for this system, that this machine can run."""
    system = targets.host().system
    twins = (targets.named(name if system == "linux" else f"{name}-{system}") for name in names)
    return [target for target in twins if targets.can_run(target)]


def is_plain(target):
    """Whether it is more than another target with further dot products."""
    return not any(map(target.has, ("avxvnni", "avx512vnni", "dotprod")))
