"""`tevent bench`: whether a store can keep up."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from tevent.cli._output import json_option, print_result, progress

if TYPE_CHECKING:
    from tevent.cli._bench.results import Figures, Result

_DTYPES = ("float32", "bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e5m2", "int8")
_CODECS = ("none", "zstd", "lz4", "snappy", "gzip")
_PREFIXES = "kmgtp"
_SIZE = re.compile(rf"(\d[\d_]*\.?\d*|\.\d+)(e\d\d?)? *(?:([{_PREFIXES}])(i?))?(?:b|bytes?)?")
_TOLERABLE_WAIT = 0.05  # as a share of the training's time


def _size(text: str) -> int:
    if match := _SIZE.fullmatch(text.strip().lower()):
        number, exponent, prefix, binary = match.groups("")
        unit: int = (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1 if prefix else 0)
        size = float(number.replace("_", "") + exponent) * unit
        if 1 <= size < math.inf:
            return round(size)
    raise click.BadParameter(f"{text!r} is not a size such as 4096, 64KiB or 1.5GB")


def _several(
    *names: str, kind: Callable[[str], Any], default: str, text: str
) -> Callable[..., Any]:
    """An option that may be repeated, or given values with commas between them."""

    def values(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> list[Any]:
        if any(re.search(r"\d,0", item) for item in given):
            raise click.BadParameter("a comma parts values, so write 1000 for 1,000")
        items = ",".join(given).split(",")
        return list(dict.fromkeys(kind(item.strip()) for item in items))

    return click.option(
        *names,
        multiple=True,
        default=[default],
        callback=values,
        metavar=f"{names[0].lstrip('-').upper()},...",
        help=f"{text} By default {default}.",
    )


def _bytes(count: float) -> str:
    """In a binary unit if it is a whole number of those, as it was then probably typed."""
    for power, prefix in reversed(list(enumerate(_PREFIXES.upper(), 1))):
        if count >= 1024**power and count % 1024**power == 0 and count % 1000:
            return f"{count // 1024**power:.0f} {prefix}iB"
        if count >= 0.9995 * 1000**power:
            return f"{count / 1000**power:.3g} {prefix.replace('K', 'k')}B"
    return f"{count:.0f} B"


def _time(seconds: float) -> str:
    for unit, length, least in (("h", 3600, 2), ("min", 60, 2), ("s", 1, 0.9995)):
        if seconds >= least * length:
            return f"{float(f'{seconds / length:.3g}'):g} {unit}"
    return f"{1000 * seconds:.3g} ms"


def _spread(figures: Figures) -> str:
    rates = [each.stored_bytes / each.seconds for each in figures.rounds]
    spread = (max(rates) - min(rates)) / figures.stored_bytes_per_second
    return f"{spread:.0%}" if len(rates) > 1 else "?"


_COLUMNS: dict[str, Callable[[Figures], str]] = {
    "workers": lambda row: str(row.workers),
    "size": lambda row: _bytes(row.tensor_bytes),
    "dtype": lambda row: row.dtype,
    "compression": lambda row: row.compression,
    "values": lambda row: f"{_bytes(row.value_bytes_per_second)}/s",
    "stored": lambda row: f"{_bytes(row.stored_bytes_per_second)}/s",
    "spread": _spread,
    "plain": lambda row: f"{_bytes(row.plain_bytes_per_second)}/s",
    "share": lambda row: f"{row.stored_bytes_per_second / row.plain_bytes_per_second:.0%}",
    "wait/GB": lambda row: _time(row.wait_seconds_per_byte * 1e9),
    "model_wait": lambda row: _time(row.model_wait_seconds),
    "model_every": lambda row: _time(row.model_interval_seconds),
}


def _lines(result: Result) -> Iterator[str]:
    from tevent.cli._tables import fact_lines, table_lines
    from tevent.trials._descriptions import counted

    rows, kind = result.results, f" ({result.filesystem})" if result.filesystem else ""
    yield from fact_lines(
        {
            "store": f"{result.path}{kind}",
            "written": f"{_bytes(result.written_bytes)} in {_time(result.seconds)}, and removed",
            "checked": f"every row, and the values of {counted(result.compared_tensors, 'tensor')}",
        }
    )
    columns = {title: list(map(text, rows)) for title, text in _COLUMNS.items()}
    if all(
        abs(row.value_bytes_per_second / row.stored_bytes_per_second - 1) < 0.02 for row in rows
    ):
        del columns["values"]
    uniform = [title for title in list(_COLUMNS)[:4] if len(set(columns[title])) == 1]
    yield ""
    yield from table_lines(columns, [*reversed(uniform), "spread", "share", "model_wait"])
    yield ""
    best = min(rows, key=lambda row: row.model_interval_seconds)
    every, wait = best.model_interval_seconds, best.model_wait_seconds
    yield (
        f"{'At best, a' if len(rows) > 1 else 'A'} model of {_bytes(result.model_bytes)} can be "
        f"saved every {_time(every)}, and training waits about {_time(wait)} each time."
    )
    yield (
        f"To wait for no more than {_TOLERABLE_WAIT:.0%} of the time, save it every "
        f"{_time(max(every, wait / _TOLERABLE_WAIT))} or less often."
    )
    yield from (f"note: {note}" for note in result.notes)


@click.command("bench")
@click.argument("location", metavar="PATH_OR_URL")
@_several("--size", "sizes", kind=_size, default="4MiB", text="The size of each tensor.")
@_several(
    "--dtype",
    "dtypes",
    kind=click.Choice(_DTYPES, case_sensitive=False),
    default="float32",
    text=f"{', '.join(_DTYPES)}.",
)
@_several(
    "--workers",
    kind=click.IntRange(min=1),
    default="1",
    text="How many processes write at once, as ranks do.",
)
@_several(
    "--compression",
    kind=click.Choice(_CODECS, case_sensitive=False),
    default="none",
    text=f"{', '.join(_CODECS)}.",
)
@click.option(
    "--model-size",
    type=_size,
    metavar="SIZE",
    default="1GB",
    help="The bytes of one save. By default 1GB.",
)
@click.option(
    "--seconds", type=float, default=30, help="The time to take, for all rows. By default 30."
)
@json_option
def command(
    location: str,
    sizes: list[int],
    dtypes: list[str],
    workers: list[int],
    compression: list[str],
    model_size: int,
    seconds: float,
    as_json: bool,
) -> None:
    """Measure whether a folder or a bucket can keep up with saving a model.

    Saves tensors through a hook, synced, beside a plain write of the same bytes. There is a row
    for each combination of the options' values. It works in a new folder, which it removes.

    Exits with 0 if it measured, 1 if what it stored came back wrong, and 2 if it could not run.
    """
    if not 0 < seconds < math.inf:
        raise click.UsageError(f"--seconds must be a number above 0, not {seconds:g}")
    if model_size < 1000:  # probably as in "a 7B model"
        raise click.UsageError(
            "--model-size counts bytes, not parameters: 7 billion of bfloat16 are 14GB"
        )
    from tevent.cli._bench.results import measure
    from tevent.cli._bench.rounds import Case

    cases = [Case(*choice) for choice in itertools.product(workers, sizes, dtypes, compression)]
    with progress("Measuring", seconds) as advance:
        result = measure(location, cases, model_size, seconds, advance)
    print_result(as_json, result, _lines(result))
