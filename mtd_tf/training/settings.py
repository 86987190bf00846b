"""The `training` section of a config."""

from typing import Literal

from pydantic import Field

from mtd_tf.core.section import Section


class TrainingSettings(Section):
    """How each member is trained."""

    method: Literal["plain", "pgd", "trades", "n-fgsm", "interval"] = "pgd"
    """`pgd`, `trades` and `n-fgsm` train against attacks, `interval` for proofs, and `plain` on clean data."""
    effort: float = Field(default=1.0, gt=0, le=1000)
    """The one dial: 2 trains twice as long, 0.5 half as long."""
    epochs: int | None = Field(default=None, ge=1, le=100_000)
    """Passes over the training data at effort 1. Unset: chosen from the data's size."""
    batch_size: int = Field(default=64, ge=1, le=65_536)
    """Training inputs in each update."""
    optimizer: Literal["adamw", "muon", "sgd"] = "adamw"
    """`adamw` and `muon` warm up and then decay along a cosine; `sgd` keeps its rate."""
    momentum: float = Field(default=0.0, ge=0, lt=1)
    """For `sgd`."""
    learning_rate: float = Field(default=0.003, gt=0)
    """The size of the optimizer's steps, at its peak."""
    weight_decay: float = Field(default=0.02, ge=0)
    """For `adamw` and `muon`."""
    attack_steps: int = Field(default=3, ge=1, le=1000)
    """Steps of the attack that makes each training batch, and the views and stickers that it tries."""
    noise: float = Field(default=2.0, ge=0, le=4)
    """For `n-fgsm`: its step starts from noise of up to this multiple of the budget."""
    ramp: float = Field(default=0.2, ge=0, le=0.5)
    """The share of training over which the budget grows from zero."""
    overshoot: float = Field(default=1.0, gt=0, le=10)
    """Train against this multiple of the threat's budget."""
    clean_weight: float = Field(default=0.0, ge=0, lt=1)
    """The share of the loss that is taken on clean inputs. Not for `trades`."""
    give_up: float = Field(default=0.0, ge=0, le=4)
    """How little a badly lost attacked input counts: the q of generalised cross-entropy. Not for `trades`."""
    beta: float = Field(default=3.0, gt=0)
    """For `trades`: the weight of robustness against clean accuracy."""
    averaging: float = Field(default=0.0, ge=0, le=1)
    """The share of training that a running average of the weights remembers. It is kept if it validates better."""
    skip_learnt: float = Field(default=0.0, ge=0, le=0.95)
    """The chance that a pass skips a row whose last loss was near zero. The updates go to other rows."""
    balance: float = Field(default=0.0, ge=0, le=1)
    """At 0 rows are drawn as they come; at 1 every class is drawn equally often."""
