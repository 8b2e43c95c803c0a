workloads:
  - inductor: models.py:mixer
