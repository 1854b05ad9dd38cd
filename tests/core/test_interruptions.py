"""A step that a signal or a lack of memory cuts short is whole, or absent, or says otherwise."""

import contextlib
import faulthandler
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from shampoo_ref.runtime import signals
from shampoo_ref.runtime.model import InPlaceModel
from shampoo_ref.runtime.signals import HeldSignals
from tests.support.interfaces import draw

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="it needs Linux's timers and limits"
)


class PreemptedError(Exception):
    pass


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@pytest.mark.without("Core", "Jax")  # They change nothing.
@pytest.mark.parametrize("is_large", [False, True])
def test_no_interrupt_tears_a_step(interface, is_large, request):
    """With a constant gradient and no averaging, each step moves every entry by exactly 1."""
    if is_large:
        request.getfixturevalue("screened")
    ones = {str(size): np.ones(size) for size in range(1, 9)}
    options = {"lr": 1.0, "betas": (0.0, 0.0), "diagonal": True, "graft_eps": 1e-300}
    run = interface("AdamWShampoo", {name: 0 * x for name, x in ones.items()}, **options)
    grads, rng, armed, cut_short = run.convert(ones), np.random.default_rng(0), False, 0

    def interrupt(*_):
        if armed:
            raise (KeyboardInterrupt, PreemptedError)[cut_short % 2]

    run.take(grads)
    start = time.perf_counter()
    run.take(grads)
    seconds = time.perf_counter() - start
    users = signal.getsignal(signal.SIGINT)
    with handling(signal.SIGALRM, interrupt):
        while cut_short < 1000:
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, 1e-6 + 2 * seconds * rng.random())
                run.take(grads)
                armed = False
            except (KeyboardInterrupt, PreemptedError):
                armed = False
                cut_short += 1
            signal.setitimer(signal.ITIMER_REAL, 0)
            values, states = run.snapshot()
            counts = {steps for steps, _ in states.values()}
            assert set(-np.concatenate(list(values.values()))) == counts
            assert len(counts) == 1
            assert signal.getsignal(signal.SIGINT) is users
            assert torch.is_grad_enabled()


@pytest.mark.without("Core", "Jax")
def test_a_handler_that_saves_sees_the_whole_step(interface, screened, monkeypatch):
    start, grads = draw({"a": (4, 3), "b": (5,)}, 2)
    run, seen, real = interface("Shampoo", start), [], InPlaceModel.receive
    monkeypatch.setattr(
        InPlaceModel, "receive", lambda *args: (real(*args), signal.raise_signal(signal.SIGTERM))
    )
    with handling(signal.SIGTERM, lambda *_: seen.append(run.snapshot())):
        run.step(grads)
    np.testing.assert_equal(seen, [run.snapshot()])


def test_every_held_signal_is_delivered_and_the_handlers_come_back():
    seen = []

    def fail(number, _):
        seen.append(number)
        raise PreemptedError

    def signalled():
        with HeldSignals():
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGUSR2)
            seen.append("end")

    with handling(signal.SIGUSR1, fail), handling(signal.SIGUSR2, fail):
        with pytest.raises(PreemptedError):
            signalled()
        assert signal.getsignal(signal.SIGUSR1) is signal.getsignal(signal.SIGUSR2) is fail
    assert seen == ["end", signal.SIGUSR1, signal.SIGUSR2]


def test_a_handler_that_c_code_installed_stays(tmp_path):
    with handling(signal.SIGUSR1, lambda *_: None), (tmp_path / "dump").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        with HeldSignals():
            pass
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    assert "most recent call first" in (tmp_path / "dump").read_text()


UNDER_CAPS = """
import json, resource, sys
import numpy as np, psutil
from tests.support import interfaces

ones = {str(at): np.ones((512, 512 + at), np.float32) for at in range(3)}
run = getattr(interfaces, sys.argv[1])("AdamWShampoo", ones, block_size=256, graft="adam")
grads, found = run.convert(ones), []
run.take(grads)
for spare in range(0, 80, 4):
    values, saved = run.values(), run.checkpoint()
    cap = psutil.Process().memory_info().vms + spare * 10**6
    try:
        resource.setrlimit(resource.RLIMIT_AS, (cap, -1))
        run.take(grads)
        outcome = "whole"
    except (MemoryError, RuntimeError) as error:
        outcome = "announced" if "Restore" in str(error) else "absent"
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    if outcome == "announced":
        run.restore(saved)
    elif outcome == "absent":
        np.testing.assert_equal(run.snapshot(), (values, interfaces.contents(saved)))
    else:
        assert all((values[name] != now).all() for name, now in run.values().items())
    found.append(outcome)
print(json.dumps(found))
"""


@pytest.mark.parametrize("name", ["NumPy", "Torch"])
def test_no_cap_on_memory_tears_a_step_in_silence(name, pytestconfig):
    # With this setting glibc keeps no freed memory, so the cap decides.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", UNDER_CAPS, name]
    found = json.loads(subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath))
    assert (found[0], found[-1]) == ("absent", "whole")
    assert "announced" not in found  # The reservation covers the step.


def test_signals_are_held_without_pythons_private_module(monkeypatch):
    monkeypatch.setattr(signals, "_signal", signal)
    seen = []
    with handling(signal.SIGINT, lambda *_: seen.append("handler")), signals.HeldSignals():
        signal.raise_signal(signal.SIGINT)
        seen.append("write")
    assert seen == ["write", "handler"]
