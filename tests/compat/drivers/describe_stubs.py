"""The serialized file descriptor of a generated module, in hex."""

import json
import runpy
import sys
import sysconfig

(path,) = json.loads(sys.argv[1])
# By path, because importing the adapter's package would import vLLM.
module = runpy.run_path(f"{sysconfig.get_path('purelib')}/{path}")
print(json.dumps(module["DESCRIPTOR"].serialized_pb.hex()))
