on_growing: off
on_leak: [warn]
on_pressure:
  - empty_cache: {cooldown: 30s}
  - snapshot: {keep: 2}
  - checkpoint
  - abort
on_oom_soon: []
on_oom: warn
pressure_at: 85%
memory_limit: {host: 1MiB, cuda: 20GiB, "cuda:0": 8G}
ignore: [replay_buffer]
