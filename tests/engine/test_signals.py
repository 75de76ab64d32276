"""Signal handlers run, and may raise, in the middle of a long kernel."""

import signal

import numpy as np
import pytest

import ndlayout as nl
from tests.support.kernels import replay_off

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer")


@pytest.fixture
def every_tick():
    """Sets the handler of a timer that counts the process's own time, and then starts that."""
    before = signal.getsignal(signal.SIGVTALRM)

    def start(handler):
        signal.signal(signal.SIGVTALRM, lambda *_: handler())
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)

    yield start
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


def sines():
    x = nl.ones(1 << 16)
    return nl.fuse(lambda x: nl.sin(x[:, None] * x).sum(1)), x, x.shape


def softmax():
    x = nl.ones(1 << 16)
    return nl.fuse(lambda x: nl.softmax(x[:, None] * x[: 4096 * 4], 1).max(1)), x, x.shape


def product():
    w = nl.weights.encode(np.ones((4096, 4096), "f2"), "gguf:Q8_0")
    return w.linear, nl.ones((4096, 4096), dtype="f4"), (4096, 4096)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("work", [sines, softmax, product])
def test_a_handler_that_raises_stops_the_work(jit, every_tick, work, threads):
    nl.set_num_threads(threads)
    function, x, shape = work()
    out = np.zeros(shape, "f4" if work is product else "f8")

    def handler():
        if out.flat[0] and any(signal.setitimer(signal.ITIMER_VIRTUAL, 0)):
            raise KeyboardInterrupt

    every_tick(handler)
    with pytest.raises(KeyboardInterrupt):
        function(x, out=out)
    assert not out.all()


def test_a_handler_may_compute_meanwhile(jit, every_tick):
    (function, x, shape), seen, other = sines(), {}, nl.ones(1 << 20)
    out = np.zeros(shape)
    other.sum()

    def handler():
        if done := np.count_nonzero(out):
            seen[done] = other.sum().item()
        if len(seen) == 2 and any(signal.setitimer(signal.ITIMER_VIRTUAL, 0)):
            raise KeyboardInterrupt

    every_tick(handler)
    with pytest.raises(KeyboardInterrupt):
        function(x, out=out)
    assert set(seen.values()) == {1 << 20}
    np.testing.assert_allclose(out[: max(seen)], len(x) * np.sin(1))


@pytest.mark.parametrize(
    "function",
    [lambda x: nl.tanh(x[:, None] * x).max(), lambda x: nl.softmax(x[:, None] * x).max(1)],
)
def test_much_work_on_few_bytes_is_cut_into_brief_chunks(monkeypatch, function):
    bursts = []

    def look(runner, *_):
        for launch in runner.executable.launches():
            terms = sum(call.nbytes for each in launch.dispatches for call in each.calls)
            bursts.append(terms // (1 if launch.slabs else launch.chunks) * launch.burst)
        raise KeyboardInterrupt

    monkeypatch.setattr("ndlayout._program.runner.Runner.run", look)
    with replay_off(), pytest.raises(KeyboardInterrupt):
        nl.fuse(function)(nl.ones(1_000_000, dtype="f4"))
    assert max(bursts) < 1e9
