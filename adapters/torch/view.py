"""`optimizer.state`: a mapping from each parameter to its flat dict, as Torch expects."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from shampoo_ref.adapters.torch.state import Flat, Store
from shampoo_ref.runtime.signals import HeldSignals


class StateView(MutableMapping[Any, Any]):
    """It lists every trainable parameter, or distributed checkpoints would fake a step.

    Only looking one up allocates its state. Until then, `items` gives it an empty dict.
    """

    def __init__(self, store: Store, follow: Callable[[], Store]) -> None:
        self._store, self._follow = store, follow

    def __getitem__(self, param: Any) -> Flat:
        with self._store.lock, HeldSignals():
            store = self._knowing(param)
            is_given = "step" in store.flats.get(param, ())
            if param in store.members and not (is_given or param in store.deleted):
                store.allocate(param)
            return store.show(param)

    def __setitem__(self, param: Any, flat: Flat) -> None:
        with self._store.lock, HeldSignals():
            store = self._knowing(param)
            if flat is not store.flats.get(param):
                store.release(param)
                store.flats[param], store.is_untouched = flat, False

    def __delitem__(self, param: Any) -> None:
        with self._store.lock, HeldSignals():
            if param not in self:
                raise KeyError(param)
            self._store.release(param)
            self._store.flats.pop(param, None)
            self._store.deleted.add(param)

    def __contains__(self, param: Any) -> bool:
        with self._store.lock:
            return self._is_listed(self._knowing(param), param)

    def __iter__(self) -> Iterator[Any]:
        with self._store.lock:
            store = self._follow()
            return iter([x for x in store.members | store.flats if self._is_listed(store, x)])

    def __len__(self) -> int:
        self._store.is_untouched = False  # This is how `get_state_dict` asks for a first state.
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self.items()))

    def __reduce__(self) -> Any:
        """A copy is an ordinary mapping, as AdamW's state is."""
        return defaultdict, (dict,), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[Any, Flat]:
        with self._store.lock, HeldSignals():
            return copy.deepcopy(self.copy(), memo)

    def copy(self) -> dict[Any, Flat]:
        return defaultdict(dict, self.items())

    def get(self, param: Any, default: Any = None) -> Any:
        return self[param] if param in self else default  # noqa: SIM401

    def items(self) -> Any:
        with self._store.lock, HeldSignals():
            return {param: self._store.show(param) for param in self}.items()

    def values(self) -> Any:
        return dict(self.items()).values()

    def clear(self) -> None:
        for param in self:
            del self[param]

    def _knowing(self, param: Any) -> Store:
        """Following the groups visits every parameter, so a lookup does it only on a miss."""
        is_known = param in self._store.members or param in self._store.flats
        return self._store if is_known else self._follow()

    @staticmethod
    def _is_listed(store: Store, param: Any) -> bool:
        if param not in store.members or param in store.deleted:
            return param in store.flats
        has_state = store.members[param] in store.state.steps or param in store.flats
        return param.requires_grad or has_state
