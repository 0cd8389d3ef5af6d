"""Settings for the model and its forward pass."""

from typing import ClassVar, Literal

from pydantic import Field, PositiveInt

from stepsift.settings.section import Section


class ModelSettings(Section):
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """Hub name or directory of the model that scores, or of a LoRA adapter."""
    revision: str | None = None
    """Commit of a Hub model. `init` pins it, since new weights require rescoring every trace."""
    max_tokens: PositiveInt | None = None
    """Reject conversations longer than this. Null means the model's context length."""


class ScoreSettings(Section):
    EXECUTION_FIELDS: ClassVar[frozenset[str]] = frozenset({"engine", "attention"})

    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of the forward pass. auto is bfloat16 where the hardware supports it natively."""
    engine: Literal["local", "ray", "none"] = "local"
    """local uses this machine's cores or GPUs; ray uses Ray Data actors; none skips the forward pass."""
    attention: Literal["auto", "flash", "streamed", "adaptive", "blocked", "sdpa", "padded", "reference"] = (
        "auto"
    )
    """Attention backend. auto takes the fastest that passes its self-check; any other value forces one."""
    local_lp: bool = False
    """Also compute local_lp, which costs several more passes."""
    local_lp_window: PositiveInt = 4
    """Number of preceding segments that local_lp conditions on."""

    @property
    def window(self) -> int | None:
        """The window of `local_lp`, or None if it is not computed."""
        return self.local_lp_window if self.local_lp else None

    @property
    def runs_model(self) -> bool:
        return self.engine != "none"


class RaySettings(Section):
    address: str | None = Field(default=None, pattern=r"^[^/]+:\d+$")
    """HOST:PORT of a cluster that this machine is a node of. Null starts Ray on this machine, on loopback."""
    workers: PositiveInt | None = None
    """Number of model replicas. Null means one per GPU, or one per cpus_per_worker cores."""
    cpus_per_worker: PositiveInt = 1
    """Number of cores that each replica reserves."""
