"""Every sentence of advice on a leak. The holders inside libraries have theirs in `catalogue/`."""

from leakcb.model.advice import Wording

_OWN_CODE = "In your own code, {when}: {loop}"
_IF_UNNEEDED = "If you can do without what it gathers, clear it in your own code, {when}: {loop}{name}.clear()"
_READ_BY_LIBRARY = "{reader} reads old items, and what it computes from them would change. " + _IF_UNNEEDED
_CHANGE_ITEMS = _OWN_CODE + "{name}[:] = [{item} for item in {name}]"

# What piles up in a holder.

TENSORS = Wording(
    "{name} gains tensors and nothing removes them.",
    "Clear it once it has been used, cap it with deque(maxlen=...), or keep a running summary.",
)
OBJECTS = Wording(
    "{name} gains objects and nothing removes them.",
    "Cap it with deque(maxlen=...), or write the entries to a file and clear it.",
)
JOINED = Wording(
    "{name} is rebuilt a little longer each time and never cut back.",
    "Keep only the latest part, or a running summary.",
)
GRAPHS = Wording(
    "{name} gains tensors with a grad_fn, and each keeps alive the graph that made it.",
    "Store {value}.detach() instead.",
    way_round=_CHANGE_ITEMS,
)
VIEWS = Wording(
    "{name} gains slices, and each keeps the whole storage that it was cut from.",
    "Keep a copy: {value}.clone().",
    way_round=_CHANGE_ITEMS,
)
ARRAY_VIEWS = Wording(
    "{name} gains slices, and each keeps the whole array that it was cut from.",
    "Keep a copy: {value}.copy().",
    way_round=_CHANGE_ITEMS,
)
HOOKS = Wording(
    "{name} gains a hook again and again; each one stays, runs, and keeps what it refers to.",
    "Register it once, or call .remove() on its handle.",
)
SHARED_TENSORS = Wording(
    "{name} gains tensors from DataLoader workers; each lives in shared memory and keeps a file descriptor open.",
    "Store {value}.clone() instead.",
)
FILES = Wording(
    "{name} gains open files or sockets, and they are not closed.",
    "Open them in a `with` block, or close them.",
)
FEW_DESCRIPTORS = Wording(
    "The run has died for lack of file descriptors, though they were not seen to pile up from step to step.",
    "Raise the limit with `ulimit -n`, or open fewer files at once. Each tensor in a DataLoader's waiting batches has "
    "one, unless you call torch.multiprocessing.set_sharing_strategy('file_system').",
)
THREADS = Wording(
    "{name} gains threads that never end.",
    "Reuse one thread or pool, or close and join each when its work is done.",
)
ERRORS = Wording(
    "{name} gains exceptions. Each keeps its traceback, and with it every variable of the failed call.",
    "Store repr(error) or traceback.format_exc(), not the exception.",
)
RERAISED = Wording(
    "Each time that {name} is raised again, its traceback grows and keeps that call's variables.",
    "Raise a new exception each time.",
)
METRIC = Wording(
    "{name} gathers the results of a pass.",
    "Reset it after each pass.",
)
CACHED_FUNCTION = Wording(
    "{name} is a cache whose keys do not repeat.",
    "Give it a limit.",
)
QUEUE = Wording(
    "{name} is filled faster than it is emptied.",
    "Give it a limit.",
)
REGISTRY = Wording(
    "The library keeps everything that this line registers.",
    "Register it once, outside the loop, or remove it after use.",
)

# What the code does with it.

NO_GRAD = Wording(
    "Autograd is on and no backward runs, so each result keeps its graph and activations.",
    "Run the loop inside `with torch.no_grad():`; as a bare statement it does nothing. "
    "If the loop needs gradients, detach what it keeps.",
)
BOUNDED = Wording(
    "{name} has a limit, but memory will run out before it is reached.",
    "Lower the limit, or keep smaller items.",
)
RESULTS = Wording(
    "The results are gathered in memory, and may not all fit.",
    "Write them out as they come, or keep less of each.",
)
PREDICTIONS = Wording(
    "The Trainer gathers every batch's outputs for compute_metrics.",
    "Keep less of each with preprocess_logits_for_metrics, or gather on the host with eval_accumulation_steps.",
)
UNTIL_CLEARED = Wording(
    "{name} fills until it is cleared, and that has not happened yet.",
    "Clear it more often, or keep less of each item.",
    "If this is meant, add it to `ignore`.",
)
UNCLEARED = Wording(
    "{name} outlived the epoch's end: the code that should clear it does not run, or removes too little.",
    "Call {name}.clear() at the end of every epoch.",
)
LIMIT_FAILS = Wording(
    "{name} keeps growing: the code that should limit or clear it does not run, or removes too little.",
    "Check that its limit is set, and that as much is removed as is added.",
)
UNREAD_LIMIT = Wording(
    "{name} keeps growing. The code tests it against a limit, whose value could not be read.",
    "Check that the limit is set and fits in memory.",
    "If it does, add the holder to `ignore`.",
)
UNREAD_CODE = Wording(
    "{name} keeps growing. Too much code deals with it to tell whether any of that limits it.",
    "Check that something limits or clears {name}.",
    "If it does, add the holder to `ignore`.",
)
UNKNOWN_BYTECODE = Wording(
    "{name} keeps growing. leakcb does not know this Python's bytecode, so it cannot tell whether the code limits it.",
    "Check that something limits or clears {name}. If it does, add the holder to `ignore`.",
)
EACH_PASS = Wording(
    "{name} gains entries in every validation pass and is never cleared.",
    "Call {name}.clear() after each pass; in Lightning, in on_validation_epoch_end.",
)
MEMO = Wording(
    "{name} keeps an entry for each key, and new keys keep coming.",
    "Bound it, as functools.lru_cache(maxsize=...) does, use keys that repeat, or pop each entry once it is done with.",
)
KEYED = Wording(
    "{name} gains entries under new keys, and nothing removes them.",
    "Delete each entry once it is done with, as with {name}.pop(key), or limit its size and evict the oldest.",
)
FILLED = Wording(
    "The records in {name} are changed in place, so each keeps what was put into it.",
    "Work on a copy of the record, as with dict(record) or copy.copy(record), or delete the field after use.",
)

# Fixes that are fitted to the holder's items and reads. They have no reason of their own.

CHANGE_IF_TENSOR = Wording(
    "",
    "Plain numbers may pass through this line too, so call .{method}() only on tensors",
    code="{statement}",
    way_round=_OWN_CODE + '{name}[:] = [x.{method}() if hasattr(x, "{method}") else x for x in {name}]',
)
CHANGE_RECORD = Wording("", "Call .{method}() on its {field}", code="{statement}", way_round=_CHANGE_ITEMS)
CHANGE_EACH = Wording("", "Call .{method}() on each tensor before it is stored or returned.", way_round=_CHANGE_ITEMS)
CHANGE_FIELD = Wording(
    "", "Call .{method}() on the tensors in each item's {field}, before the item is stored.", way_round=_CHANGE_ITEMS
)
SUM_OF_ANY_TYPE = Wording(
    "",
    "Plain numbers may pass through this line too, and cannot be detached. So run it without autograd",
    code="with torch.no_grad(): {statement}",
    way_round=_OWN_CODE + "{name} = {name}.detach()",
)
UNREAD = Wording(
    "",
    "leakcb finds no code that reads it, so remove the store, or clear it after this line",
    code="{store}.clear()",
    way_round=_IF_UNNEEDED,
)
UNREAD_CONTENTS = Wording(
    "",
    "leakcb finds no code that reads it, and with .{method}() it would still grow. "
    "Remove the store, or clear it after this line",
    code=UNREAD.code,
    way_round="With .{method}() it would still grow. " + _IF_UNNEEDED,
)
CLEAR_EACH = Wording("", "Clear each of them {statement}", code="{loop}{name}.clear()")
EMPTY_EACH = Wording("", "Empty each once you have used what it has gathered", code="{loop}{name}.{method}()")
UNREAD_JOINED = Wording(
    "",
    "leakcb finds no code that reads it, so remove the store, or keep only the latest part after this line",
    code="{store} = {store}[-1:]",
    way_round=_OWN_CODE + "{name} = {name}[-1:]",
)
KEEP_LATEST = Wording(
    "",
    "Reads reach only the last {number:,}, so limit it to that, like a deque with a maxlen. After this line",
    code="del {store}[:-{number}]",
    way_round=_OWN_CODE + "del {name}[:-{number}]",
)
KEEP_RECENT = Wording(
    "",
    "{reader} counts back from its end. With n the furthest that it goes, limit it to the last n after this line",
    code="del {store}[:-n]",
    way_round="With n the furthest that {reader} counts back from its end, {when}: {loop}del {name}[:-n]",
)
DEFAULT_ARGUMENT = Wording(
    "", "It is a default argument, which all calls share. Make the default None, and start a new one in each call."
)
KEEP_LATEST_IN_DEQUE = Wording("", "Reads reach only the last {number:,}, so make it with that limit: maxlen={number}.")
KEEP_LATEST_PART = Wording(
    "",
    "Reads reach only the last {number:,}, so trim it to that limit after this line",
    code="{store} = {store}[-{number}:]",
    way_round=_OWN_CODE + "{name} = {name}[-{number}:]",
)
KEEP_LATEST_ENTRIES = Wording(
    "",
    "Reads reach only the last {number:,}, so limit it to that, and evict the oldest before this line",
    code="if len({store}) > {number}: {store}.pop(next(iter({store})))",
    way_round=_OWN_CODE + "[{name}.pop(key) for key in list({name})[:-{number}]]",
)
EVICT = Wording(
    "",
    "Bound it, with a limit above the number of entries in use at once. Evict the oldest before this line",
    code=KEEP_LATEST_ENTRIES.code,
    way_round=KEEP_LATEST_ENTRIES.way_round,
)
DROP_CONSUMED = Wording(
    "",
    "{reader} reads it only from {cursor} on, so drop what is consumed and move that index with it. Before this line",
    code="{store}, {cursor} = {store}[{cursor}:], 0",
    way_round=_OWN_CODE + "drop the items of {name} before its {cursor}, and set that to 0.",
)
DROP_FIELD = Wording(
    "",
    "Old items are read, but not their {field}, which has the bytes. Remove only that, before this line",
    code="{statement}",
    way_round=_OWN_CODE + "remove the {field} of each item in {name} but the newest.",
)
MISSED_REMOVAL = Wording(
    "",
    "{reader} removes an entry, but some never get there, and others are still in use. "
    "Remove each wherever its work ends early, as in a `finally` block",
    code="{store}.pop({key}, None)",
    way_round="Old entries are never removed. Evict them, with a limit above the number in use at once. "
    + KEEP_LATEST_ENTRIES.way_round,
)
UNCALLED_REMOVAL = Wording(
    "",
    "{reader} removes an entry, but some never get there, and others are still in use. Nothing calls {method}(), "
    "which would pop one: call it wherever an entry's work ends early, as in a `finally` block.",
    way_round=MISSED_REMOVAL.way_round,
)
POP_AFTER_USE = Wording(
    "",
    "{reader} picks an entry by its key, so a limit could evict one that it needs. Remove each once it can no longer "
    "be picked, as after its last use or when it is not the best",
    code="{store}.pop(key, None)",
    way_round=MISSED_REMOVAL.way_round,
)
RUNNING_SUM = Wording(
    "",
    "{reader} needs only its sum or mean, so keep a running total and a count in its place. "
    "If that figure should cover only new items, clear {store} there.",
    way_round=_READ_BY_LIBRARY,
)
COUNTER = Wording("", "{reader} needs only its length, so remove it and keep a counter.", way_round=_READ_BY_LIBRARY)
READ_WHOLE = Wording(
    "",
    "{reader} reads all of it, so a limit would change the result. If each item should count once, clear {store} "
    "there. Otherwise keep only what it needs, such as a running summary or the last item, or write the items to disk.",
    way_round=_READ_BY_LIBRARY,
)
INDEXED = Wording(
    "",
    "{reader} picks items by position. Give it a limit, and when you remove the oldest, lower each index by as many.",
    way_round=_READ_BY_LIBRARY,
)

# A holder in a library that the catalogue lacks.

LIBRARY_WITH_METHOD = Wording(
    "{name} grows inside {library}, which keeps what it is given.",
    "Call {owner}.{method}() once you have used what it has gathered, or replace {owner} with a new one.",
)
LIBRARY_OBJECT = Wording(
    "{name} grows inside {library}, which keeps what it is given.",
    "Replace {owner} with a new one now and then, give it less to keep, or look for a limit among its options.",
    way_round=_IF_UNNEEDED,
)
LIBRARY_GLOBAL = Wording(
    "{name} is a library's own, and keeps what each call adds to it for as long as the process runs.",
    "Make that call once, outside the loop, or undo it after use with the library's own function.",
    way_round=_IF_UNNEEDED,
)
LIBRARY_INSTANCES = Wording(
    "{name} keeps each {owner} that is added to it, and all that it refers to, also after you have dropped it.",
    "Whenever none of them is in use, as between two trials, let go of them",
    code="{name}.clear(); gc.collect()",
)
LIBRARY_CALL = Wording(
    "The library's {library}() gathers {name} until it returns.",
    "Call it on a part of the data at a time, or have each step return less.",
)

# Graphs that span the steps.

CHAIN = Wording(
    "{name} is computed from its value in the step before, so the autograd graphs of all steps stay alive.",
    "Cut the chain at the end of each step: {value}. Or, if no gradient should flow through it, update it under "
    "torch.no_grad().",
    way_round="In your own code, {when}: {value}.",
)
DEEP_CHAIN = Wording(
    "The graphs that {name} had in earlier steps stay alive. They are too deep to follow, so it is a guess from the "
    "code that {name} itself keeps them.",
    CHAIN.fix,
    way_round=CHAIN.way_round,
)
RETAINED_CHAIN = Wording(
    CHAIN.why,
    "Cut the chain at the end of each step: {value}. If retain_graph=True lets gradients reach earlier steps on "
    "purpose, cut it every few steps instead.",
)
WINDOW = Wording(
    "{name} links the autograd graphs of all steps since it was last cut. A later backward may need them.",
    "Run that backward more often, and detach or reset {name} right after it. If none needs it, detach it every step.",
)
SUM = Wording(
    "Adding a tensor that has a grad_fn links its graph to {name}, step after step.",
    "Add {value}.detach() instead.",
    way_round="In your own code, {when}: {name} = {name}.detach()",
)
OLD_GRAPHS = Wording(
    "The autograd graphs of earlier steps are still alive. What keeps them was not found.",
    "If no backward needs them, make them under torch.no_grad(). Otherwise detach each result that is stored.",
)

# DataLoader workers.

COPY_ON_ACCESS = Wording(
    "Reading a Python object writes its reference count, so each worker slowly copies all of {name}.",
    "Store {name} as one NumPy array or tensor, not as many Python objects.",
)
IN_WORKERS = Wording(
    "Each DataLoader worker fills its own copy, which the main process can neither read nor clear.",
    "Limit or clear {name} in the code that adds to it, or pass persistent_workers=False to free it after each pass.",
)
NATIVE_IN_WORKER = Wording(
    "A worker's heap gains bytes on this line, and they stay. No variable there was seen to hold them, so a guess is "
    "that native code does; to check, leave out this call and see whether the growth stops.",
    "",
)
UNHELD_IN_WORKER = Wording(
    "A worker's live bytes grow, and none of the variables that were read there holds them.",
    "Look for a cache or a registry in what the data set calls. Workers that are not persistent, with shorter passes, "
    "give the memory back after each.",
)
COPYING_WORKERS = Wording(
    "The workers allocate little, but come to have their own copies of the main process's pages, as when they read "
    "many of its Python objects.",
    "Store what the data set reads in NumPy arrays or tensors, not as many Python objects.",
)
SLACK_IN_WORKERS = Wording(
    "The workers take more memory, but one that was inspected did not have that much more in use. A guess is that "
    "their heaps are fragmenting.",
    "To check, set MALLOC_MMAP_THRESHOLD_=65536, which prevents that. Workers that are not persistent give it back.",
)
UNINSPECTED_WORKERS = Wording(
    "The workers allocate more and more, and none could be inspected: they are no DataLoader's, last for too few "
    "batches, have a timeout under 30 seconds, or too little memory is free.",
    "With a DataLoader, pass persistent_workers=True and timeout=0 for one run with memory to spare, and leakcb will "
    "name the holder.",
)
FULL_SHARED_MEMORY = Wording(
    "/dev/shm is filling, and DataLoader workers pass their batches through it.",
    "Clone any batch that you keep, or enlarge /dev/shm (docker run --shm-size=8g).",
)

# Allocators, compilers and native code.

FILLING = Wording(
    "{name} was made in advance and takes memory only as it is filled. Memory will run out before it is full.",
    "Make it smaller, give it a narrower dtype, or map it from a file.",
)
SLACK = Wording(
    "The heap grows although the live bytes do not: freed blocks are not being reused.",
    "empty_cache can give much of it back. Steadier shapes, or MALLOC_MMAP_THRESHOLD_=65536, prevent it.",
)
PINNED_GAPS = Wording(
    "Small results are kept between large freed blocks, so the heap cannot reuse the gaps.",
    "Write them into one tensor allocated in advance, or keep .tolist(). empty_cache gives back part, for a while.",
)
MPS_GRAPH_CACHE = Wording(
    "MPS's graph cache is being fed new shapes, and keeps a compiled graph for each. Boolean masks, as in x[mask], "
    "are the usual source.",
    "Keep shapes fixed: use torch.where or masked_fill in place of x[mask], and pad or bucket inputs to a few sizes.",
)
RECOMPILATION = Wording(
    "torch.compile keeps compiling, and keeps every result.",
    "Compile once, outside the loop; TORCH_LOGS=recompiles shows which guard fails. empty_cache cannot help.",
)
NATIVE = Wording(
    "Native code allocates memory and does not free it; a search of all objects shows that no Python object holds it.",
    "Free or close what this call makes, or make it once, outside the loop. If it stores data in a native object, such "
    "as a database in memory, move that to disk or replace it now and then.",
    way_round="Close what the library returns, if it can be closed, or make that call once, outside the loop. "
    "Otherwise try another release of the package, or make the call in a child process that is replaced now and then.",
)
LIKELY_NATIVE = Wording(
    "The heap gains bytes on this line, and they stay. That native code keeps them is a guess, as not every Python "
    "object could be searched; to check, see that leakcb.census() at two steps shows no such growth.",
    NATIVE.fix,
)
NATIVE_IN_TORCH = Wording(
    NATIVE.why,
    "Make this call once, outside the loop, if its result can be reused. Otherwise try another release of its package "
    "or, if it is torch's, another operator, dtype or layout (for CSR or CSC tensors, COO).",
    way_round="Try another release of the package or of torch. Or override the function that has this line, so that "
    "it reuses its result or uses another operator, dtype or layout (for CSR or CSC tensors, COO).",
)
NATIVE_AMONG_CALLS = Wording(
    NATIVE.why,
    "Which of this line's calls keeps the bytes was not measured; to see it, give each a line of its own. "
    + NATIVE_IN_TORCH.fix.replace("this call", "that call"),
    way_round=NATIVE_IN_TORCH.way_round,
)
TENSORS_IN_NATIVE = Wording(
    "Tensors pile up, and no variable was found to lead to them. A native object may keep them, or they may keep each "
    "other through references in C++, which the garbage collector cannot follow.",
    "Find the extension, scripted module or other native object that they are passed to, and reset it or replace it "
    "now and then. If they are given attributes or hooks, remove those after use.",
)
NATIVE_WITHOUT_LINE = Wording(
    NATIVE.why,
    "No line of the loop's thread was seen to keep it. Leave out the step's native calls and its threads' work, one "
    "at a time, until the growth stops; memray's --native mode can show the C caller.",
)
SHAPE_CACHE = Wording(
    "torch gains memory here for each shape that is new and none for a shape that repeats, as a cache of kernels does.",
    "Pad or bucket inputs to a few shapes, or limit the cache: ONEDNN_PRIMITIVE_CACHE_CAPACITY on the CPU, "
    "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT for convolutions on CUDA.",
)
MAYBE_SHAPE_CACHE = Wording(
    "The shapes keep changing, so a guess is that torch caches a kernel for each. No shape was seen to repeat, and "
    "it may be a plain leak; to check, give it one fixed shape and see whether the growth stops.",
    f"{SHAPE_CACHE.fix} If it grows with one shape too, use another operator or another release of torch.",
)

# Growth without a holder.

UNKNOWN = Wording(
    "No holder was found.",
    "Print leakcb.census() at two steps and compare them.",
)
UNREAD_HEAP = Wording(
    "No holder was found. The heap's live bytes cannot be read with this allocator, so native code may hold it.",
    "Print leakcb.census() at two steps and compare them; memray's --native mode can show a C caller.",
)
ON_DEVICE = Wording(
    "No Python object that leakcb can reach holds this memory.",
    "Add snapshot to the policy and open its pickle in PyTorch's memory viewer. empty_cache cannot help.",
)
NOT_SEARCHED = Wording(
    "No holder was found, but the search was cut short: there are too many objects to go through them all.",
    "Print leakcb.census() at two steps and compare them; if native code holds it, memray's --native mode shows where.",
)
OBJECTS_STAY = Wording(
    "The tensors, arrays or buffers that this line makes stay alive. The search for their holder was cut short.",
    "Print leakcb.why_alive(obj) for one of them, and limit or clear what it names.",
)
SCATTERED = Wording(
    "New objects keep appearing below {name}, too scattered for one container to be named.",
    "Look for code that stores something in {name} at every step; leakcb.why_alive(obj) gives one object's path.",
)

# Garbage.

MANUAL_COLLECTION = Wording(
    "These objects refer to each other, so they stay until the next gc.collect().",
    "Collect more often, or break the cycle at {name} with a weakref or by setting it to None.",
)
CYCLE = Wording(
    "These objects refer to each other, so only the garbage collector can free them, and it has not.",
    "Break the cycle at {name} with a weakref, or by setting it to None. empty_cache frees them for a while.",
)

# Rings through an autograd graph.

_UNLESS_NEEDED = "If no backward needs the results, make the call under `with torch.no_grad():`."
CTX_CYCLE = Wording(
    "What is stored on ctx leads to the function's output, which refers back to ctx through its grad_fn.",
    "Pass tensors to ctx.save_for_backward() instead. An object on ctx may keep only output.detach().",
)
HOOK_CYCLE = Wording(
    "The hook refers to {owner}, whose graph holds the hook. Neither is freed once it is dropped.",
    "Give the hook only a weakref to {owner}, or call .remove() on its handle once the result has been used.",
    way_round=_UNLESS_NEEDED + " Otherwise the library must give its hook only a weakref to {owner}.",
)
GRAD_CYCLE = Wording(
    "A tensor's .grad has a graph that leads back to the tensor. Neither is freed once it is dropped.",
    "Set .grad to None after use. Or keep the graph out of it: assign a value with .detach(), and use "
    "torch.autograd.grad(..., create_graph=True) in place of backward(create_graph=True).",
    way_round="Before you drop a model or an input, set .grad to None on it: model.zero_grad(set_to_none=True).",
)
ATTRIBUTE_CYCLE = Wording(
    "A tensor's attribute has a graph that leads back to the tensor. Neither is freed once it is dropped.",
    "Delete the attribute after use, or keep the two tensors side by side in a tuple.",
    way_round=_UNLESS_NEEDED,
)
VIEW_CYCLE = Wording(
    "A tensor's attribute leads to a view of that tensor, which keeps its base in C++, where the garbage collector "
    "cannot follow. Neither is freed once it is dropped.",
    "Store a .clone() of the view, or delete the attribute after use.",
    way_round="Try another release of the package. It must store a .clone() of the view, or delete the attribute.",
)
WRITE_CYCLE = Wording(
    "The graph saves a tensor or a view of it, and this line then writes into it, so the tensor's graph keeps the "
    "tensor. Neither is freed once it is dropped.",
    _UNLESS_NEEDED + " Otherwise read a .clone() of the tensor wherever it is used{value}.",
    way_round=_UNLESS_NEEDED + " Otherwise the library must read a .clone() of it wherever it is used{value}.",
)

_RUNS_BACKWARD = "That call runs backward itself, so it needs its graph. "
WITH_BACKWARD = {
    HOOK_CYCLE: Wording(
        "",
        HOOK_CYCLE.fix,
        way_round=_RUNS_BACKWARD + "Once you have its result, break the cycle: set the attributes in which {owner} "
        "keeps tensors to None. If you cannot reach it, the library must give its hook only a weakref to {owner}.",
    ),
    ATTRIBUTE_CYCLE: Wording(
        "", ATTRIBUTE_CYCLE.fix, way_round=_RUNS_BACKWARD + "The library must delete the attribute after use."
    ),
    WRITE_CYCLE: Wording(
        "",
        "Read a .clone() of the tensor wherever it is used{value}.",
        way_round=_RUNS_BACKWARD + "The library must read a .clone() of the tensor wherever it is used{value}.",
    ),
}
"""The repairs for a ring that is made inside a call which would raise under no_grad."""

# Growth from one run to the next.

KEPT_BY_RUNS = Wording(
    "{name} is larger at the start of each run than of the one before.",
    "Keep a path or a metric, not the object.",
    "If this is meant, add it to `ignore`.",
)
GRAPHS_OF_RUNS = Wording(
    "{name} gains a tensor with a grad_fn in each run, and its graph keeps that run's parameters.",
    "Store or return {value}.item() or .detach() instead.",
)
UNEXPLAINED_RUNS = Wording(
    "Each run starts with more memory in use than the one before, and no variable accounts for it.",
    "Try gc.collect() between runs. If that does not help, give each run a process of its own.",
)
RUN_IN_TRACEBACK = Wording(
    "A stored exception keeps its traceback, and with it every variable of the run that failed.",
    "Store repr(error) or traceback.format_exc(), not the exception.",
)
RUN_IN_HOOK = Wording(
    "A hook that an earlier run registered is still there, and refers to that run's objects.",
    "Keep the hook's handle, and call .remove() on it when the run ends.",
)
RUN_IN_CACHE = Wording(
    "The cache keeps every argument (self too) and every result, also once their run is over.",
    "Call {name}.cache_clear() when a run ends; on a method, use functools.cached_property.",
)
RUN_IN_HISTORY = Wording(
    "The shell keeps the value of every cell's last line.",
    "Run %load_ext leakcb, %leakcb free.",
)
RUN_IN_REGISTRY = Wording(
    "A library keeps what an earlier run gave it.",
    "Remove or close what the run registered, when the run ends.",
)
RUN_IN_LAST_ERROR = Wording(
    "The interpreter keeps the last error's traceback, and with it every variable of the run that failed.",
    "In a notebook, run %load_ext leakcb and %leakcb free. Elsewhere, delete sys.last_value and sys.last_traceback.",
)
RUN_IN_ATEXIT = Wording(
    "atexit keeps each function that is registered, and all that it refers to, until the process ends.",
    "Call atexit.unregister on it when the run ends.",
)
RUN_IN_CYCLE = Wording(
    "{name} closes a reference cycle, so only a full collection frees the run's objects, and those are rare.",
    "Call gc.collect() between runs, once no variable refers to the last one's objects.",
)
RUNS_UNCOLLECTED = Wording(
    "Earlier runs' objects refer to each other, so only a full collection frees them, and none has run.",
    RUN_IN_CYCLE.fix,
)
