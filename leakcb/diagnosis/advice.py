"""The Why and Fix lines, by what was found."""

from __future__ import annotations

import ast
import warnings

from leakcb.usage.source import identifier

_NO_TRIM = "empty_cache cannot help."

# `{name}` is the holder's short name, and `{value}` what the line stores.
_ADVICE = {
    "chain": (
        "Each step's result is computed from the last one's, so the autograd graphs of all steps stay alive.",
        "Detach what goes into {name} (.item() or .detach()), or {name} itself between steps.",
    ),
    "chain_sum": (
        "Adding a tensor that has a grad_fn links its graph to the total, step after step.",
        "Add {value}.detach() instead, or .item() for a single number.",
    ),
    "graph_list": (
        "A tensor with a grad_fn keeps alive the graph that made it.",
        "Store {value}.detach() instead, or .item() for a single number.",
    ),
    "no_grad": (
        "Autograd is on and no backward runs, so each result keeps its graph and activations.",
        "Run the loop inside `with torch.no_grad():`; as a bare statement it does nothing.",
    ),
    "create_graph": (
        "backward(create_graph=True) puts a graph in .grad that points back at its own tensor; gc cannot free that.",
        "Use torch.autograd.grad(..., create_graph=True), or set .grad to None after use.",
    ),
    "views": ("A slice keeps the whole storage that it was cut from.", "Keep a copy: {value}.clone()."),
    "array_views": ("A slice keeps the whole array that it was cut from.", "Keep a copy: {value}.copy()."),
    "tensors": (
        "{name} gains tensors and nothing removes them.",
        "Clear it once it has been used, cap it with deque(maxlen=...), or keep a running summary.",
    ),
    "joined": (
        "{name} is rebuilt a little longer each time and never cut back.",
        "Keep only the latest part, or a running summary.",
    ),
    "objects": (
        "{name} gains objects and nothing removes them.",
        "Cap it with deque(maxlen=...), or write the entries to a file and clear it.",
    ),
    "uncleared": (
        "{name} outlived the epoch's end: the code that should clear it does not run, or removes too little.",
        "Call {name}.clear() at the end of every epoch.",
    ),
    "each_pass": (
        "{name} gains entries in every validation pass and is never cleared.",
        "Call {name}.clear() after each pass; in Lightning, in on_validation_epoch_end.",
    ),
    "metric": (
        "The metric keeps every update's inputs until it is reset.",
        "Call {name}.reset() after compute(), or log the metric object so that Lightning resets it.",
    ),
    "errors": (
        "A stored exception keeps its traceback, and with it every variable of the failed call.",
        "Store repr(error) or traceback.format_exc(), not the exception.",
    ),
    "reraised": (
        "Each time the same exception object is raised, its traceback grows and keeps that call's variables.",
        "Raise a new exception each time.",
    ),
    "decorator": (
        "The cache keeps every argument (self too) and every result, and the keys do not repeat.",
        "Give it a maxsize; on a method, use functools.cached_property.",
    ),
    "memo": (
        "{name} keeps an entry for each key, and new keys keep coming.",
        "Bound it, as functools.lru_cache(maxsize=...) does, or use keys that repeat.",
    ),
    "queue": (
        "The queue is filled faster than it is emptied, and has no limit.",
        "Give it a maxsize, or wait for earlier work before submitting more.",
    ),
    "figures": ("pyplot keeps every figure until it is closed.", "Call plt.close(figure) after saving it."),
    "registry": (
        "The library keeps everything that this line registers.",
        "Register it once, outside the loop, or remove it after use.",
    ),
    "cycle_iterator": (
        "This iterator saves every item that it has yielded.",
        "Iterate afresh instead: `while True: yield from loader`.",
    ),
    "hooks": (
        "A new hook is registered again and again; each one stays, runs, and keeps what it refers to.",
        "Register it once, or call .remove() on its handle.",
    ),
    "shared_tensors": (
        "A tensor from a DataLoader worker lives in shared memory and keeps a file descriptor open.",
        "Store {value}.clone() or {value}.tolist() instead.",
    ),
    "files": ("Files or sockets are opened and not closed.", "Open them in a `with` block, or close them."),
    "threads": (
        "Threads are started and never end.",
        "Reuse one thread or pool, or shut each down when its work is done.",
    ),
    "cycle": (
        "These objects refer to each other, so only the garbage collector can free them, and it has not.",
        "Break the cycle at {name} with a weakref, or by setting it to None. empty_cache frees them for a while.",
    ),
    "ctx": (
        "An output stored on ctx refers back to ctx through its grad_fn.",
        "Pass it to ctx.save_for_backward() instead.",
    ),
    "hook_cycle": (
        "A tensor's hook refers to the tensor itself; gc cannot free that.",
        "Do not use the tensor inside its hook, or remove the hook after backward.",
    ),
    "native": (
        "Native code allocates memory and does not free it; no Python object holds it.",
        f"Free or close what this call returns; memray's --native mode can show the C caller. {_NO_TRIM}",
    ),
    "shape_cache": (
        "The back end keeps a compiled kernel for each input shape, and the shapes keep changing.",
        f"Pad or bucket inputs to a few shapes, or lower ONEDNN_PRIMITIVE_CACHE_CAPACITY. {_NO_TRIM}",
    ),
    "plan_cache": (
        "cuDNN keeps a plan on the host for each shape that a convolution gets, and the shapes keep changing.",
        f"Pad or bucket inputs to a few shapes, or set TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT=1000. {_NO_TRIM}",
    ),
    "graph_cache": (
        "MPS's graph cache is being fed new shapes, and keeps a compiled graph for each. Boolean masks, as in"
        " x[mask], are the usual source.",
        "Keep shapes fixed: use torch.where or masked_fill in place of x[mask], and pad or bucket inputs to a few"
        " sizes.",
    ),
    "recompiles": (
        "torch.compile keeps compiling, and keeps every result.",
        f"Compile once, outside the loop; TORCH_LOGS=recompiles shows which guard fails. {_NO_TRIM}",
    ),
    "pinned_heap": (
        "Small results are kept between large freed blocks, so the heap cannot reuse the gaps.",
        "Write them into one tensor allocated in advance, or keep .tolist(). empty_cache gives back part, for a while.",
    ),
    "slack": (
        "The heap grows although the live bytes do not: freed blocks are not being reused.",
        "empty_cache can give much of it back. Steadier shapes, or MALLOC_MMAP_THRESHOLD_=65536, prevent it.",
    ),
    "copy_on_access": (
        "Reading a Python object writes its reference count, so each worker slowly copies all of {name}.",
        "Store {name} as one NumPy array or tensor, not as many Python objects.",
    ),
    "worker_cache": (
        "Each worker fills its own copy of {name}.",
        "Drop the cache, bound it, or put it in one shared tensor made before the workers start.",
    ),
    "workers": (
        "The workers' private memory grows, and nothing on the data set explains it.",
        "Run with num_workers=0, where leakcb can see inside.",
    ),
    "device": (
        "No Python object that leakcb can reach holds this memory.",
        f"Add snapshot to the policy and open its pickle in PyTorch's memory viewer. {_NO_TRIM}",
    ),
    "unknown": ("No holder was found.", "Print leakcb.census() at two steps and compare them."),
    "unread_heap": (
        "No holder was found. The heap's live bytes cannot be read with this allocator, so native code may hold it.",
        "Print leakcb.census() at two steps and compare them; memray's --native mode can show a C caller.",
    ),
    "shared_memory": (
        "/dev/shm is filling, and DataLoader workers pass their batches through it.",
        "Clone any batch that you keep, or enlarge /dev/shm (docker run --shm-size=8g).",
    ),
    "bounded": (
        "{name} has a limit, but memory will run out before it is reached.",
        "Lower the limit, or keep smaller items.",
    ),
    "results": (
        "The results are gathered in memory, and may not all fit.",
        "Write them out as they come, or keep less of each.",
    ),
    "until_cleared": (
        "{name} fills until it is cleared, and that has not happened yet.",
        "Clear it more often, or keep less of each item. If this is meant, add it to `ignore`.",
    ),
    "between_runs": (
        "{name} is larger at the start of each run than of the one before.",
        "Keep a path or a metric, not the object. If this is meant, add it to `ignore`.",
    ),
}


def advise(topic: str, name: str = "it", source: str = "") -> tuple[str, str]:
    value = _stored(source)
    if topic == "chain" and value and "+=" in source:
        topic = "chain_sum"
    why, fix = (text.format(name=name, value=value or "each value's ") for text in _ADVICE[topic])
    return why, fix


def _stored(source: str) -> str:
    """The expression that the line stores, if a method can be called on it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (statement,) = ast.parse(source).body
    except (SyntaxError, ValueError):
        return ""
    value = getattr(statement, "value", None)
    if isinstance(statement, ast.Expr):
        adds = isinstance(value, ast.Call) and identifier(value.func) in ("append", "appendleft", "add", "put")
        value = value.args[0] if isinstance(value, ast.Call) and adds and value.args else None
    if not isinstance(value, (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.BinOp, ast.UnaryOp)):
        return ""
    text = ast.get_source_segment(source, value) or ""
    if len(text) > 60 or identifier(getattr(value, "func", None)) in ("dict", "list", "tuple"):
        return ""
    return f"({text})" if isinstance(value, (ast.BinOp, ast.UnaryOp)) else text
