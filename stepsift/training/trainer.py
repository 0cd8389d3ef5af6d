"""transformers' Trainer on packed batches: the training loop of one rank."""

import gc
import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedType, PartialState
from torch.utils.data import DataLoader
from transformers import (
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    set_seed,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import WEIGHTS_NAME

from stepsift.errors import StepsiftError
from stepsift.modeling.allocator import configure_allocator
from stepsift.modeling.loading import get_default_device, load_model
from stepsift.modeling.tokenized_trace import ImageInputs, TokenizedTrace
from stepsift.tokenization.encoder import Encoder
from stepsift.training.checkpoints import CheckpointCallback
from stepsift.training.data import StepBatches, TrainingSet
from stepsift.training.job import SUMMARY_FILE, TrainingJob
from stepsift.training.loss import ResponseLoss
from stepsift.training.memory import Hardware, MemoryModel, MemoryPlan, check_memory, describe_memory_options
from stepsift.training.vision import ImageFeatureCache
from stepsift.training.weights import (
    choose_learning_rate,
    make_trainable,
    save_trained_model,
    translate_write_errors,
)
from stepsift.utils.console import track_progress
from stepsift.utils.storage import write_json

logger = logging.getLogger(__name__)

_MAX_CURVE_POINTS = 1000
# Adam's first steps move every weight by the full rate. At the peak rate, a short run ends worse than it began.
_MIN_LR_WARMUP_STEPS = 5


def run_training(job: TrainingJob) -> None:
    """Train from the last valid checkpoint. The main process saves the model and its learning curve."""
    try:
        trainer = build_trainer(job)
        checkpoints = CheckpointCallback(job)
        trainer.add_callback(checkpoints)
        with ExitStack() as stack:
            # Trainer begins with a full garbage collection, which would take 0.4 s to walk the imported modules.
            gc.freeze()
            stack.callback(gc.unfreeze)
            trainer.add_callback(_ProgressCallback(job, stack))
            trainer.train(checkpoints.prepare_resume())
    except torch.OutOfMemoryError as error:
        raise StepsiftError(
            f"Training of {job.name} ran out of GPU memory. {describe_memory_options(job.section)}"
        ) from error
    trained_weights = trainer.gather_trained_weights()
    if trainer.is_world_process_zero():
        trainer.optimizer.state.clear()
        weights = {name.removeprefix("model."): tensor for name, tensor in trained_weights.items()}
        save_trained_model(job, weights, trainer.args.device)
        entries = [entry for entry in trainer.state.log_history if "loss" in entry]
        curve = [{name: entry[name] for name in ("step", "loss", "learning_rate")} for entry in entries]
        write_json({"steps": trainer.state.global_step, "curve": curve}, job.output_directory / SUMMARY_FILE)


def build_trainer(job: TrainingJob) -> PackedTrainer:
    """Load the model, plan the memory and build the trainer of this process."""
    configure_allocator()
    config, device, hardware = job.config, get_default_device(), Hardware.detect(job.config)
    is_sharded = config.parallel == "fsdp" and config.processes > 1
    # Trained weights stay in float32, or most updates would be lost to rounding.
    weight_dtype = hardware.dtype if config.lora_rank else torch.float32
    model = load_model(job.base_directory, weight_dtype, torch.device("cpu") if is_sharded else device)
    data = TrainingSet(job.data_path)
    plan = MemoryModel(model, config, hardware).plan(data.lengths)
    check_memory(plan.peak_bytes, hardware.memory_bytes, job.section)
    logger.debug(f"Training {job.name} with {plan}.")
    loss = ResponseLoss(model, _build_image_inputs(model, job))
    learning_rate = choose_learning_rate(model, config)
    set_seed(job.seed % 2**32)
    make_trainable(model, config, job.control_token_ids)
    batches = StepBatches(data, config, job.seed)
    layers = (
        module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)
    )
    layer_classes = sorted({type(layer).__name__ for layer in layers})
    arguments = TrainingArguments(
        output_dir=str(job.checkpoint_directory),
        max_steps=len(batches),
        learning_rate=learning_rate,
        weight_decay=config.weight_decay,
        optim="adamw_torch_fused",
        adam_beta2=0.95,
        bf16=hardware.dtype == torch.bfloat16,
        use_cpu=device.type == "cpu",
        seed=job.seed % 2**32,
        fsdp=is_sharded or None,  # type: ignore[arg-type]
        fsdp_config={"transformer_layer_cls_to_wrap": layer_classes} if is_sharded else None,
        logging_steps=math.ceil(len(batches) / _MAX_CURVE_POINTS),
        logging_nan_inf_filter=False,
        log_level_replica="error",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    # Otherwise Trainer would spread one process over all visible GPUs with DataParallel.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    if is_sharded and device.type == "cpu":
        # PyTorch's FSDP runs on CPUs, but Accelerate would silently use DDP instead.
        PartialState().distributed_type = DistributedType.MULTI_GPU
    trainer = PackedTrainer(loss, arguments, batches, plan)
    assert trainer.is_fsdp_enabled == is_sharded
    return trainer


def _build_image_inputs(model: Any, job: TrainingJob) -> ImageInputs:
    get_encoder = cache(lambda: Encoder(job.base_directory, images=job.image_directory))

    def build_inputs(names: Any) -> dict[str, Any]:
        return get_encoder().image_inputs(names)

    is_frozen = not job.config.train_vision and hasattr(model.base_model, "get_image_features")
    return ImageFeatureCache(model, build_inputs) if is_frozen else build_inputs


class PackedTrainer(Trainer):
    """A step takes as many forward passes as its traces need, and all its tokens have equal weight."""

    optimizer: Any
    train_dataset: Any

    def __init__(
        self, loss: ResponseLoss, arguments: TrainingArguments, batches: StepBatches, plan: MemoryPlan
    ) -> None:
        super().__init__(loss, arguments, train_dataset=batches)
        self.remove_callback(PrinterCallback)
        self.plan = plan
        self._loss = loss
        self._trained_names = [name for name, parameter in loss.named_parameters() if parameter.requires_grad]

    def get_train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_dataset, collate_fn=lambda batches: {"traces": batches[0]})

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Warm up linearly, then decay on a cosine. The learning rate is never 0, since a run may have one step."""
        warmup_steps = max(math.ceil(0.05 * num_training_steps), _MIN_LR_WARMUP_STEPS)

        def compute_factor(step: int) -> float:
            if step < warmup_steps:
                return (step + 1) / warmup_steps
            return 0.5 + 0.5 * math.cos(
                math.pi * (step + 1 - warmup_steps) / (num_training_steps + 1 - warmup_steps)
            )

        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer or self.optimizer, compute_factor)
        return self.lr_scheduler

    def training_step(
        self, model: torch.nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> torch.Tensor:
        """Accumulate the gradient of this process's part of the batch, and return its part of the loss."""
        model.train()
        traces = inputs["traces"]
        # The gradients of the processes are averaged, hence the world size.
        loss_scale = self.args.world_size / sum(len(trace.targets) for trace in traces)
        passes_by_rank = [self._plan_passes(shard) for shard in _shard_traces(traces, self.args.world_size)]
        passes = [(pass_traces, loss_scale) for pass_traces in passes_by_rank[self.args.process_index]]
        # Every pass synchronizes all ranks under FSDP, and the last under DDP, so idle ranks add passes of weight 0.
        required_count = max(map(len, passes_by_rank)) if self.is_fsdp_enabled else 1
        passes += [([min(traces, key=lambda trace: len(trace.tokens))], 0.0)] * (required_count - len(passes))
        total_loss = torch.zeros((), device=self.args.device)
        for number, (pass_traces, pass_weight) in enumerate(passes, start=1):
            token_count = sum(len(trace.inputs) for trace in pass_traces)
            self._loss.set_activation_checkpointing(token_count > self.plan.max_uncheckpointed_tokens)
            sync_gradients = number == len(passes) or self.is_fsdp_enabled
            with nullcontext() if sync_gradients else self.accelerator.no_sync(model):
                loss = model(pass_traces, pass_weight)
                self.accelerator.backward(loss)
            total_loss += loss.detach()
        return total_loss

    def _plan_passes(self, traces: list[TokenizedTrace]) -> list[list[TokenizedTrace]]:
        return [
            [traces[index] for index in indices]
            for indices in self._loss.plan_passes(traces, self.plan.pack_tokens)
        ]

    def gather_trained_weights(self) -> dict[str, torch.Tensor]:
        """Return the unsharded trained parameters on the main process. All processes must call this."""
        weights = self.accelerator.get_state_dict(self.model)
        return {name: weights[name] for name in self._trained_names} if self.is_world_process_zero() else {}

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        with translate_write_errors(Path(str(self.args.output_dir))):
            super()._save_checkpoint(model, trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save only the trained parameters, for a checkpoint. FSDP saves its weights with the optimizer."""
        directory = Path(str(output_dir))
        directory.mkdir(parents=True, exist_ok=True)
        if self.args.should_save and not self.is_fsdp_enabled:
            torch.save(self.gather_trained_weights(), directory / WEIGHTS_NAME)


def _shard_traces(traces: list[TokenizedTrace], process_count: int) -> list[list[TokenizedTrace]]:
    """Partition the traces so that all processes get about equally many tokens."""
    shards: list[list[TokenizedTrace]] = [[] for _ in range(process_count)]
    token_counts = [0] * process_count
    for trace in sorted(traces, key=lambda trace: -len(trace.tokens)):
        rank = token_counts.index(min(token_counts))
        shards[rank].append(trace)
        token_counts[rank] += len(trace.tokens)
    return shards


class _ProgressCallback(TrainerCallback):
    """Reports progress, and stops a run that has diverged."""

    def __init__(self, job: TrainingJob, stack: ExitStack) -> None:
        self._job = job
        self._stack = stack
        self._advance: Callable[[float], None] = lambda _: None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if state.is_world_process_zero:
            progress = track_progress(f"Training {self._job.name}", state.max_steps - state.global_step)
            self._advance = self._stack.enter_context(progress)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._advance(1)
        if state.global_step == state.max_steps:
            control.should_log = True

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **values: Any
    ) -> None:
        if not all(math.isfinite(values["logs"].get(name, 0)) for name in ("loss", "grad_norm")):
            section = self._job.section
            raise StepsiftError(
                f"Training of {self._job.name} stopped at step {state.global_step}: its loss or gradient is not "
                f"finite. Lower {section}.learning_rate (now {args.learning_rate:g}) or set {section}.dtype "
                "to float32. If that is the first step, check the model's weights."
            )
