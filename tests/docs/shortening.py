"""Cuts any training in the manual down to a moment."""

import ast
import functools
import inspect

MOST = {
    "steps": 3,
    "pretrain_steps": 2,
    "episodes": 10,
    "validation_episodes": 2,
    "meta_batch": 2,
    "seeds": 2,
    "trials": 2,
}


def shorten_command(arguments, options):
    """`options` are those that the command has. Of two values for one, the last counts."""
    # Pre-training and --tune are off unless asked for, and a time takes the place of steps.
    names = {"--" + name.replace("_", "-"): most for name, most in MOST.items() if name != "pretrain_steps"}
    names |= {option: 2 for option in ("--pretrain-steps", "--tune") if option in arguments}
    if "--steps" in arguments:  # As many as it has digits, so that a longer training still extends a shorter one.
        names["--steps"] = len(arguments[arguments.index("--steps") + 1])
    if {"--budget", "--seconds"} & set(arguments):
        del names["--steps"]
        names |= {option: 2 for option in ("--budget", "--seconds") if option in arguments}
    if "--path" not in arguments:
        names["--path"] = "plain"  # Tracing a model takes longer than three steps.
    return [*arguments, *(f"{option}={most}" for option, most in names.items() if option in options)]


def shorten_library():
    """For the rest of this process."""
    import flatshot as fs

    for owner, name in ((fs.Learner, "fit"), (fs.Learner, "evaluate"), (fs.Population, "fit"), (fs, "pretrain")):
        setattr(owner, name, _capped(getattr(owner, name)))
    for name in {"compare", "tune"} & set(fs.__all__):
        setattr(fs, name, _capped(getattr(fs, name), "steps", "episodes", "validation_episodes"))


def _capped(function, *settings):
    signature = inspect.signature(function)

    @functools.wraps(function)
    def capped(*arguments, **keywords):
        keywords |= {name: MOST[name] for name in MOST if name in settings or name in keywords}
        call = signature.bind(*arguments, **keywords)
        call.apply_defaults()
        for name, most in MOST.items():
            if isinstance(call.arguments.get(name), int):
                call.arguments[name] = min(call.arguments[name], most)
        return function(*call.args, **call.kwargs)

    return capped


def shorten_loops(tree):
    """A `for` at the top of a program that takes an optimiser's steps is a training loop."""
    for loop in tree.body:
        if isinstance(loop, ast.For) and ".step(" in ast.unparse(loop):
            cut = ast.parse(f"__import__('itertools').islice(..., {MOST['steps']})", mode="eval").body
            cut.args[0] = loop.iter
            loop.iter = cut
    return tree
