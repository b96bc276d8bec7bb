"""pyinstrument profiles: an HTML page for each thread or process, and its busiest functions as text."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_LINES = 5


@contextmanager
def profiled(folder: Path | None, name: str) -> Iterator[None]:
    """Profiles the calling thread, if there is a folder."""
    if folder is None:
        yield
        return
    from pyinstrument import Profiler

    folder.mkdir(parents=True, exist_ok=True)
    profiler = Profiler(interval=0.002, async_mode="disabled")
    profiler.start()
    try:
        yield
    finally:
        session = profiler.stop()
        profiler.write_html(folder / f"{name}.html")
        (folder / f"{name}.txt").write_text(_busiest(name, session), "utf-8")


def summary(folder: Path, most: int = 4) -> str:
    """The learner's, the queuer's and the first actors'."""
    paths = sorted(folder.glob("*.txt"), key=lambda path: ("actor" in path.stem, len(path.stem), path.stem))
    return "".join(path.read_text("utf-8") for path in paths[:most]) + f"Full profiles: {folder}"


def _busiest(name: str, session: Any) -> str:
    seconds: Counter[str] = Counter()
    frames = [root] if (root := session.root_frame()) else []
    while frames:
        frame = frames.pop()
        frames += [child for child in frame.children if not child.is_synthetic]
        place = Path(frame.file_path or "").name
        seconds[f"{frame.function} ({place})"] += frame.total_self_time
    total = seconds.total() or 1
    lines = [f"  {spent / total:4.0%}  {function}\n" for function, spent in seconds.most_common(_LINES)]
    return "".join([f"{name}, {session.duration:.1f} s:\n", *lines])
