"""--critic-only: entries of a Dict observation that the actor must not see. The script hides them."""

from typing import Any


def attach(run: Any, script: Any) -> None:
    """Refuse wrong names, and record who sees what."""
    hidden, paths = run.args.critic_only, [entry.keys for entry in run.spaces.entries]
    names = {
        ".".join(map(str, keys)): [".".join(map(str, keys[:i])) for i in range(1, len(keys) + 1)] for keys in paths
    }
    known = sorted(set().union(*names.values()))
    if unknown := [name for name in hidden if name not in known]:
        has = f"Its entries are {known}" if known else "It is not a Dict, so remove the flag"
        raise script.UsageError(f"--critic-only {unknown[0]}: the observation has no such entry. {has}.")
    if not (visible := [name for name in names if set(names[name]).isdisjoint(hidden)]):
        raise script.UsageError("--critic-only hides the whole observation. Leave the actor at least one entry.")
    if known:
        for record in (run.facts, run.config):
            record.update(actor_sees=visible, critic_sees=list(names))
