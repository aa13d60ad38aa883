# The defaults: warn on growing, leak, oom_soon and oom.
defaults:
  - _schema
  - _self_
