"""call_flow.py PARAMETERS: call `bulk_generate` with parameters given as JSON."""

import json
import sys

from evolink_flows import bulk_generate

if __name__ == "__main__":
    bulk_generate(**json.loads(sys.argv[1]))
