"""Run PEFT's own DoRA tests on stock PEFT and with every model fused, and list those whose outcome differs.

    pip download --no-deps --no-binary peft peft==0.22.0 && tar xf peft-0.22.0.tar.gz
    python -m scripts.peft_tests peft-0.22.0

They need diffusers and parameterized, and some need the Hugging Face hub. Further arguments go to pytest.
"""

import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from peft.tuners.tuners_utils import BaseTuner

from perf.dora import fuse
from perf.dora.report import adapted_layers


def pytest_configure() -> None:
    """As a pytest plug-in, this module fuses a model whenever it gets a DoRA adapter."""
    inject = BaseTuner.inject_adapter

    def inject_and_fuse(tuner: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        inject(tuner, model, *args, **kwargs)
        if adapted_layers(model):
            with warnings.catch_warnings(action="ignore"):  # some tests count warnings
                fuse(model)

    BaseTuner.inject_adapter = inject_and_fuse  # type: ignore[method-assign, assignment]


def outcomes(source: Path, arguments: list[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        # PEFT's own options need pytest-cov, and its GPU modules need further packages to load.
        options = ["-o", "addopts=", "--continue-on-collection-errors", "--tb=no", "-q", "-rN"]
        command = [sys.executable, "-m", "pytest", "-k", "dora", f"--junitxml={report}", *options, *arguments]
        subprocess.run([*command, "--rootdir", source, source / "tests"], cwd=Path(__file__).parent.parent)
        return {
            f"{case.get('classname')}.{case.get('name')}": next(
                (child.tag for child in case if child.tag in ("failure", "error", "skipped")), "passed"
            )
            for case in ElementTree.parse(report).iter("testcase")
        }


def main(arguments: list[str]) -> int:
    if not arguments or not Path(arguments[0], "tests").is_dir():
        sys.exit(__doc__)
    source, more = Path(arguments[0]).resolve(), arguments[1:]
    (source / "tests" / "__init__.py").touch()  # they import each other, and the archive leaves this out
    stock, fused = outcomes(source, more), outcomes(source, [*more, "-p", "scripts.peft_tests"])
    print(f"Stock: {dict(Counter(stock.values()))}\nFused: {dict(Counter(fused.values()))}")
    differing = sorted(name for name in stock | fused if stock.get(name) != fused.get(name))
    for name in differing:
        print(f"{name}: {stock.get(name)} on stock PEFT, {fused.get(name)} fused")
    return int(bool(differing) or "passed" not in stock.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
