"""python -m benchmarks [NAME...] [--data DIR]"""

import argparse
import os
import platform
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory

from tasks.environment import FOR_NODES

# The library's three need only torch's stack, and use a GPU if there is one.
BENCHMARKS = {
    "training": "library:training",
    "ranking": "library:ranking",
    "features": "library:features",
    "preprocessing": "commands:preprocessing",
    "commands": "commands:commands",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time FlipDial, with peak memory.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)}. By default, all.")
    parser.add_argument("--data", type=Path, help="A VisDial folder to rank, in place of generated dialogues.")
    chosen = parser.parse_args()
    if unknown := set(chosen.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)!r}")
    os.environ.update(FOR_NODES)  # as a run's workers have them
    print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}")
    for name in chosen.names or BENCHMARKS:
        print(f"\n{name}", flush=True)
        with TemporaryDirectory() as folder:
            options = {"data": chosen.data} if name == "ranking" else {}
            for what, figure, peak in resolve_name(f"benchmarks.{BENCHMARKS[name]}")(Path(folder), **options):
                print(f"  {what:<46}{figure:<52}{f'{peak / 1e9:.2f} GB' if peak else ''}", flush=True)


if __name__ == "__main__":
    main()
