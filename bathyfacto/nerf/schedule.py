"""Learning rates that warm up, hold and decay over the run's step count."""

from dataclasses import dataclass, field

from nerfstudio.engine.optimizers import AdamOptimizerConfig
from nerfstudio.engine.schedulers import Scheduler, SchedulerConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


@dataclass
class FusedAdamConfig(AdamOptimizerConfig):
    eps: float = 1e-15
    betas: tuple[float, float] = (0.9, 0.99)
    fused: bool = True


@dataclass
class TrapezoidConfig(SchedulerConfig):
    _target: type = field(default_factory=lambda: Trapezoid)
    rise: float = 0.0
    """The fraction of the run over which the rate warms up."""
    fall: float = 1.0
    """The fraction of the run over which it decays."""
    steps: int = 1
    """Set by the trainer."""
    unit: float = 1.0
    """Multiplies the rate. The trainer sets it for the shape, whose rate is in ground pixels."""


class Trapezoid(Scheduler):
    config: TrapezoidConfig

    def get_scheduler(self, optimizer: Optimizer, lr_init: float) -> LambdaLR:
        def compute_factor(step: int) -> float:
            fraction = min((step + 0.5) / self.config.steps, 1.0)
            warm_up = (fraction / self.config.rise) ** 2 if fraction < self.config.rise else 1.0
            return self.config.unit * min(warm_up, (1 - fraction) / self.config.fall + 0.01)

        return LambdaLR(optimizer, compute_factor)
