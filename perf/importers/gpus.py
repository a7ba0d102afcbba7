"""GPUs as people write them: "32x H100 80G" is 32 of the catalog's H100."""

import re
from functools import lru_cache

from perf import catalog

COUNTED = (
    re.compile(r"(?P<count>\d{1,6}) *[x×*] *(?P<name>\w.*)", re.IGNORECASE),
    re.compile(r"(?P<count>\d{1,3}) +(?P<name>[a-z].*\d.*)", re.IGNORECASE),
    # The space keeps "MI300X 192" and "RTX 4090" whole.
    re.compile(r"(?P<name>.*\d.*?)(?: +x| *[×*]|(?<=\d)x(?=\d\b)) *(?P<count>\d{1,6})", re.IGNORECASE),
)
MEMORY = re.compile(r"\b(\d+) ?G(?:i?B)?\b", re.IGNORECASE)
# The catalog's data-centre cards are the SXM ones unless their names say otherwise.
UNTELLING = re.compile(r"\b(SXM\d?|HBM\de?|GPUs?|Tesla)\b|(?<=\d0)s\b", re.IGNORECASE)


def count(text: str) -> int | None:
    return _split(text)[1]


def _split(text: str) -> tuple[str, int | None]:
    found = next(filter(None, (form.fullmatch(text.strip()) for form in COUNTED)), None)
    return (found["name"], int(found["count"]) or None) if found else (text, None)


@lru_cache(maxsize=1024)
def name(text: str) -> str:
    """The catalog's, if every word that could tell two cards apart agrees. Any other card keeps its own."""
    written, known = _split(text)[0], catalog.gpus()
    if (own := catalog.gpu_name(written)) in known:
        return own
    size = MEMORY.search(written)
    bare = UNTELLING.sub("", MEMORY.sub("", written))
    for spelling in (f"{bare} {size[1]}GB" if size else bare, bare, f"RTX {bare}"):
        gpu = known.get(catalog.gpu_name(spelling))
        if gpu and (not size or abs(1024 * int(size[1]) / gpu.memory_mib - 1) < 0.1):
            return gpu.name
    return own


def choices(gpu: str) -> list[str]:
    """The cards that a name such as A100 leaves open."""
    known = catalog.gpus()
    return [] if gpu in known else [other for other in known if other.lower().startswith(f"{gpu.lower()} ")]
