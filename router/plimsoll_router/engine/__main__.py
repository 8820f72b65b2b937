from plimsoll_proto.control import run_child
from plimsoll_router.engine.main import run

run_child(run)
