defaults: [guard, _self_]
memory_limit: 2MB
oom_soon_at: 75%
on_pressure: [snapshot, checkpoint, abort]
on_oom_soon: off
