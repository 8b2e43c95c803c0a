hardware: cpu
threads: 1
budget: {trials: 3}
workloads:
  - {op: dense, name: projection, shapes: {m: 16, n: 32, k: 64}, bias: true, activation: relu}
  - {tir: functions.py:rms_norm, reference: functions.py:expected_rms_norm, shapes: {rows: 8, width: 64}}
  - {model: models.py:classifier}
  - {inductor: models.py:waves, space: {realize_opcount_threshold: 4}}
