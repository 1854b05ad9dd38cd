"""How the processes agree. They do so on the host, in Gloo groups that nothing else uses.

So a process that comes alone gets an error. In the model's own group, its call would be paired
with some other collective, and hang or abort.
"""

import datetime
import json
import time
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

PATIENCE = 120.0  # Seconds.
_DURING_WORK = 24 * 3600.0  # Once all have come, one may take long over a large block.
_POLL_INTERVAL = 0.02

_CALLS = (
    "step",
    "state_dict",
    "load_state_dict",
    "checkpoint or save",
    "consolidate_state_dict",
    "read",
    "metrics",
    "the optimizer with resharded parameters",
)
_ADVICE = {
    "step": " So DDP.join() with uneven inputs cannot work.",
    "state_dict": " For rank 0 to call it alone, and for no other rank to, every rank must first "
    "call consolidate_state_dict(). Hugging Face's Trainer does so if its callbacks have "
    "ConsolidateState(), from shampoo_ref.adapters.torch.trainer.",
}
# Both by the default group and the team.
_groups: dict[Any, Any] = {}
_attempts: Counter[Any] = Counter()


class Meeting:
    """Of this process's teams, each given by its ranks. Together they form a grid."""

    def __init__(self, teams: Sequence[tuple[int, ...]], patience: float) -> None:
        teams = list(dict.fromkeys(tuple(sorted(team)) for team in teams))
        self.teams = [team for team in teams if not any(set(team) < set(x) for x in teams)]
        self.patience = patience

    def open(self, call: str, values: Sequence[int] = (0, 0, 0, 0)) -> list[int]:
        """Wait until all have made this call. Gives the largest of each of their four `values`."""
        code, start = _CALLS.index(call), time.monotonic()
        while True:
            try:
                highest, lowest, *found = self.maximum([code, -code, *values], self.patience)
                break
            except RuntimeError as error:
                # Gloo closes a group that has timed out. The others find that out at once.
                had_groups = [_groups.pop((dist.group.WORLD, team), None) for team in self.teams]
                if not any(had_groups) or time.monotonic() - start > self.patience / 2:
                    raise RuntimeError(
                        f"rank {dist.get_rank()} called {call}, but not every other rank did "
                        f"within optimizer.patience, {self.patience:g} s. {_advice(call)}"
                    ) from error
        if highest != -lowest:
            raise RuntimeError(
                f"one rank called {_CALLS[-lowest]} while another called {_CALLS[highest]}. "
                + _advice(_CALLS[highest])
            )
        return found

    def maximum(self, values: Sequence[int], seconds: float = _DURING_WORK) -> list[int]:
        return self._reduce(torch.tensor(values, device="cpu"), seconds).tolist()

    def share(self, mine: Any) -> dict[int, Any]:
        """What each process gave, by rank, as JSON carries it."""
        known = {str(dist.get_rank()): mine}
        for team in self.teams:
            text = json.dumps(known, default=repr).encode()
            longest = self.maximum([len(text)])[0]
            rows = torch.zeros(len(team), longest, dtype=torch.uint8, device="cpu")
            padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
            self._group(team).allgather([list(rows)], [padded]).wait()
            known = {k: v for row in rows for k, v in json.loads(row.numpy().tobytes()).items()}
        return {int(rank): known[rank] for rank in sorted(known, key=int)}

    def _reduce(self, values: torch.Tensor, seconds: float) -> torch.Tensor:
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
        options.timeout = datetime.timedelta(seconds=seconds)
        for team in self.teams:
            self._group(team).allreduce([values], options).wait()
        return values

    def _group(self, team: tuple[int, ...]) -> Any:
        key = dist.group.WORLD, team
        if key not in _groups:
            _groups[key] = _connect(team, self.patience)
        return _groups[key]


def _connect(team: tuple[int, ...], seconds: float) -> Any:
    """A new Gloo group, once all of the team have come.

    `dist.new_group` would name it by how many groups each rank has, which may differ. It would also
    leave the address of a rank that has given up, for a late one to find.
    """
    world: Any = dist.group.WORLD
    deadline = time.monotonic() + seconds
    while True:  # A late rank passes through the attempts that the others have given up.
        _attempts[world, team] += 1
        name = f"shampoo_ref/{zlib.crc32(repr(team).encode())}/{_attempts[world, team]}"
        store = dist.PrefixStore(name, world.get_group_store())  # type: ignore[attr-defined]
        if _all_come(store, len(team), deadline):
            timeout = datetime.timedelta(seconds=seconds)
            return dist.ProcessGroupGloo(store, team.index(dist.get_rank()), len(team), timeout)
        if time.monotonic() > deadline:
            raise RuntimeError(f"not all of the ranks {list(team)} came")


def _all_come(store: Any, size: int, deadline: float) -> bool:
    """The last rank to come, or the first to give up, decides for all."""
    arrivals = store.add("arrivals", 1)
    if arrivals > size:  # This attempt was an earlier job's, in the same store.
        return False
    while arrivals < size and time.monotonic() <= deadline and not store.check(["verdict"]):
        time.sleep(_POLL_INTERVAL)
    verdict = store.compare_set("verdict", "", "all came" if arrivals == size else "given up")
    return bool(verdict == b"all came")


def _advice(call: str) -> str:
    hint = _ADVICE.get(call, "")
    return f"Once blocks are divided, every rank must call {call}.{hint} Nothing has changed"
