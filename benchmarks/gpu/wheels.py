"""`make gpu-wheels`: fetches what headrace and its GPU tests need beyond a usual PyTorch image, for Linux on x86-64."""

import argparse
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "wheels"
# Of headrace's dependencies, such an image has these, and they are too large to carry.
ASSUMED = (
    "aiohttp",
    "grpcio",
    "huggingface_hub",
    "jinja2",
    "numpy",
    "protobuf",
    "pyyaml",
    "rich",
    "tokenizers",
    "uvloop",
)
# Only the classifier imports these, and the GPU command does not run it.
UNNEEDED = (
    "openpyxl",
    "scipy",
    "threadpoolctl",
)
FETCHED = (
    "cachetools",
    "charset-normalizer",
    "httptools",
    "llguidance",
    "msgspec",
    "prometheus-client",
    "sortedcontainers",
    "starlette",
    "uvicorn",
    # What those need:
    "anyio",
    "click",
    "h11",
    # For the GPU tests:
    "gguf",
    "pytest-asyncio",
)
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 36))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the version of Python on the GPU machine, such as 3.12")
    own_python = f"{sys.version_info.major}.{sys.version_info.minor}"  # for a rehearsal here
    for python in sorted({parser.parse_args().python, own_python}):
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        command += [f"--python-version={python}", *(f"--platform={platform}" for platform in PLATFORMS)]
        status = subprocess.call([*command, f"--dest={FOLDER}", *FETCHED])
        if status != 0:
            return status
    megabytes = sum(wheel.stat().st_size for wheel in FOLDER.glob("*.whl")) / 1e6
    print(f"{FOLDER} holds {megabytes:.0f} MB. Bring it to the GPU machine with the checkout.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
