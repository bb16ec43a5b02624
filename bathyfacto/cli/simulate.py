"""`bathyfacto simulate`."""

from pathlib import Path

from bathyfacto.cli.display import print_rows, show_progress_bars


def simulate(
    output: Path,
    scenes: int = 100,
    frames: int = 12,
    size: tuple[int, int] = (224, 168),
    water: tuple[str, ...] = ("air",),
    labels: bool = True,
    seed: int = 0,
    movers: float = 0.0,
) -> None:
    """Write a set of randomized simulated scenes, to train or to evaluate a feed-forward network.

    Args:
        output: A new directory.
        scenes: The number of scenes. Each has its own seabed, lens and path.
        frames: Frames per scene.
        size: The frames' width and height, in pixels.
        water: air, or any of the Jerlov types IB, II, III, 1C, 3C and 5C. The scenes cycle through them.
        labels: Store the depth maps, poses, lenses and clear images. Without them the set is unlabelled footage.
        seed: Sets with different seeds share no scene. One seed gives the same scenes in any water.
        movers: The fraction of the scenes in which a fish swims through the view.
    """
    from bathyfacto.workflow.simulate import simulate_scenes

    with show_progress_bars() as progress:
        simulate_scenes(output, scenes, frames, size, water, labels, seed, movers, progress)
    megabytes = sum(path.stat().st_size for path in output.iterdir()) / 1e6
    print_rows({"simulated": f"{output}: {scenes} scenes of {frames} frames, {megabytes:,.0f} MB"})
