"""What the report accumulates from the blocks: counts, histograms, and layers small enough to draw."""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np

from exports.accuracy.iho_orders import compute_order_fractions
from exports.rasters.grid import LayerStack, RasterGrid
from exports.source import ExportSource
from water_core.arrays import Array
from water_core.records import StoredAs

_MAX_OVERVIEW_SIZE, _MAX_STEP_WITHOUT_DETAIL = 1400, 2


@dataclass(frozen=True)
class SummaryStatistics:
    minimum: Annotated[float, StoredAs("least")]
    median: float
    p95: float
    maximum: Annotated[float, StoredAs("most")]


class Histogram:
    """Counts rounded values, so its quantiles are exact to the last decimal for any number of values."""

    def __init__(self, decimals: int = 4) -> None:
        self._scale, self._bins = 10**decimals, np.empty(0)
        self._counts: Array = np.empty(0)

    def add_values(self, values: Array) -> Self:
        """NaN is ignored."""
        bins, counts = np.unique(np.rint(values[np.isfinite(values)] * np.float32(self._scale)), return_counts=True)
        self._bins, indices = np.unique(np.concatenate([self._bins, bins]), return_inverse=True)
        self._counts = np.bincount(indices, np.concatenate([self._counts, counts]))
        return self

    @property
    def summary(self) -> SummaryStatistics | None:
        if not len(self._bins):
            return None
        cumulative = self._counts.cumsum()
        ranks = np.array([0, 0.5, 0.95, 1]) * (cumulative[-1] - 1)
        below, above = self._bins[np.searchsorted(cumulative, [np.floor(ranks), np.ceil(ranks)], "right")]
        return SummaryStatistics(*(np.rint(below + ranks % 1 * (above - below)) / self._scale).tolist())


class ReportAccumulator:
    """`overview` subsamples the whole grid. If it is coarse, `detail` is the block with the most bed."""

    def __init__(self, source: ExportSource) -> None:
        self.source = source
        grid = RasterGrid.from_boxes(source.statistics.map_boxes, source)
        self.bed_cells = self.unseen_cells = self._depth_cells = 0
        self.depth_m = Histogram()
        self.depth_uncertainty_m, self.bed_uncertainty_m = (Histogram(4 + source.extra_decimals) for _ in range(2))
        self._cells_by_order = Counter[str]()
        self.depth_extremes_m: list[np.floating] = []
        self._step = step = max(grid.shape) // _MAX_OVERVIEW_SIZE + 1
        corner, shape = grid.to_map(np.full(2, (1 - step) / 2)), tuple(-(-size // step) for size in grid.shape)
        self.overview = LayerStack(corner, grid.cell_size * step, grid.cell_m * step, shape, source, {})
        self.detail: LayerStack | None = None
        self._detail_score = 0, 0

    def add_block(self, span: Array, stack: LayerStack) -> None:
        has_depth, has_height = np.isfinite(stack.depth_m), np.isfinite(stack.elevation)
        is_bed, depths_m = has_height if self.source.survey.underwater else has_depth, stack.depth_m[has_depth]
        score = int(np.count_nonzero(is_bed)), int(np.count_nonzero(has_height))
        self.bed_cells += score[0]
        self._depth_cells += len(depths_m)
        self.unseen_cells += int(np.count_nonzero(np.isfinite(stack.water_surface) & ~has_depth))
        self.depth_m.add_values(depths_m)
        self.depth_uncertainty_m.add_values(stack.depth_uncertainty_m)
        self.bed_uncertainty_m.add_values(stack.uncertainty_m[is_bed])
        for name, fraction in compute_order_fractions(stack.depth_uncertainty_m[has_depth], depths_m).items():
            self._cells_by_order[name] += round(fraction * len(depths_m))
        self.depth_extremes_m += [depths_m.min(), depths_m.max()] if len(depths_m) else []
        if self._step > _MAX_STEP_WITHOUT_DETAIL and score > self._detail_score:
            self.detail, self._detail_score = stack, score
        (top, left), (row, column) = -span[0] % self._step, -(-span[0] // self._step)
        for name, values in stack.layers.items():
            if name not in self.overview.layers:
                no_data = 0 if name == "orthophoto" else np.nan
                self.overview.layers[name] = np.full((len(values), *self.overview.shape), no_data, values.dtype)
            subset = values[:, top :: self._step, left :: self._step]
            self.overview.layers[name][:, row : row + subset.shape[1], column : column + subset.shape[2]] = subset

    @property
    def iho_orders(self) -> dict[str, float]:
        return {name: count / self._depth_cells for name, count in self._cells_by_order.items()}
