"""Settings for the warm-up and for fine-tuning on a subset."""

from typing import ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from stepsift.settings.section import Section


class TrainingConfig(Section):
    """How a model is fine-tuned."""

    EXECUTION_FIELDS: ClassVar[frozenset[str]] = frozenset(
        {"pack_tokens", "processes", "parallel", "checkpoint_minutes"}
    )

    epochs: PositiveFloat = 1
    """Passes over the traces."""
    max_steps: PositiveInt | None = None
    """Train for exactly this many optimizer steps, repeating the traces as needed. Overrides epochs."""
    batch_size: PositiveInt = 8
    """Traces in one optimizer step, over all processes."""
    learning_rate: PositiveFloat | None = None
    """Peak learning rate of AdamW. Null derives it from the parameter count."""
    weight_decay: NonNegativeFloat = 0
    """AdamW's weight decay. Biases and normalization weights are exempt."""
    lora_rank: NonNegativeInt = 0
    """Rank of the LoRA adapters. 0 trains all parameters."""
    train_vision: bool = False
    """Also train the vision encoder and its projector."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of the matrix products. auto is bfloat16 where the hardware supports it natively."""
    pack_tokens: PositiveInt | None = None
    """Tokens in one forward pass; it does not change the gradient. Null derives it from the device's memory."""
    processes: PositiveInt = 1
    """Data-parallel processes, one per GPU."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """With several processes, ddp replicates the model on each GPU and fsdp shards it over them."""
    checkpoint_minutes: PositiveFloat = 10
    """Interval between the checkpoints from which an interrupted training resumes."""


class WarmupSettings(TrainingConfig):
    ratio: float = Field(default=0.05, ge=0, le=1)
    """Fraction of the pool that the scorer is fine-tuned on first. 0 skips the warm-up."""
    draw: int = 0
    """Change this number to draw a new sample from the current pool, and so retrain the scorer."""


class SftSettings(TrainingConfig):
    epochs: PositiveFloat = 2
    """Passes over the traces."""
    model: str | None = None
    """Hub name or directory of the model to train. Null means model.name."""
    revision: str | None = None
    """Commit of sft.model."""
