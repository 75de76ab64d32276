"""A layer's kernels run on PyTorch's threads."""

import sys

import pytest

from tests.support.process import run_python
from tests.support.systems import needs_real_cpu


@needs_real_cpu
@pytest.mark.skipif(sys.platform != "linux", reason="only there does PyTorch surely have libgomp")
def test_layers_start_no_threads_but_in_a_forked_child_and_no_more_than_pytorch_has():
    code = """
        import os, signal, torch
        from concurrent.futures import ThreadPoolExecutor
        from tests.support.process import lasting_threads as threads

        def is_right():
            return np.array_equal(layer(x).numpy(), expected)

        nl.set_num_threads(1)
        weight = nl.weights.encode(np.random.randn(2048, 1024).astype("f4"), "gguf:Q8_0")
        layer, x = nl.torch.Linear(weight), torch.randn(4, 1024)
        expected = layer(x).numpy()
        torch.set_num_threads(3)
        torch.ones(1 << 20).sin()
        before = threads()
        for count in 2, 3, 5:
            nl.set_num_threads(count)
            assert is_right() and threads() == before
        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(lambda _: is_right(), range(12)))
        for count in 1, 2:
            if not os.fork():
                signal.alarm(60)
                torch.set_num_threads(count)
                before = threads()
                os._exit(0 if is_right() and len(threads() - before) == count - 1 else 1)
            assert os.wait()[1] == 0
        before = threads()
        weight.decode()
        print(bool(threads() - before))
    """
    assert run_python(code) == "True"  # any other call has the pool
