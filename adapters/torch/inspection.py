"""Look into a run. Both functions cover every block, whichever process holds it."""

from typing import Any

import numpy as np

from shampoo_ref.adapters.torch.backend import BACKEND
from shampoo_ref.adapters.torch.store import Store
from shampoo_ref.runtime import metrics as logged
from shampoo_ref.runtime import reading
from shampoo_ref.runtime.state import ParameterState


def read(store: Store, name: str, entry: str) -> Any:
    state = store.stack()
    member = reading.find(store.methods, state.slots, name, entry)
    param, slot = list(store.slots.items())[member]
    method, device = store.methods[slot.group], store.device_of(param)
    store.divisions.meet("read")
    mine = reading.held_blocks(BACKEND, method, state, member, entry, device)
    held = ParameterState(0, tuple({entry: blocks} for blocks in mine))
    whole = store.divisions.gather_state(param, held, "host")
    regions = [{entry: entries[entry].to(device)} for entries in whole.regions]
    return reading.put_together(method, slot, regions, entry)


def metrics(store: Store) -> dict[str, float]:
    state, book = store.stack(), store.logbook
    if store.divisions.by_param:
        store.divisions.meet("metrics")
        mine = {name: {key: x.tolist() for key, x in page.items()} for name, page in book.items()}
        book = {}
        for theirs in store.divisions.meeting().share(mine).values():
            for name, page in theirs.items():
                for key, values in page.items():  # Each rank has NaN for the others' blocks.
                    merged = book.setdefault(name, {})
                    merged[key] = np.fmax(merged.get(key, np.nan), values)
    return logged.read(store.methods, book, state.slots, state.steps)
