"""The bar chart of all loaders."""

from collections.abc import Mapping
from typing import Any

from ...errors import DependencyError, trying_to
from .job import UNIT
from .peers import OURS, UNCHECKED

_TITLES = {"warm": "From the page cache", "cold": "From a cold disk"}
_BY_HAND = ("loop", "gather")
_COLOURS = {"ours": "#1f6feb", "ours, unchecked": "#a5c8ff", "libraries": "#6e7781", "loops written by hand": "#c4cad1"}


def new_figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise DependencyError(
            "the chart needs matplotlib. Install it, or run pip install '.[bench]' in the plast_uring checkout."
        ) from error
    return Figure(figsize=(11, 4.2), layout="constrained")


def _kind(name: str) -> str:
    if name in UNCHECKED.values():
        return "ours, unchecked"
    return "ours" if name in OURS.values() else "loops written by hand" if name.endswith(_BY_HAND) else "libraries"


def draw(figure: Any, rates: Mapping[str, Mapping[str, float]], path: str) -> None:
    from matplotlib.patches import Patch

    for axes, (state, own) in zip(figure.subplots(1, len(rates)), rates.items(), strict=True):
        names = sorted(own, key=own.__getitem__)
        bars = axes.barh(names, [own[name] for name in names], color=[_COLOURS[_kind(name)] for name in names])
        axes.bar_label(bars, [f"{own[name]:,.{int(own[name] < 10)}f}" for name in names], padding=3)
        axes.set_title(f"{_TITLES[state]}, {UNIT}", loc="left")
        axes.set_xticks([])
        axes.margins(x=0.14, y=0.02)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    keys = [Patch(color=colour, label=kind) for kind, colour in _COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    with trying_to(f"write {path}"):
        figure.savefig(path)
