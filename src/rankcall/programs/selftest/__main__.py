"""`python selftest FOLDER`: reads FOLDER/orders.json, and tells its agent how it goes in FOLDER/RANK.jsonl."""

import importlib.util
import os
import sys


def main() -> None:
    # The modules beside this one import each other as a package, under a name that is nobody else's.
    here = sys.path.pop(0)
    spec = importlib.util.spec_from_file_location("_rankcall_selftest", os.path.join(here, "__init__.py"))
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{spec.name}.rank").main(sys.argv[1])


if __name__ == "__main__":
    main()
