# The arguments of tevent.ignite.Hook, for ignite_digits.py.
out_dir: runs/digits-{timestamp}
save_config:
  train:
    save_interval: 10
  eval:
    save_interval: 100
reduction_config: {}  # statistics only
include_collections: [weights, gradients]
collections:
  activations:
    include_regex: relu_output
    reduction_config:
      histogram: true
rules:
  - name: ExplodingTensor
    actions: stoptraining
flush_seconds: 5e-1
