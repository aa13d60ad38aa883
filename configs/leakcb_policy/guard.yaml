# As `snapshot`, and save and stop a run that is about to run out of memory. A leak alone stops nothing.
defaults:
  - snapshot
  - _self_

on_oom_soon: [warn, snapshot, checkpoint, abort]
# A sweep's length is unknown, so it goes on until its earlier runs have taken this share of the room.
oom_soon_at: 90%
