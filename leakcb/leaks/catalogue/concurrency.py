"""The standard library's queues, pools and event loops."""

from __future__ import annotations

from leakcb.leaks.catalogue.entry import Attribute, GrowthKind, Instance, KnownHolder

ENTRIES = (
    KnownHolder(
        "executor's backlog",
        (
            Attribute("concurrent.ThreadPoolExecutor", "_work_queue"),
            Attribute("concurrent.ProcessPoolExecutor", "_pending_work_items"),
        ),
        "Work is submitted to {owner} faster than it is done. Its queue has no limit, and keeps each call's arguments.",
        "Keep the futures, and wait for the oldest one's result() before you submit more than a few.",
        "submit|map|run_in_executor|to_thread",
        GrowthKind.BACKLOG,
    ),
    KnownHolder(
        "pool's backlog",
        (Attribute("multiprocessing.Pool", "_taskqueue|_inqueue|_cache"),),
        "Work is given to {owner} faster than it is done. Its queue has no limit, and keeps every call's arguments.",
        "Keep the results of apply_async(), and wait() for the oldest one before you add more than a few.",
        r"\w+_async",
        GrowthKind.BACKLOG,
    ),
    KnownHolder(
        "unread results of imap",
        (Attribute("multiprocessing.IMapIterator", "_items|_unsorted"),),
        "imap() does not wait for its reader, so the results that have not been read yet pile up in {name}.",
        "Give the pool a slice of the inputs at a time, and read its results before the next slice.",
        "imap|imap_unordered",
        GrowthKind.BACKLOG,
        watchable=False,
    ),
    KnownHolder(
        "queue",
        (Attribute("queue.Queue", "queue"), Instance("queue.SimpleQueue")),
        "{owner} is filled faster than it is emptied, and has no limit.",
        "Make it a queue.Queue(maxsize=...), so that put() waits for the reader.",
        "put|put_nowait",
        GrowthKind.BACKLOG,
        limit="maxsize",
    ),
    KnownHolder(
        "queue between processes",
        (Attribute("multiprocessing.Queue", "_buffer"),),
        "{owner} is filled faster than the other process reads it, and what is not sent yet waits in this one.",
        "Make it with Queue(maxsize=...), so that put() waits for the reader.",
        "put|put_nowait",
        GrowthKind.BACKLOG,
    ),
    KnownHolder(
        "asyncio queue",
        (Attribute("asyncio.Queue", "_queue"),),
        "{owner} is filled faster than it is emptied, and has no limit.",
        "Make it an asyncio.Queue(maxsize=...) and use `await put()`, which waits for the reader.",
        "put|put_nowait",
        GrowthKind.BACKLOG,
        limit="_maxsize",
    ),
    KnownHolder(
        "waiting tasks",
        (Attribute("asyncio.(Event|Condition)", "_waiters"), Attribute("asyncio.Queue", "_getters")),
        "More and more tasks wait for {owner}, and each keeps its coroutine's variables.",
        "Call task.cancel() on each once it is not needed; asyncio.wait() does not cancel the tasks that are left.",
        "create_task|ensure_future",
        GrowthKind.BACKLOG,
    ),
    KnownHolder(
        "tasks that wait for their turn",
        (Attribute("asyncio.(Lock|Semaphore)", "_waiters"), Attribute("asyncio.Queue", "_putters")),
        "Tasks are started faster than {owner} lets them through, and each keeps its coroutine's variables.",
        "Wait for the turn before create_task(), not inside the task, so that the producer slows down.",
        "create_task|ensure_future",
        GrowthKind.BACKLOG,
    ),
    KnownHolder(
        "timers",
        (Attribute("asyncio.BaseEventLoop", "_scheduled"),),
        "The event loop keeps each timer and sleeping task until it is due, with its arguments and variables.",
        "Call cancel() on the timer or the task once its work is done.",
        "call_later|call_at|create_task|ensure_future",
    ),
    KnownHolder(
        "future's callbacks",
        (Instance("asyncio.Future", subclasses=False), Attribute("concurrent.Future", "_done_callbacks")),
        "{owner} is never done, so it keeps every callback that is added to it.",
        "Add the callback once; an asyncio future also has remove_done_callback().",
        "add_done_callback|shield",
    ),
)
