"""Lightning's `ClusterEnvironment` for the ranks of a `World`.

`Strategy` makes it, and Lightning reads the ranks from it. Nothing here communicates.
"""

from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment

from hpcload.comm.world import World
from hpcload.errors import HpcloadError

_NO_ADDRESS = "hpcload starts the process group from its world, so there is no main address."


class Environment(ClusterEnvironment):
    """The ranks are the world's, whatever `devices` and `num_nodes` would make them."""

    def __init__(self, world: World) -> None:
        self._world = world

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        raise HpcloadError(_NO_ADDRESS)

    @property
    def main_port(self) -> int:
        raise HpcloadError(_NO_ADDRESS)

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self._world.size

    def global_rank(self) -> int:
        return self._world.rank

    def local_rank(self) -> int:
        return self._world.local_rank

    def node_rank(self) -> int:
        return self._world.node

    def set_world_size(self, size: int) -> None:
        """Keep the world's."""

    def set_global_rank(self, rank: int) -> None:
        """Keep the world's."""
