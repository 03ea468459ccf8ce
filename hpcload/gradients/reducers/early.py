"""What the reducers share that begin to exchange before the ranks synchronise."""

from hpcload.comm.world import context_of
from hpcload.gradients.reducers.reducer import Reducer


class EarlyReducer(Reducer):
    """Its `_abandon` finishes an exchange that is under way."""

    has_threads = True

    def close(self) -> None:
        """Finish an exchange that only some ranks began. Collective."""
        context_of(self._world).forget(self.close)
        self._abandon(bool(self._channel.agree(self.call.what, self.early)[1]))
        self.early = False
        super().close()
