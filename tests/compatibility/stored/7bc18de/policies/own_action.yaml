pressure_at: 0.5
memory_limit: 2e6
on_oom_soon: []
on_pressure:
  - warn
  - _target_: builtins.repr
    _partial_: true
