"""A broken port gets a failing verdict that names the cause, and leaves no process behind."""

import contextlib
import json
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.cli import main
from shampoo_ref.conformance.ports.protocol import SubprocessPort
from shampoo_ref.conformance.vectors import load_vectors

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the ports use a POSIX shell")

# It greets, then runs a test's line for each case. `reply()` answers with zeros.
SCRIPT = """
import json, os, subprocess, sys, time
def say(**message): print(json.dumps(message), flush=True)
def reply(value=0.0, shape=None, count=None):
    shape, data = shape or case["param"]["shape"], [value] * (count or len(case["param"]["data"]))
    output = {"update": {"shape": shape, "data": data}}
    say(id=case["id"], outputs=[output] * len(case["gradients"]))
input()
say(protocol=1, capabilities={"name": "broken", "algorithms": {"shampoo": None}})
for line in sys.stdin:
    case = json.loads(line)["case"]
    %s
"""


def python_port(line):
    return shlex.join([sys.executable, "-S", "-c", SCRIPT % line])


def check(command, timeout=20):
    vectors = [
        vector
        for vector in load_vectors("shampoo")
        if vector.case.id.startswith("shampoo/trajectory") and not vector.rules
        if len(vector.case.param.data) > 1 and "float64" in vector.tolerances
    ]
    with SubprocessPort(command, timeout) as port:
        return check_port(port, vectors[:5])


def causes(report):
    assert report.verdict == "failed"
    return "\n".join(
        [report.message, *(r.message for r in report.results if r.verdict == "failed")]
    )


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_gone(pid_file):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("true", "exited with status 0 without a reply"),
        ("./no-such-port", "not found"),
        (
            "echo 'out of memory' >&2; exit 3",
            "status 3 without a reply. Its standard error: out of",
        ),
        ("exec >&-; sleep 60", "closed its standard output"),
        ("cat", "echoed its input"),
        ("echo 'Loading kernels'; cat", "'Loading kernels', which is not a reply"),
        ("""echo '{"level": "info"}'; cat""", "send logs to standard error"),
        (r"printf '\377\376\n'", "not a reply"),
        ("cat /dev/zero", "longer than the limit"),
        ("""echo '{"protocol": 3}'""", "speaks protocol 3"),
        ("""echo '{"protocol": 1, "capabilities": {"name": "x"}}'""", "`algorithms`"),
        ("""echo '{"protocol": 1, "capabilities": {"name": "x", "algorithms": {}}}'""", "no case"),
    ],
)
def test_a_port_that_cannot_start(command, cause):
    assert cause.lower() in causes(check(command)).lower()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", "137"),
        ("print(line, end='', flush=True)", "echoed its input"),
        ("print('step 1'); reply()", "'step 1', which is not a reply"),
        ("reply(); reply()", 'its "id" is'),
        ("reply(float('nan'))", "NaN or inf"),
        ("reply(float('-inf'))", "NaN or inf"),
        ("reply(None)", "NaN or inf"),
        ("reply('1.0')", "value '1.0' - at"),
        ("reply(shape=[1], count=1)", "shape"),
        ("reply(shape=[2.5, 2], count=4)", "multiple of 1"),
        ("reply(count=1)", "does not hold 1 entries"),
        ("say(id=case['id'], outputs=[])", "step"),
        ("say(id=case['id'])", 'none of "outputs"'),
        ("say(id=case['id'], error='no \\x1b[2J kernel')", r"reported an error: no \x1b[2J kernel"),
        ("say(id=case['id'], not_covered='later')", "no case"),
        ("print('{\"x\":' + '[' * 10**5, flush=True)", "not a reply"),
    ],
)
def test_a_port_that_answers_badly(line, cause):
    assert cause.lower() in causes(check(python_port(line) + "; exit $?")).lower()


@pytest.mark.parametrize(
    "spelling",
    [
        r"b'\xef\xbb\xbf' + text + b'\n'",
        r"b'\n \r\n' + text + b'\r\n\r\n'",
        r"b'\xef\xbb\xbf\r\n' + text + b'\n'",
        r"json.dumps(json.loads(text, parse_int=float)).encode() + b'\n'",
    ],
    ids=["bom", "blank-lines", "bom-alone", "floats-for-integers"],
)
def test_a_right_port_may_spell_its_replies_as_its_language_does(spelling):
    page = (Path(__file__).parents[2] / "docs/porting.md").read_text(encoding="utf-8")
    script = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    script = script.replace(
        "print(json.dumps(reply), flush=True)",
        f"text = json.dumps(reply).encode(); out = sys.stdout.buffer; out.write({spelling}); "
        "out.flush()",
    )
    assert spelling in script
    assert check(shlex.join([sys.executable, "-c", script])).verdict == "passed"


def test_endless_blank_lines_are_no_reply():
    assert "no reply within 1 s" in causes(check("yes ''", 1))


def test_a_crash_names_its_signal_and_is_retried_only_a_few_times():
    report = check("exec " + python_port("os.kill(os.getpid(), 9)"))
    assert causes(report).count("crashed with signal 9") >= 3
    assert sum(result.verdict == "failed" for result in report.results) == 3


def test_much_logging_on_standard_error_does_not_block():
    report = check(python_port("sys.stderr.write('x' * 10**6); reply()"))
    assert sum(bool(result.errors) for result in report.results) == 5


@pytest.mark.parametrize(
    ("then", "cause"), [("wait", "no reply within 2 s"), ("exit 1", "exited with status 1")]
)
def test_a_silent_port_and_its_children_are_stopped(tmp_path, then, cause):
    pid_file = tmp_path / "pid"
    assert cause in causes(check(f"trap '' TERM; sleep 600 & echo $! > {pid_file}; {then}", 2))
    assert eventually(lambda: is_gone(pid_file))


def test_a_hang_in_a_case_ends_the_run(tmp_path):
    report = check(f"echo $$ > {tmp_path}/pid; exec " + python_port("time.sleep(600)"), 3)
    assert "no reply within 3 s" in causes(report)
    assert sum(result.verdict == "failed" for result in report.results) == 1
    assert is_gone(tmp_path / "pid")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stopping_the_check_stops_the_port(tmp_path, number):
    pid_file = tmp_path / "pid"
    command = f"read line; sleep 600 & echo $! > {pid_file}; wait"
    # A test run in the background inherits an ignored SIGINT.
    script = (
        "import signal; signal.signal(2, signal.default_int_handler);"
        "from shampoo_ref.conformance.ports.protocol import SubprocessPort;"
        f"SubprocessPort({command!r}, 600).capabilities()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as checker:
        assert eventually(lambda: pid_file.exists() and pid_file.read_text())
        checker.send_signal(number)
    assert checker.returncode == -number
    assert eventually(lambda: is_gone(pid_file))


def test_a_port_sees_only_inputs(tmp_path):
    check(f"tee {tmp_path}/seen | " + python_port("reply()"))
    greeting, *requests = map(json.loads, (tmp_path / "seen").read_text().splitlines())
    assert greeting == {"protocol": 1, "request": "capabilities"}
    assert requests
    for request in requests:
        assert set(request) == {"protocol", "request", "profile", "case"}
        assert set(request["case"]) == {"id", "tier", "algorithm", "options", "param", "gradients"}


def test_the_command_fails_and_shows_a_ports_text_as_text(capsys):
    assert main(["check", "--port", "echo '[/bold]' >&2"]) == 1
    assert "[/bold]" in "".join(capsys.readouterr())
