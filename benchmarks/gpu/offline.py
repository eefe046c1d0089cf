"""Makes headrace importable from a plain checkout, with no network, no install and no C++ build."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / "wheels"


def prepare_imports(wheels: Path, scratch: Path) -> list[Path]:
    """For this process and its children. Unpacks the wheels of packages that do not import, and returns those."""
    site = scratch / "site"
    site.mkdir()
    unpacked = []
    for package, wheel in _usable_wheels(wheels).items():
        if find_spec(package) is None:
            try:
                with ZipFile(wheel) as archive:
                    archive.extractall(site)
            except BadZipFile:
                raise SystemExit(f"{wheel} is damaged: run `make gpu-wheels` again") from None
            unpacked.append(wheel)
    paths = [str(ROOT / "src"), str(ROOT), str(site)]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *filter(None, [os.environ.get("PYTHONPATH")])])
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return unpacked


def _usable_wheels(folder: Path) -> dict[str, Path]:
    """The newest that this Python can load, by the name that it is imported under."""
    supported = set(sys_tags())
    found = []
    for wheel in folder.glob("*.whl"):
        try:
            name, version, _, tags = parse_wheel_filename(wheel.name)
        except InvalidWheelFilename:
            continue
        if tags & supported:
            found.append((version, name.replace("-", "_"), wheel))
    return {package: wheel for _, package, wheel in sorted(found)}
