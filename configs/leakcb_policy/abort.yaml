# As `snapshot`, and save and stop before memory runs out.
defaults:
  - snapshot
  - _self_

on_leak: [warn, snapshot, checkpoint, abort]
on_oom_soon: [warn, snapshot, checkpoint, abort]
