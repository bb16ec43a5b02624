"""Compositing 2-D Gaussians on a CPU, front to back, with gsplat's thresholds.

Each thread takes whole tiles. Within a tile, each Gaussian in turn visits the blocks of 4 x 4 pixels that it overlaps;
a block is one SIMD vector. A pair is one Gaussian in one tile. The arrays are:

- `table` [gaussians, 6 + channels]: u, v, the conic's uu, uv and vv, the opacity, and the channels.
- `boxes` [gaussians, 4]: the first and last block column, and the first and last block row.
- `entries` [pairs, 2]: the Gaussian and the pair, sorted by tile and then by depth.
- `tile_offsets` into `entries`, and `pair_offsets`, each Gaussian's first pair. Both end with the total.
"""

import numpy as np
from numba import prange

from water_core.arrays import Array, Float32
from water_core.kernels import inline_kernel, parallel_kernel, serial_kernel
from water_mvs.simd import LANE_COUNT, compute_exp2, fill_lanes, is_any_positive, load_lanes, store_lanes, sum_lanes

MIN_ALPHA, _MAX_ALPHA, _MIN_TRANSMITTANCE = 1 / 255, 0.999, 1e-4
_FIRST_CHANNEL = 6
_COLUMNS, _ROWS = 8, 4
"""Of blocks in a tile, whose state then fits in the L1 cache."""
_BLOCK_COUNT = _COLUMNS * _ROWS
_PIXEL_CENTRES = (np.concatenate([np.arange(LANE_COUNT) % 4, np.arange(LANE_COUNT) // 4]) + 0.5).astype(np.float32)
_LOG2_E = np.float32(1 / np.log(2))


@parallel_kernel
def _build_table_and_boxes(splats: Float32, width: int, height: int) -> tuple[Float32, Array]:
    table, boxes = np.empty((splats.shape[1], len(splats)), np.float32), np.empty((splats.shape[1], 4), np.int16)
    for k in prange(len(table)):
        for slot in range(len(splats)):
            table[k, slot] = splats[slot, k]
        u, v, uu, uv, vv = table[k, 0], table[k, 1], table[k, 2], table[k, 3], table[k, 4]
        extent_sq = 2 * np.log(table[k, 5] / MIN_ALPHA) / (uu * vv - uv * uv)
        du, dv = np.sqrt(extent_sq * vv), np.sqrt(extent_sq * uu)
        boxes[k, 0], boxes[k, 1], boxes[k, 2], boxes[k, 3] = 0, -1, 0, -1
        if u + du > 0.5 and u - du < width - 0.5 and v + dv > 0.5 and v - dv < height - 0.5:  # False for NaN.
            boxes[k, 0], boxes[k, 1] = int(max(u - du + 0.5, 0)) // 4, int(min(u + du - 0.5, width - 1)) // 4
            boxes[k, 2], boxes[k, 3] = int(max(v - dv + 0.5, 0)) // 4, int(min(v + dv - 0.5, height - 1)) // 4
    return table, boxes


@serial_kernel
def _list_entries(boxes: Array, order: Array, columns: int, rows: int) -> tuple[Array, Array, Array]:
    pair_offsets, tile_offsets = np.zeros(len(boxes) + 1, np.int32), np.zeros(columns * rows + 2, np.int64)
    for k in range(len(boxes)):
        pair_offsets[k + 1] = pair_offsets[k]
        for row in range(boxes[k, 2] // _ROWS, boxes[k, 3] // _ROWS + 1):
            for column in range(boxes[k, 0] // _COLUMNS, boxes[k, 1] // _COLUMNS + 1):
                # Shifted by two, so that filling `entries` leaves each tile's offset at its own index.
                tile_offsets[row * columns + column + 2] += 1
                pair_offsets[k + 1] += 1
    tile_offsets, entries = tile_offsets.cumsum(), np.empty((pair_offsets[-1], 2), np.int32)
    for k in order:
        pair = pair_offsets[k]
        for row in range(boxes[k, 2] // _ROWS, boxes[k, 3] // _ROWS + 1):
            for tile in range(row * columns + boxes[k, 0] // _COLUMNS, row * columns + boxes[k, 1] // _COLUMNS + 1):
                entries[tile_offsets[tile + 1], 0], entries[tile_offsets[tile + 1], 1] = k, pair
                tile_offsets[tile + 1] += 1
                pair += 1
    return pair_offsets, tile_offsets[:-1], entries


def sort_into_tiles(splats: Float32, depths: Float32, width: int, height: int) -> tuple[tuple[Array, ...], Array]:
    """`splats` is the transposed `table`. Returns (table, boxes, tile_offsets, entries), and pair_offsets."""
    table, boxes = _build_table_and_boxes(splats, width, height)
    # A positive float sorts as its bits do, and sorting keys is several times faster than argsort.
    order = np.sort(depths.view(np.int32).astype(np.int64) << 32 | np.arange(len(depths))).astype(np.int32)
    pair_offsets, *tiles = _list_entries(boxes, order, -(-width // (4 * _COLUMNS)), -(-height // (4 * _ROWS)))
    return (table, boxes, *tiles), pair_offsets


@inline_kernel
def _select_tile(iteration: int, tile_count: int, width: int) -> Array:
    """A tile, and its first block's column and row. The prime stride balances the load among the threads."""
    tile, columns = np.int64(iteration) * 1_000_003 % tile_count, -(-width // (4 * _COLUMNS))
    return tile, tile % columns * _COLUMNS, tile // columns * _ROWS


@inline_kernel
def _copy_tile(state: Float32, image: Float32, left: int, top: int, to_image: bool) -> None:
    """Between `image` [channels, height, width] and a tile's `state` [blocks, 1 + channels or more, lanes]."""
    for channel in range(len(image)):
        for y in range(min(4 * _ROWS, image.shape[1] - 4 * top)):
            for x in range(min(4 * _COLUMNS, image.shape[2] - 4 * left)):
                block, lane = (y >> 2) * _COLUMNS + (x >> 2), (y & 3) * 4 + (x & 3)
                if to_image:
                    image[channel, 4 * top + y, 4 * left + x] = state[block, 1 + channel, lane]
                else:
                    state[block, 1 + channel, lane] = image[channel, 4 * top + y, 4 * left + x]


@inline_kernel
def _compute_alpha(table: Float32, k: int, du: Array, dv: Array, transmittance: Array) -> tuple[Array, Array]:
    """A Gaussian's alpha at offsets from its centre, and the transmittance behind it; both 0 in a saturated pixel."""
    power = (du * du * table[k, 2] + dv * dv * table[k, 4]) * (-0.5 * _LOG2_E) - du * dv * (table[k, 3] * _LOG2_E)
    alpha = min(compute_exp2(max(power, -20.0)) * table[k, 5], _MAX_ALPHA)
    alpha *= alpha > MIN_ALPHA
    remaining = transmittance - transmittance * alpha
    is_active = remaining > _MIN_TRANSMITTANCE
    return alpha * is_active, remaining * is_active


@inline_kernel
def _add_lanes(array: Float32, offset: int, lanes: Array) -> None:
    store_lanes(array, offset, load_lanes(array, offset) + lanes)


@parallel_kernel
def composite_tiles(table: Array, boxes: Array, tile_offsets: Array, entries: Array, width: int, height: int) -> Array:
    channels = table.shape[1] - _FIRST_CHANNEL
    image = np.empty((channels, height, width), np.float32)
    for iteration in prange(len(tile_offsets) - 1):
        tile, left, top = _select_tile(iteration, len(tile_offsets) - 1, width)
        state = np.zeros((_BLOCK_COUNT, 1 + channels, LANE_COUNT), np.float32)
        for block in range(_BLOCK_COUNT):
            store_lanes(state, block * (1 + channels) * LANE_COUNT, fill_lanes(1))
        for entry in range(tile_offsets[tile], tile_offsets[tile + 1]):
            k = entries[entry, 0]
            for row in range(max(boxes[k, 2], top), min(boxes[k, 3] + 1, top + _ROWS)):
                dv = load_lanes(_PIXEL_CENTRES, LANE_COUNT) + (np.float32(4 * row) - table[k, 1])
                for column in range(max(boxes[k, 0], left), min(boxes[k, 1] + 1, left + _COLUMNS)):
                    offset = ((row - top) * _COLUMNS + column - left) * (1 + channels) * LANE_COUNT
                    transmittance = load_lanes(state, offset)
                    if not is_any_positive(transmittance):
                        continue
                    du = load_lanes(_PIXEL_CENTRES, 0) + (np.float32(4 * column) - table[k, 0])
                    alpha, remaining = _compute_alpha(table, k, du, dv, transmittance)
                    store_lanes(state, offset, remaining)
                    for channel in range(channels):
                        offset += LANE_COUNT
                        _add_lanes(state, offset, alpha * transmittance * table[k, _FIRST_CHANNEL + channel])
        _copy_tile(state, image, left, top, True)
    return image


@parallel_kernel
def compute_pair_gradients(
    table: Float32, boxes: Array, tile_offsets: Array, entries: Array, image: Float32, image_gradient: Float32
) -> Float32:
    """For each pair, the gradient of its row of `table`, then the sums over its pixels of |gradient| of u and of v.

    It runs front to back: the light behind a Gaussian is the pixel minus the contributions so far. A block's state is
    the transmittance, `image_gradient`, and the dot product of that light with `image_gradient`.
    """
    channels, stride = len(image), (2 + len(image)) * LANE_COUNT
    gradients = np.empty((len(entries), table.shape[1] + 2), np.float32)
    for iteration in prange(len(tile_offsets) - 1):
        tile, left, top = _select_tile(iteration, len(tile_offsets) - 1, image.shape[2])
        state = np.zeros((_BLOCK_COUNT, 2 + channels, LANE_COUNT), np.float32)
        pixels, channel_sums = np.zeros_like(state), np.zeros((channels, LANE_COUNT), np.float32)
        _copy_tile(state, image_gradient, left, top, False)
        _copy_tile(pixels, image, left, top, False)
        for offset in range(0, _BLOCK_COUNT * stride, stride):
            store_lanes(state, offset, fill_lanes(1))
            for slot in range(offset + LANE_COUNT, offset + stride - LANE_COUNT, LANE_COUNT):
                _add_lanes(state, offset + stride - LANE_COUNT, load_lanes(state, slot) * load_lanes(pixels, slot))
        for entry in range(tile_offsets[tile], tile_offsets[tile + 1]):
            k, pair = entries[entry, 0], entries[entry, 1]
            d_u = d_v = d_uu = d_uv = d_vv = d_opacity = abs_u = abs_v = fill_lanes(0)
            for row in range(max(boxes[k, 2], top), min(boxes[k, 3] + 1, top + _ROWS)):
                dv = load_lanes(_PIXEL_CENTRES, LANE_COUNT) + (np.float32(4 * row) - table[k, 1])
                for column in range(max(boxes[k, 0], left), min(boxes[k, 1] + 1, left + _COLUMNS)):
                    offset = ((row - top) * _COLUMNS + column - left) * stride
                    transmittance = load_lanes(state, offset)
                    if not is_any_positive(transmittance):
                        continue
                    du = load_lanes(_PIXEL_CENTRES, 0) + (np.float32(4 * column) - table[k, 0])
                    alpha, remaining = _compute_alpha(table, k, du, dv, transmittance)
                    store_lanes(state, offset, remaining)
                    weight, d_weight = alpha * transmittance, fill_lanes(0)
                    for channel in range(channels):
                        d_pixel = load_lanes(state, offset + (1 + channel) * LANE_COUNT)
                        d_weight += d_pixel * table[k, _FIRST_CHANNEL + channel]
                        _add_lanes(channel_sums, channel * LANE_COUNT, d_pixel * weight)
                    behind = load_lanes(state, offset + stride - LANE_COUNT) - weight * d_weight
                    store_lanes(state, offset + stride - LANE_COUNT, behind)
                    d_log_alpha = (weight * d_weight - behind * alpha / (1 - alpha)) * (fill_lanes(_MAX_ALPHA) > alpha)
                    by_u, by_v = d_log_alpha * du, d_log_alpha * dv
                    d_opacity = d_opacity + d_log_alpha
                    d_uu, d_uv, d_vv = d_uu + by_u * du, d_uv + by_u * dv, d_vv + by_v * dv
                    by_u, by_v = by_u * table[k, 2] + by_v * table[k, 3], by_u * table[k, 3] + by_v * table[k, 4]
                    d_u, d_v = d_u + by_u, d_v + by_v
                    abs_u, abs_v = abs_u + max(by_u, 0 - by_u), abs_v + max(by_v, 0 - by_v)
            gradients[pair, 0], gradients[pair, 1] = sum_lanes(d_u), sum_lanes(d_v)
            gradients[pair, 2], gradients[pair, 4] = -sum_lanes(d_uu) / 2, -sum_lanes(d_vv) / 2
            gradients[pair, 3], gradients[pair, 5] = -sum_lanes(d_uv), sum_lanes(d_opacity) / table[k, 5]
            for channel in range(channels):
                gradients[pair, _FIRST_CHANNEL + channel] = sum_lanes(load_lanes(channel_sums, channel * LANE_COUNT))
                store_lanes(channel_sums, channel * LANE_COUNT, fill_lanes(0))
            gradients[pair, -2], gradients[pair, -1] = sum_lanes(abs_u), sum_lanes(abs_v)
    return gradients


@parallel_kernel
def sum_pairs(pair_gradients: Float32, pair_offsets: Array) -> Float32:
    """Each Gaussian's sum, transposed: [6 + channels + 2, gaussians]."""
    sums = np.empty((pair_gradients.shape[1], len(pair_offsets) - 1), np.float32)
    for k in prange(len(pair_offsets) - 1):
        for slot in range(len(sums)):
            value = np.float32(0)
            for pair in range(pair_offsets[k], pair_offsets[k + 1]):
                value += pair_gradients[pair, slot]
            sums[slot, k] = value
    return sums
