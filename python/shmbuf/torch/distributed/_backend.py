"""The backend as PyTorch 2.16 and later take it: one device's part of an ordinary ProcessGroup."""

import datetime
from typing import Any

from torch._C._distributed_c10d import Backend as BackendBase

from ._collectives import Collectives


class Backend(Collectives, BackendBase):
    supports_splitting = True

    def __init__(self, store: Any, rank: int, size: int, timeout: datetime.timedelta) -> None:
        BackendBase.__init__(self, rank, size)
        self._join(store, rank, size, timeout, is_whole_group=False)

    @property
    def options(self) -> Any:
        return BackendBase.Options("shmbuf", datetime.timedelta(seconds=self._timeout))

    def split(self, store: Any, ranks: list[int], opts: Any) -> "Backend | None":
        if self.rank() not in ranks:
            return None
        return Backend(store, ranks.index(self.rank()), len(ranks), opts._timeout)

    def perform_nocolor_split(self, device: Any) -> None:
        """The ranks that a new group leaves out take no part in making it."""
