workloads:
  - inductor: models.py:mixer
  - {inductor: "models.py:ranged_mixer", ranges: {batch: {from: 2, to: 8}}}
