"""Serving one model from several machines."""

from functools import partial
from typing import Annotated, Self

from pydantic import Field, model_validator

from plimsoll_launcher.settings.fields import Topic, TopicSettings, setting
from plimsoll_launcher.settings.values import (
    NonNegative,
    Port,
    Positive,
)

_setting = partial(setting, Topic.NODES)
_SHORTEST_SECRET = 16


class NodeSettings(TopicSettings):
    num_nodes: Positive = _setting(
        1,
        "The number of machines that the shards are spread over. Run the same command on each.",
        variables=("NUM_NODES", "LWS_GROUP_SIZE"),
    )
    node_index: NonNegative = _setting(
        0,
        "This machine's index. Node 0 is the leader, and serves all requests.",
        variables=("NODE_INDEX", "LWS_WORKER_INDEX"),
    )
    master_addr: str | None = _setting(
        None,
        "The leader's name or address. With a single node, shards connect over loopback only.",
        variables=("MASTER_ADDR", "LWS_LEADER_ADDRESS"),
        metavar="ADDRESS",
    )
    master_port: Annotated[Port, Field(gt=0)] | None = _setting(
        None,
        "The leader's rendezvous port. Default: 29500, if --master-addr is set.",
        metavar="PORT",
    )
    group_secret: str | None = _setting(
        None,
        f"Required with several nodes: a shared secret of at least {_SHORTEST_SECRET} characters.",
        has_flag=False,
    )

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        if self.node_index >= self.num_nodes:
            raise ValueError(
                f"--node-index ({self.node_index}) must be less than --num-nodes ({self.num_nodes})"
            )
        if self.num_nodes > 1 and not self.master_addr:
            raise ValueError("Several nodes need --master-addr, the leader's name or address")
        if self.num_nodes > 1 and len(self.group_secret or "") < _SHORTEST_SECRET:
            raise ValueError(
                f"Several nodes need GROUP_SECRET: a secret of at least {_SHORTEST_SECRET} "
                "characters, the same on every node. `openssl rand -hex 16` makes one"
            )
        return self
