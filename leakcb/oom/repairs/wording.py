"""Every sentence of advice on an out-of-memory error, and `Repair`, which is one piece of that advice as data."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from leakcb.model.advice import Advice
from leakcb.model.sizes import format_bytes

_CHECKPOINT = "torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)"
_NO_MATRIX = ", which never makes the attention matrix; saves about {saves}"
_OWN_LIBRARY = "which library in this process allocates on the device (JAX, TensorFlow, CuPy, FAISS), and limit it"


@enum.unique
class Fix(enum.Enum):
    """Which repair. Braces in its sentence stand for the fields of a `Repair`."""

    # Growth, and results that a pass gathers.
    OF_FINDING = "{advice.remedy}"
    LOOK_AT_LARGEST = "No holder was traced in time; see whether the largest one gains something at every step"
    DETACH = "Store .item() or .detach() of each value in {name}, so that its graph is freed"
    CLEAR = "Clear {name} or bound it, as deque(maxlen=...) does; or keep less of each entry"
    STORE_ON_HOST = "Move each result to the host with .cpu() before it goes into {name}"
    REDUCE_RESULTS = "Reduce each batch to what you need (argmax, a running metric), or write it to disk as it comes"
    METRIC_COUNTS = "Give {name} thresholds=200, so that it keeps counts and not every score"
    METRIC_ON_HOST = "Give {name} compute_on_cpu=True, to gather on the host"
    WRITE_PREDICTIONS = "Pass return_predictions=False to predict(), and write each batch with a BasePredictionWriter"
    PREPROCESS_LOGITS = "Give the Trainer preprocess_logits_for_metrics, to keep only what the metric needs (argmax)"
    GATHER_ON_HOST = "Set eval_accumulation_steps to 1, to gather on the host instead"
    METRIC_BY_BATCH = "Set batch_eval_metrics=True, to compute the metric batch by batch"

    # Memory that is in no tensor.
    ENLARGE_SHARED_MEMORY = (
        "Enlarge /dev/shm (docker run --shm-size=8g), or lower num_workers, prefetch_factor or the batch size"
    )
    END_HOST_PROCESSES = "End the other processes that hold the memory (top lists them), or ask for more of it"
    END_DEVICE_PROCESS = "Find the other process with {name} and end it, or pick a free device with {setting}"
    LIMIT_LIBRARY = "See " + _OWN_LIBRARY
    LIMIT_LIBRARY_IF_ALONE = "If {name} shows no other: see " + _OWN_LIBRARY
    TRIM_HEAP = "Add empty_cache to on_pressure, or set MALLOC_MMAP_THRESHOLD_=65536"
    # Every release of torch reads this name, and some ignore PYTORCH_ALLOC_CONF.
    EXPANDABLE_SEGMENTS = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or keep tensor shapes steady"
    STEADY_SHAPES = "Keep tensor shapes steady, by padding or bucketing the inputs"

    # Variables that the step does not use.
    KEEP_ON_HOST = "Keep {name} on the host, with .cpu(), until it is needed; frees {saves}"
    KEEP_ON_DISK = "Keep {name} on disk until it is needed; frees {saves}"
    DELETE_OR_KEEP_ON_HOST = "del {name} once it has served, or keep it on the host, with .cpu(); frees {saves}"
    DELETE_OR_KEEP_ON_DISK = "del {name} once it has served, or keep it on disk; frees {saves}"
    DELETE_EACH_ROUND = (
        "del {name} at the end of each round of the loop{in_function}, as the old value outlives it; frees {saves}"
    )
    DELETE_BEFORE_LINE = "del {name}{in_function} before line {line}; frees {saves}"
    LOAD_TO_HOST = 'Load it with map_location="cpu"'

    # Graphs that no backward needs.
    NO_GRAD = "Run it inside `with torch.no_grad():` or torch.inference_mode(); frees {saves}"
    NO_GRAD_BESIDE_EVAL = NO_GRAD + ". eval() alone does not turn autograd off"
    NO_GRAD_AGAIN = (
        "The Trainer turned autograd off, and your code turned it on again; use torch.no_grad(); frees {saves}"
    )
    NO_GRAD_FOR_VARIABLE = "Compute {name} inside `with torch.no_grad():`; frees {saves}"
    FREEZE_MODULE = "Run {name} inside `with torch.no_grad():`, or call {name}.requires_grad_(False); frees {saves}"

    # The model's state.
    OPTIMIZER_WITHOUT_SCRATCH = "Pass {setting} for the optimizer; saves {saves} in its step"
    LIGHTER_OPTIMIZER = "Use a lighter optimizer, {setting}; saves about {saves}"
    TRAIN_FEWER_WEIGHTS = "Train fewer weights (freeze layers, or LoRA; freezing half saves {saves})"
    HALF_PRECISION_WEIGHTS = "Keep the weights in bfloat16; saves {saves} or more"
    QUANTIZE = "Quantize the model to 8 or 4 bits"
    SHARD = "Shard the model over several devices with {setting}"
    MORE_DEVICES = "Use more devices"
    SPREAD = 'Spread it with device_map="auto"'

    # The batch.
    CAP_ROWS = "Put a cap of {cap} on the rows of a batch, and split a larger one into parts"
    CAP_SIDES = "Resize or crop the samples to a cap of {cap}"
    CAP_LENGTH = "Truncate the samples to a cap of {cap}, which has fitted (for text, truncation with max_length)"
    CAP_SIZE = "Put a cap on the size of a batch: truncate or crop large samples, or split the batch into parts"
    BUCKET = "Or bucket the samples by size, with fewer of the large ones in a batch"
    SMALLER_BATCH = "Use a smaller batch, about {batch:,} instead of {old_batch:,}{named_option}"
    SMALLER_BATCH_BY_HAND = (
        SMALLER_BATCH + ", and accumulate the gradients of {parts} (leakcb.chunked_backward does both)"
    )
    SMALLER_BATCH_BY_TRAINER = SMALLER_BATCH + ", with {setting}={parts}"
    BATCH_OF_ONE = (
        "Use a smaller batch, of 1; if that is not enough, compute it in tiles or chunks (leakcb.chunked_apply)"
    )

    # One large tensor.
    FUSED_ATTENTION = "Use torch.nn.functional.scaled_dot_product_attention" + _NO_MATRIX
    FUSED_ATTENTION_ON_LOAD = (
        'Load the model with attn_implementation="sdpa" (scaled_dot_product_attention)' + _NO_MATRIX
    )
    NO_ATTENTION_WEIGHTS = "Pass need_weights=False, so that torch uses scaled_dot_product_attention" + _NO_MATRIX
    FLASH_KERNEL = (
        "torch fell back to its plain attention kernel; use bfloat16 and no dense mask, to get the flash kernel"
        + _NO_MATRIX
    )
    CHUNK_LOSS = "Compute the head and the loss in {chunks} with leakcb.chunked_backward, which saves most of it"
    FUSED_LOSS = "Use a fused loss ({setting})"
    SMALLER_CHUNKS = "Lower chunk_size"
    CHUNK_ROWS = "Compute it in {chunks} of rows, reducing each before the next ({name})"
    CHUNK_BROADCAST_ROWS = CHUNK_ROWS + ". torch.cdist or a matrix product needs no third dimension"
    CHUNK_SAMPLE = "Compute it in {chunks} along its longest dimension (leakcb.chunked_apply), or use a smaller input"
    CHUNK_BATCH = "Run the batch in {chunks}, as {name} does"
    CHUNK_TENSOR = "Make and use it in {chunks} (leakcb.chunked_apply), so that it is never whole"
    MAP_FROM_FILE = "Keep {name} in a memory-mapped file, and read one batch at a time"
    MOVE_BY_BATCH = "Keep {name} on the host, and move one batch or chunk at a time to the device"

    # Activations, and a forward pass without autograd.
    BACKWARD_FOR_EACH = "Call backward() on each part as soon as it is computed, as leakcb.chunked_backward does"
    CHECKPOINT_BY_SETTING = "Use activation checkpointing on {name}, with {setting}; saves up to {saves}"
    CHECKPOINT_LAYERS = "Use activation checkpointing on {name}, with " + _CHECKPOINT + "; saves up to {saves}"
    CHECKPOINT_PARTS = "Use activation checkpointing on each part of the model ({name}), with " + _CHECKPOINT
    MIXED_PRECISION = "Use mixed precision, {setting}; saves up to {saves}"
    SAVE_ON_HOST = "Use shorter or smaller inputs, or keep the saved tensors on the host with save_on_cpu()"
    FEWER_TOKENS = 'Lower max_new_tokens, or pass cache_implementation="offloaded" to generate()'
    NO_CACHE = "Pass use_cache=False, unless a later call goes on from this one"
    SMALLER_INPUT = "Use a smaller input, or compute it in parts (leakcb.chunked_apply)"


@dataclass(frozen=True)
class Repair:
    """`str()` gives the sentence. A field that the repair has no use for keeps its default."""

    fix: Fix
    name: str = ""
    """The variable, module or tool, as the user would type it."""
    saves: float = 0
    """In bytes."""
    setting: str = ""
    """What to set, in the terms of the user's framework."""
    parts: int = 0
    """The number of chunks, or of batches to accumulate; 0 if it is unknown."""
    batch: int = 0
    old_batch: int = 0
    batch_option: str = ""
    cap: tuple[int, ...] = ()
    """The largest size that has fitted, for each dimension that has grown."""
    function: str = ""
    line: int = 0
    advice: Advice | None = None
    alternative: Repair | None = None

    def __str__(self) -> str:
        phrases = {
            "saves": format_bytes(self.saves),
            "chunks": f"{max(2, self.parts)} or more chunks" if self.parts else "chunks",
            "cap": " x ".join(f"{side:,}" for side in self.cap),
            "in_function": self.function and f" in {self.function}()",
            "named_option": self.batch_option and f" ({self.batch_option})",
        }
        text: str = self.fix.value.format_map(vars(self) | phrases).removesuffix(".")
        if self.alternative is None:
            return text + "."
        other = str(self.alternative)
        return f"{text}, or {other[0].lower()}{other[1:]}"
