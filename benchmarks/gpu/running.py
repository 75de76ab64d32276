"""Sets a case up, checks it and times it. What goes wrong becomes part of the outcome."""

from dataclasses import dataclass, field
from functools import partial

import torch

import ndlayout as nl

from .checking import check
from .timing import plain_copy


@dataclass
class Outcome:
    times: dict[str, float] = field(default_factory=dict)
    error: str = ""
    dropped_peers: dict[str, str] = field(default_factory=dict)  # with each one's error
    explanation: str = ""


def run(case, seconds, *, compiles, explains):
    outcome = Outcome()
    torch.manual_seed(0)
    try:
        trial = case.set_up()
        torch.cuda.synchronize()
        with torch.cuda.stream(trial.stream):
            if explains:
                outcome.explanation = nl.explain(trial.ours)
            for _ in range(3):  # the first call is planned, and later ones are replayed
                if trial.out is not None:
                    trial.out.zero_()
                check(trial.ours(), trial.expected, trial.exact)
            calls = {"ndlayout": trial.ours} | _working_peers(trial, compiles, outcome)
            if trial.nbytes:
                calls["copy"] = plain_copy(trial.nbytes)
            outcome.times = seconds(calls)
            torch.cuda.synchronize()
    except Exception as error:
        outcome.error = _in_one_line(error)
    if compiles:
        torch.compiler.reset()
    return outcome


def _working_peers(trial, compiles, outcome):
    peers = dict(trial.peers)
    if compiles and trial.to_compile:
        peers["torch.compile"] = trial.to_compile
    working = {}
    for name, call in peers.items():
        try:
            if name == "torch.compile":
                call = partial(torch.compile(call.func, dynamic=False), *call.args)
            check(call(), trial.expected, exact=False)
            working[name] = call
        except Exception as error:
            outcome.dropped_peers[name] = _in_one_line(error)
    return working


def _in_one_line(error):
    return " ".join(f"{type(error).__name__}: {error}".replace("|", "/").split())[:300]
