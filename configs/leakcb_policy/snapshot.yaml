# As `empty_cache`, and leave the evidence on disk.
defaults:
  - empty_cache
  - _self_

on_leak: [warn, snapshot]
on_oom_soon: [warn, snapshot]
on_oom: [warn, snapshot]
