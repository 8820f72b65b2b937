from plimsoll_proto.control import run_child
from plimsoll_shard.service import serve

run_child(serve)
