"""Write src/ckptio/_tables/weights_only.json from the installed torch: `make tables`."""

import json
from pathlib import Path

import torch
from torch._weights_only_unpickler import _get_allowed_globals

TABLE = Path(__file__).parents[1] / "src/ckptio/_tables/weights_only.json"

if __name__ == "__main__":
    table = {"torch": torch.__version__.partition("+")[0], "allowed": sorted(_get_allowed_globals())}
    TABLE.write_text(json.dumps(table, indent=0) + "\n")
