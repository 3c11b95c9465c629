"""What `report` returns, and the ways to show it."""

import html
from dataclasses import asdict, dataclass, fields
from typing import Any


@dataclass(frozen=True)
class TensorError:
    """Statistics of a quantized tensor less the exact one, over its finite values.

    Attributes:
        rmse_over_scale: The root mean square in steps. Rounding alone gives about 0.29.
        sqnr: The signal's power over the error's, in dB.
        clipped: The share of values outside the range, from 0 to 1.
    """

    mean_error: float
    std_error: float
    max_error: float
    rmse_over_scale: float
    sqnr: float
    clipped: float


@dataclass(frozen=True)
class LayerReport:
    """`damage` is the metric with this layer alone quantized.

    `tensors` has an entry for each of "input", "weight" and "output" that is quantized.
    """

    name: str
    damage: float
    tensors: dict[str, TensorError]


@dataclass(frozen=True)
class SkippedLayer:
    name: str
    reason: str


_COLUMNS = ["layer", "damage", "tensor", "mean", "std", "max", "rmse/scale", "SQNR dB", "clipped"]
_FORMATS = [".1e", ".1e", ".1e", ".2f", ".1f", ".2%"]


@dataclass(frozen=True, repr=False)
class Report:
    """Layers from the most damaging, and `damage` with all of the model's quantized.

    Attributes:
        quantized_share: Of the model's parameters, from 0 to 1.
        bytes: What the parameters would take, with the quantized ones as packed codes and their
            grids. Both are None in a report that version 0.1 stored.
    """

    metric: str
    damage: float
    layers: list[LayerReport]
    skipped: list[SkippedLayer]
    quantized_share: float | None = None
    bytes: int | None = None

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each layer, all with the same keys, for pandas or the csv module."""
        used = dict.fromkeys(tensor for layer in self.layers for tensor in layer.tensors)
        return [
            {"name": layer.name, "damage": layer.damage}
            | {
                f"{tensor}_{field.name}": getattr(layer.tensors.get(tensor), field.name, None)
                for tensor in used
                for field in fields(TensorError)
            }
            for layer in self.layers
        ]

    def plot(self, top: int | None = 30, axes: Any = None) -> Any:
        """Draws the damage of the `top` worst layers, and returns the matplotlib figure."""
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("Report.plot needs matplotlib: pip install matplotlib") from error

        layers = self.layers[:top]
        if axes is None:
            _, axes = pyplot.subplots(figsize=(7, 1.2 + 0.22 * len(layers)), layout="constrained")
        damages = [layer.damage for layer in layers]
        axes.barh(range(len(layers)), damages, log=all(each > 0 for each in damages))
        axes.set_yticks(
            range(len(layers)), [_shown(each.name) for each in layers], parse_math=False
        )
        axes.set_ylim(len(layers) - 0.4, -0.6)
        axes.set_xlabel(f"{self.metric} with one layer quantized", parse_math=False)
        return axes.figure

    def __repr__(self) -> str:
        rows = [_COLUMNS, *self._cells()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligns = [str.ljust if name in ("layer", "tensor") else str.rjust for name in _COLUMNS]
        lines = [*self._titles(), ""]
        for row in rows:
            cells = zip(row, aligns, widths, strict=True)
            lines.append("  ".join(align(cell, width) for cell, align, width in cells))
        if self.skipped:
            lines += ["", "Skipped:", *(f"  {line}" for line in self._skipped_lines())]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def elements(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        rows = [elements("th", _COLUMNS), *(elements("td", cells) for cells in self._cells())]
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        skipped = f"<p>Skipped:</p><ul>{elements('li', self._skipped_lines())}</ul>"
        return (
            f"{elements('p', self._titles())}<table>{table}</table>{skipped * bool(self.skipped)}"
        )

    def _titles(self) -> list[str]:
        titles = [f"Damage ({self.metric}) of each layer alone. All together: {self.damage:.2e}"]
        if self.quantized_share is not None:
            titles.append(
                f"{self.quantized_share:.1%} of the parameters are quantized, and all would take "
                f"{self.bytes:,} bytes."
            )
        return titles

    def _cells(self) -> list[list[str]]:
        rows = []
        for layer in self.layers:
            first = [_shown(layer.name), f"{layer.damage:.2e}"]
            statistics = [
                [tensor, *map(format, asdict(error).values(), _FORMATS)]
                for tensor, error in layer.tensors.items()
            ]
            for cells in statistics or [[""] * (len(_COLUMNS) - len(first))]:
                rows.append(first + cells)
                first = ["", ""]
        return rows

    def _skipped_lines(self) -> list[str]:
        return [f"{_shown(layer.name)}: {layer.reason}" for layer in self.skipped]


def _shown(name: str) -> str:
    return (name if name.isprintable() else repr(name)) or "(model)"
