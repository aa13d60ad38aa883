# As `warn`, and give cached memory back under pressure.
defaults:
  - warn
  - _self_

on_pressure: [empty_cache]
