# The root config of examples/hydra_app.py.
defaults:
  - leakcb_policy: warn
  - _self_

leak: true # false runs the repaired twin
epochs: 12
log_dir: leakcb_logs/hydra
